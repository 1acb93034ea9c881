"""The database that holds the catalog: SQLite or PostgreSQL, behind one interface."""

"""A catalog in PostgreSQL. Only a store that has one imports this, and with it psycopg."""

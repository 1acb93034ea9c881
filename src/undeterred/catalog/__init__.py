"""The schema, migrations, ingestion, queries and edits. All SQL is here."""

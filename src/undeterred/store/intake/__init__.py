"""How results get in: records, the journals that hold them, and their ingestion."""

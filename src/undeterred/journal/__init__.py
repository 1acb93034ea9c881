"""The record types, and the append-only files that hold them. It has no SQL."""

"""The code that is broken. Each program notes what the store has acknowledged."""

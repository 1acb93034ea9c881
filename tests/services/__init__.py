"""Real servers for the tests marked `cluster`. Each listens on loopback only."""

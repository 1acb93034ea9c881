"""The life of an attempt: how it starts, what it takes over, and how it ends."""

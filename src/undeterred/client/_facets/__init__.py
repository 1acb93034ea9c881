"""What the client may ask of a store, and the two ways of asking: directly, or of a server."""

"""Every operation that a client can ask for, shared by the client and the server."""

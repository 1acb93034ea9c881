"""A store that a server holds, reached over HTTP."""

"""The link to a store that a server holds: a spool on this host, delivered over HTTP."""

from undeterred.compat import mirror

__getattr__, __dir__ = mirror(globals(), "undeterred")

# The release whose interface this is, for the sake of version checks in users' code.
__version__ = "0.38.1"

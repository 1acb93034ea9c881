from undeterred.compat import mirror

__getattr__, __dir__ = mirror(globals(), "undeterred.estimator")

from undeterred.compat import mirror

__getattr__, __dir__ = mirror(globals(), "undeterred")

# The release whose interface this is, for the sake of version checks in users' code.
__version__ = "0.38.1"

# Not all of Undeterred's names: a framework is slow or absent, and `init` may hide the user's own.
__all__ = [
    "LOG_FORMAT",
    "Callback",
    "CallbackTrialController",
    "ClusterInfo",
    "EnvContext",
    "ExperimentConfig",
    "InvalidHP",
    "Trial",
    "TrialContext",
    "TrialController",
    "TrialInfo",
    "check",
    "client",
    "get_cluster_info",
    "import_from_path",
]

"""Where trials run: on this machine, on Ray or on Slurm."""

from undeterred.config import load_site
from undeterred.errors import UndeterredError
from undeterred.system import extras

LOCAL = "local"
# For each cluster, the class that gets machines from it, and the library that this needs.
_CLUSTERS = {"ray": ("RayProvider", "ray"), "slurm": ("SlurmProvider", "submitit")}


def chosen(asked: str | None) -> str | None:
    """Return the name of the cluster asked for, or else the site's, or None for this machine."""
    name = asked or load_site().executor
    if name == LOCAL:
        return None
    if name not in _CLUSTERS:
        choices = ", ".join([LOCAL, *_CLUSTERS])
        raise UndeterredError(f"There is no executor {name}. Choose one of {choices}.")
    extras.require(_CLUSTERS[name][1], f"--executor {name}", extra=name)
    return name


def provider_path(name: str) -> str:
    return f"{__name__}.{chosen(name)}.provider:{_CLUSTERS[name][0]}"

"""Track any script: `init`, and the handle through which code records values of its own."""

from undeterred.tracking.run import Run
from undeterred.tracking.starting import init

__all__ = ["Run", "init"]

"""Track any script: `init`, and the handle through which code records values of its own."""

from undeterred.tracking._init import init
from undeterred.tracking._run import Run

__all__ = ["Run", "init"]

"""Track Lightning's `Trainer` and Fabric, under either of Lightning's import names."""

from undeterred.lightning._logger import Logger

__all__ = ["Logger"]

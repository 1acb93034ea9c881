"""Track Lightning and run it as a trial, under either of its import names."""

from undeterred.lightning._callback import DetCallback
from undeterred.lightning._logger import Logger

__all__ = ["DetCallback", "Logger"]

"""The handle through which user code records values of its own."""

from undeterred.tracking._run import Run

__all__ = ["Run"]

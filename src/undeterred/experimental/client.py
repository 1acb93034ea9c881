"""`undeterred.client`, where Determined kept it."""

from undeterred.client import *  # noqa: F403
from undeterred.client import __all__ as __all__

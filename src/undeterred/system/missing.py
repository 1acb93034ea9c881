"""Recognize the values that stand for a missing number."""

import sys
from typing import Any

from undeterred.system.extras import is_a


def is_missing(value: Any) -> bool:
    """Whether a value is None, or what pandas, NumPy or Arrow has in its place. NaN is a number."""
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        return value is sys.modules["pandas"].NA or value is sys.modules["pandas"].NaT
    if library == "numpy":  # Masked, or NaT.
        return getattr(value, "size", 0) == 1 and value.ravel().tolist() == [None]
    return value is None or (library == "pyarrow" and not getattr(value, "is_valid", True))


def is_masked_array(value: Any) -> bool:
    """Whether a value is NumPy's masked array. Importing `numpy.ma` would cost a trial 15 ms."""
    return is_a(value, "numpy.ma", "MaskedArray")

"""Recognize other libraries' objects, without importing those libraries."""

from collections.abc import Iterator, ValuesView
from typing import Any

import numpy as np
from numpy.typing import NDArray

from undeterred.system.extras import is_a
from undeterred.system.missing import is_masked_array
from undeterred.tracking.values import plain


def is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_pandas_frame(value: object) -> bool:
    return is_a(value, "pandas", "DataFrame")


def as_frame(value: object) -> Any:
    """A frame or a series of any library as a Narwhals DataFrame, or None for anything else."""
    if isinstance(value, list | tuple | dict | np.ndarray) or is_tensor(value):
        return None
    import narwhals as nw

    frame: Any = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(frame, nw.Series):
        return frame.to_frame()
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    if isinstance(frame, nw.DataFrame):
        return frame
    # Such as one of Arrow's record batches.
    return nw.from_arrow(frame, backend="pyarrow") if hasattr(frame, "__arrow_c_stream__") else None


def is_image(value: object) -> bool:
    return is_a(value, "PIL.Image", "Image")


def numbers(value: Any, what: str) -> NDArray[Any]:
    """An array of real numbers, from lists, an array, a frame or a tensor. A missing one is NaN."""
    given = type(value).__name__
    if is_tensor(value):
        # NumPy lacks bfloat16 and the float8 types, all of which fit in float32.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.detach().float() if is_narrow else value).numpy(force=True)
    elif isinstance(value, list | tuple | Iterator | ValuesView):
        value = list(value)
        if not set(map(type, value)) <= {int, float}:  # NumPy would drop its items' masks.
            value = plain(value, lambda other: other)
    elif hasattr(value, "collect"):
        value = value.collect()
    try:
        array = np.asanyarray(value)
    except ValueError:
        raise ValueError(f"The rows of {what} must all have one length.") from None
    if array.ndim and (
        array.dtype.hasobject or (is_masked_array(array) and np.ma.is_masked(array))
    ):
        items = plain(array.ravel(), lambda other: other)
        array = np.array([np.nan if item is None else item for item in items]).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        given += f" of {array.dtype}" if array.ndim else ""
        raise TypeError(f"{what.capitalize()} must be made of real numbers, unlike this {given}.")
    return np.asarray(array)

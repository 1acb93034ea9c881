"""Recognize other libraries' objects, without importing those libraries."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_a(value: object, module: str, name: str) -> bool:
    """Nothing can be of a class whose module was never imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_frame(value: object) -> bool:
    return is_a(value, "pandas", "DataFrame")


def is_image(value: object) -> bool:
    return is_a(value, "PIL.Image", "Image")


def numbers(value: Any, what: str) -> NDArray[Any]:
    """An array of real numbers, from lists, an array or a tensor on any device."""
    if is_tensor(value):
        # NumPy lacks bfloat16 and the float8 types, all of which fit in float32.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.detach().float() if is_narrow else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"The rows of {what} must all have one length.") from None
    if array.dtype.kind not in "biuf":
        given = type(value).__name__ + (f" of {array.dtype}" if array.ndim else "")
        raise TypeError(f"{what.capitalize()} must be made of real numbers, unlike this {given}.")
    return array

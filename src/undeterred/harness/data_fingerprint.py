"""Tell whether a restarted script has built the same data, without loading a sample.

Loading one could draw random numbers or move a stream. So this looks at a few rows of the arrays
and lists that the data sets hold, which is enough to tell two splits or two folds apart.
"""

import hashlib
import numbers
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_ROWS = 16
_DEPTH = 6


def fingerprint(*holders: Any) -> str:
    """A digest of loaders, data sets, or objects that have them as attributes."""
    digest = hashlib.sha256()
    for holder in holders:
        for part in _parts(holder, _DEPTH, is_data=False):
            digest.update(repr(part).encode())
    return digest.hexdigest()[:16]


def _parts(value: Any, depth: int, *, is_data: bool) -> Iterator[Any]:
    """`is_data` says that `value` is a row or part of one, and not a setting or a counter."""
    torch = sys.modules["torch"]
    if depth < 0:
        return
    if isinstance(value, str | os.PathLike):
        # A folder may be temporary, or differ between machines.
        yield from [os.path.basename(value)] * is_data  # noqa: PTH119
    elif isinstance(value, numbers.Number):
        yield from [value] * is_data
    elif isinstance(value, np.ndarray) or type(value) is torch.Tensor:
        yield from _of_array(value, depth)
    elif isinstance(value, list | tuple | range):
        for place in _places(len(value)):
            yield from _parts(
                value[place], min(depth - 1, 3) if is_data else depth - 1, is_data=True
            )
    elif isinstance(value, Mapping):
        # One with other keys is likely to be a cache.
        for key in sorted(key for key in value if isinstance(key, str))[:_ROWS]:
            yield from _parts(value[key], depth - 1, is_data=is_data)
    elif hasattr(type(value), "iloc"):
        yield from _parts(value.index.to_numpy(), depth, is_data=True)
    elif hasattr(type(value), "with_format") and hasattr(type(value), "__len__"):
        rows = value.with_format(None)  # Hugging Face's, without its transform.
        for place in _places(len(rows)):
            yield from _parts(rows[place], 3, is_data=True)
    elif isinstance(value, torch.utils.data.DataLoader):
        yield from _parts(value.dataset, depth - 1, is_data=False)
        yield from _parts(getattr(value.sampler, "indices", None), depth - 1, is_data=False)
    elif isinstance(value, torch.nn.Module):
        # Its own tensors, such as the noise that a GAN draws samples from, are no data.
        kinds = (torch.utils.data.Dataset, torch.utils.data.DataLoader)
        for _, held in sorted(vars(value).items()):
            if isinstance(held, kinds):
                yield from _parts(held, depth - 1, is_data=False)
    elif depth == _DEPTH or _is_dataset(value):
        for name, held in sorted(getattr(value, "__dict__", {}).items()):
            if "cache" not in name:
                yield from _parts(held, depth - 1, is_data=False)


def _of_array(array: Any, depth: int) -> Iterator[Any]:
    if getattr(array, "is_sparse", False) or getattr(array, "is_meta", False):
        return
    for row in range(_ROWS if all(array.shape) else 0):
        # Spread over every axis, as the corners of images are all alike.
        shares = (row * (2 * axis + 1) % _ROWS for axis in range(array.ndim))
        place = tuple(
            size * share // _ROWS for size, share in zip(array.shape, shares, strict=True)
        )
        item = array[place]
        yield from _parts(item.item() if hasattr(item, "item") else item, depth - 1, is_data=True)


def _places(length: int) -> Sequence[int]:
    return sorted({length * row // _ROWS for row in range(_ROWS)}) if length else []


def _is_dataset(value: Any) -> bool:
    torch = sys.modules["torch"]
    is_indexed = hasattr(type(value), "__getitem__") or hasattr(type(value), "flattened")
    return is_indexed or isinstance(value, torch.utils.data.Dataset)

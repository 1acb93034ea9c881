"""Decode just the two columns of chunks that a chart needs. `series.py` defines the format."""

from collections.abc import Sequence

import numpy as np
import zstandard
from numpy.typing import NDArray

from undeterred.store.series import _interleaved

STEPS, MICROSECONDS = slice(0, 8), slice(8, 16)  # Their byte planes.


def with_values(
    chunks: Sequence[tuple[int, bytes]], column: slice
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Each chunk is given as its number of points and its data."""
    total = sum(size for size, _ in chunks)
    places, values = np.empty(total, "<i8"), np.empty(total, "<f8")
    decompressor, start = zstandard.ZstdDecompressor(), 0
    for size, data in chunks:
        planes = np.frombuffer(decompressor.decompress(data[1:]), np.uint8).reshape(-1, size)
        _add_up(planes[column], places[start : start + size])
        values[start : start + size] = _interleaved(planes[16:], f"<f{data[0]}")
        start += size
    return places, values


def _add_up(deltas: NDArray[np.uint8], out: NDArray[np.int64]) -> None:
    """Steps are nearly always evenly spaced, which is far quicker to see than to decode."""
    if len(out) > 1 and (deltas[:, 1:].min(axis=1) == deltas[:, 1:].max(axis=1)).all():
        first, stride = _interleaved(deltas[:, :2], "<i8")
        np.multiply(np.arange(len(out)), stride, out=out)
        out += first
    else:
        _interleaved(deltas, "<i8").cumsum(out=out)

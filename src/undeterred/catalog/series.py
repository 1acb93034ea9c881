"""Series of points, and the compressed chunks that hold them.

A chunk is one byte giving the width of its values (4 or 8), then a zstd frame of three columns:
step deltas (int64), time deltas (int64 microseconds) and values. Each column is stored byte plane
by byte plane, which turns the bytes that rarely change into long runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard
from numpy.typing import ArrayLike, NDArray

from undeterred.journal.records import Column
from undeterred.system.tables import Tabular

CHUNK_POINTS = 8192
_FEW_POINTS = 512
# Each column's byte planes.
STEPS, MICROSECONDS, _VALUES = slice(0, 8), slice(8, 16), slice(16, None)


@dataclass(frozen=True, eq=False)
class Series(Tabular):
    """Points in the order they were logged. `time` is in seconds since the epoch."""

    step: NDArray[np.int64]
    value: NDArray[np.float64]
    time: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, which: slice | NDArray[np.bool_]) -> "Series":
        return Series(self.step[which], self.value[which], self.time[which])

    def _columns(self) -> dict[str, Any]:
        return {"step": self.step, "value": self.value, "time": self.time}


def make_series(step: ArrayLike, value: ArrayLike, time: ArrayLike) -> Series:
    return Series(np.asarray(step, "<i8"), np.asarray(value, "<f8"), np.asarray(time, "<f8"))


def join(parts: Sequence[Series]) -> Series:
    return Series(
        np.concatenate([part.step for part in parts]),
        np.concatenate([part.value for part in parts]),
        np.concatenate([part.time for part in parts]),
    )


def to_column(series: Series) -> Column:
    return Column(series.step.tobytes(), series.time.tobytes(), series.value.tobytes())


def from_column(column: Column) -> Series:
    if not len(column.steps) == len(column.times) == len(column.values):
        raise ValueError("the columns of a report differ in length")
    return Series(
        np.frombuffer(column.steps, "<i8"),
        np.frombuffer(column.values, "<f8"),
        np.frombuffer(column.times, "<f8"),
    )


def encode_chunk(series: Series) -> dict[str, Any]:
    """The columns of a chunk's row in the catalog: its data and its summary."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = series.value.astype("<f4")
        lossless = narrow.astype("<f8").tobytes() == series.value.tobytes()
        finite = series.value[np.isfinite(series.value)]
        total = float(finite.sum())
    values = narrow if lossless else series.value
    microseconds = np.rint(series.time * 1e6).astype("<i8")
    columns = [np.diff(series.step, prepend=0), np.diff(microseconds, prepend=0), values]
    planes = b"".join(c.view(np.uint8).reshape(-1, c.itemsize).T.tobytes() for c in columns)
    return {
        "points": len(series),
        "min_step": int(series.step.min()),
        "max_step": int(series.step.max()),
        "max_time": float(series.time.max()),
        "finite_points": len(finite),
        "min_value": float(finite.min()) if len(finite) else None,
        "max_value": float(finite.max()) if len(finite) else None,
        "sum_value": total,
        "last_value": None if np.isnan(series.value[-1]) else float(series.value[-1]),
        "data": bytes([values.itemsize]) + zstandard.compress(planes, 3),
    }


def points_in(chunk: bytes) -> int:
    return zstandard.frame_content_size(chunk[1:32]) // (16 + chunk[0])


def decode_chunk(data: bytes) -> Series:
    return decode_chunks([data])


def decode_chunks(chunks: Sequence[bytes]) -> Series:
    """One series from its chunks, each decoded straight into its place."""
    sizes = [points_in(data) for data in chunks]
    total = sum(sizes)
    series = Series(np.empty(total, "<i8"), np.empty(total, "<f8"), np.empty(total, "<f8"))
    decompressor, start = zstandard.ZstdDecompressor(), 0
    for data, size in zip(chunks, sizes, strict=True):
        planes = np.frombuffer(decompressor.decompress(data[1:]), np.uint8).reshape(-1, size)
        place = slice(start, start + size)
        _interleaved(planes[STEPS], "<i8").cumsum(out=series.step[place])
        np.divide(_interleaved(planes[MICROSECONDS], "<i8").cumsum(), 1e6, out=series.time[place])
        series.value[place] = _interleaved(planes[_VALUES], f"<f{data[0]}")
        start += size
    return series


def decode_with_values(
    chunks: Sequence[tuple[int, bytes]], column: slice
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Just the two columns that a chart needs, from each chunk's number of points and data."""
    total = sum(size for size, _ in chunks)
    places, values = np.empty(total, "<i8"), np.empty(total, "<f8")
    decompressor, start = zstandard.ZstdDecompressor(), 0
    for size, data in chunks:
        planes = np.frombuffer(decompressor.decompress(data[1:]), np.uint8).reshape(-1, size)
        _add_up(planes[column], places[start : start + size])
        values[start : start + size] = _interleaved(planes[_VALUES], f"<f{data[0]}")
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


def _interleaved(planes: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    if planes.shape[1] < _FEW_POINTS:
        return np.ascontiguousarray(planes.T).reshape(-1).view(dtype)
    # NumPy transposes a row of a few bytes at a time. Whole planes copy several times faster.
    rows = np.empty(planes.shape[::-1], np.uint8)
    for byte, plane in enumerate(planes):
        rows[:, byte] = plane
    return rows.reshape(-1).view(dtype)

"""Reduce any number of points to a few that draw the same picture.

The axis is cut into buckets. Each keeps its lowest and its highest point, at their true places, so
no spike is lost; its mean, to smooth from; and its first NaN and infinities, with their counts.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

_NOT_FINITE = (math.nan, math.inf, -math.inf)


class Points(NamedTuple):
    """Points to draw, in any order. `x` holds steps or seconds."""

    x: NDArray[Any]
    value: NDArray[np.float64]

    def take(self, which: NDArray[Any]) -> "Points":
        return Points(self.x[which], self.value[which])


class NotFinite(msgspec.Struct, frozen=True):
    """A NaN or an infinity at `x`. It is the first of `points` like it in its bucket."""

    x: float
    value: float
    points: int


class Means(msgspec.Struct, frozen=True):
    """For each bucket, the mean place and value of its finite points, and how many they are."""

    x: list[float]
    value: list[float]
    points: list[int]


class Outline(msgspec.Struct, frozen=True):
    """What stands for `points` points. It has `means` only if they were put in buckets."""

    points: int
    x: list[float]
    value: list[float]
    means: Means | None
    not_finite: list[NotFinite]


def outline(blocks: Iterable[Points], first: float, last: float, most_points: int) -> Outline:
    """Reduce points to buckets from `first` to `last`. The outermost take whatever lies beyond."""
    blocks = (block for block in blocks if len(block.x))
    held: list[Points] = []
    for block in blocks:
        held.append(block)
        if sum(len(one.x) for one in held) > most_points:
            buckets = _Buckets(_edges(first, last, most_points // 2, block.x.dtype))
            for each in itertools.chain(held, blocks):
                buckets.add(each)
            return buckets.outline()
    return _whole(held)


def _whole(blocks: list[Points]) -> Outline:
    if not blocks:
        return Outline(0, [], [], None, [])
    points = Points(*map(np.concatenate, zip(*blocks, strict=True)))
    is_finite = np.isfinite(points.value)
    finite, others = points.take(is_finite), points.take(~is_finite)
    marks = list(map(NotFinite, others.x.tolist(), others.value.tolist(), itertools.repeat(1)))
    return Outline(len(points.x), finite.x.tolist(), finite.value.tolist(), None, marks)


def _edges(first: float, last: float, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Where each bucket but the first begins. Steps stay integers, as a float cannot hold all."""
    if dtype.kind == "f":
        return np.linspace(first, last, count + 1)[1:-1]
    width = (int(last) - int(first)) // count + 1
    return np.array(range(int(first) + width, int(last) + 1, width), dtype)


class _Runs(NamedTuple):
    """The buckets that some sorted points fall in, and where each one's points start."""

    buckets: NDArray[np.intp]
    starts: NDArray[np.intp]
    sizes: NDArray[np.intp]

    @staticmethod
    def of(x: NDArray[Any], edges: NDArray[Any]) -> "_Runs":
        bounds = np.concatenate([[0], x.searchsorted(edges), [len(x)]])
        sizes = np.diff(bounds)
        buckets = np.flatnonzero(sizes)
        return _Runs(buckets, bounds[buckets], sizes[buckets])


class _Extremes:
    """The lowest or the highest point of each bucket."""

    def __init__(self, count: int, dtype: np.dtype[Any], *, highest: bool) -> None:
        self._find = np.ndarray.argmax if highest else np.ndarray.argmin
        self._beats = np.greater if highest else np.less
        self.x = np.zeros(count, dtype)
        self.value = np.full(count, -math.inf if highest else math.inf)

    def add(self, points: Points, runs: _Runs) -> None:
        spans = zip(runs.starts.tolist(), (runs.starts + runs.sizes).tolist(), strict=True)
        best = points.take(runs.starts + [self._find(points.value[a:b]) for a, b in spans])
        wins = self._beats(best.value, self.value[runs.buckets])
        self.x[runs.buckets[wins]], self.value[runs.buckets[wins]] = best.take(wins)


class _Buckets:
    def __init__(self, edges: NDArray[Any]) -> None:
        count = len(edges) + 1
        self._edges = edges
        self._points = 0
        self._first_and_last: list[Points] = []
        self._lows = _Extremes(count, edges.dtype, highest=False)
        self._highs = _Extremes(count, edges.dtype, highest=True)
        self._sizes = np.zeros(count, np.int64)
        self._x_sums, self._value_sums = np.zeros(count), np.zeros(count)
        # By bucket, and by place in `_NOT_FINITE`.
        self._marks: dict[tuple[int, int], NotFinite] = {}

    def add(self, points: Points) -> None:
        self._points += len(points.x)
        if (points.x[1:] < points.x[:-1]).any():
            points = points.take(points.x.argsort(kind="stable"))
        if not (is_finite := np.isfinite(points.value)).all():
            self._mark(points.take(~is_finite))
            points = points.take(is_finite)
        if not len(points.x):
            return
        runs = _Runs.of(points.x, self._edges)
        self._first_and_last.append(points.take(np.array([0, -1])))
        self._lows.add(points, runs)
        self._highs.add(points, runs)
        self._sizes[runs.buckets] += runs.sizes
        self._x_sums[runs.buckets] += np.add.reduceat(points.x, runs.starts, dtype=float)
        with np.errstate(over="ignore", invalid="ignore"):
            self._value_sums[runs.buckets] += np.add.reduceat(points.value, runs.starts)

    def outline(self) -> Outline:
        filled = np.flatnonzero(self._sizes)
        sizes, lows, highs = (
            self._sizes[filled],
            self._lows.value[filled],
            self._highs.value[filled],
        )
        # A sum of values near the largest float overflows.
        means = np.nan_to_num(self._value_sums[filled] / sizes).clip(lows, highs)
        line = sorted(dict.fromkeys(self._line(filled)), key=lambda point: point[0])
        return Outline(
            self._points,
            [x for x, _ in line],
            [value for _, value in line],
            Means((self._x_sums[filled] / sizes).tolist(), means.tolist(), sizes.tolist()),
            sorted(self._marks.values(), key=lambda mark: mark.x),
        )

    def _line(self, filled: NDArray[np.intp]) -> Iterator[tuple[float, float]]:
        """With the two ends, so that it begins and ends where the series does."""
        for side in (self._lows, self._highs):
            yield from zip(side.x[filled].tolist(), side.value[filled].tolist(), strict=True)
        if self._first_and_last:
            x, value = map(np.concatenate, zip(*self._first_and_last, strict=True))
            yield from ((x[end].item(), value[end].item()) for end in (x.argmin(), x.argmax()))

    def _mark(self, points: Points) -> None:
        for kind, value in enumerate(_NOT_FINITE):
            x = points.x[np.isclose(points.value, value, equal_nan=True)]
            runs = _Runs.of(x, self._edges)
            found = (runs.buckets.tolist(), x[runs.starts].tolist(), runs.sizes.tolist())
            for bucket, place, size in zip(*found, strict=True):
                known = self._marks.get((bucket, kind), NotFinite(place, value, 0))
                self._marks[bucket, kind] = NotFinite(
                    min(known.x, place), value, known.points + size
                )

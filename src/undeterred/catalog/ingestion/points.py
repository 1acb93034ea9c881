"""Gather points that arrive a call at a time into a column for each series."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from undeterred.catalog.series import Series, join, make_series
from undeterred.journal import records

SeriesKey = tuple[str, str]  # Its group and name.
_Part = tuple[NDArray[np.int64], Series]  # The place of each point's record, and the points.
_NO_NAMES = msgspec.msgpack.encode([])


class PointBuffer:
    """Gathers points by series. Each comes with its record's `place`, which keeps them in order."""

    def __init__(self) -> None:
        self._calls: defaultdict[tuple[str, bytes], tuple[list[int], list[records.Points]]]
        self._calls = defaultdict(lambda: ([], []))
        self._singles: defaultdict[SeriesKey, list[tuple[int, int, float, float]]]
        self._singles = defaultdict(list)
        self._parts: defaultdict[SeriesKey, list[_Part]] = defaultdict(list)
        # The series whose steps the user chose, and so need not count batches.
        self.free_steps: set[SeriesKey] = set()

    def add_call(self, place: int, call: records.Points) -> None:
        if call.names != _NO_NAMES:  # Such a call only takes up its step.
            places, calls = self._calls[call.group, call.names]
            places.append(place)
            calls.append(call)

    def add_point(self, place: int, key: SeriesKey, step: int, value: float, time: float) -> None:
        self._singles[key].append((place, step, value, time))

    def add_column(self, place: int, key: SeriesKey, points: Series) -> None:
        if len(points):
            self._parts[key].append((np.full(len(points), place), points))

    def columns(self) -> dict[SeriesKey, _Part]:
        """Return the points of each series. Call it once, after the last record."""
        for key, part in (*self._from_singles(), *self._from_calls()):
            self._parts[key].append(part)
        by_first_point = sorted(self._parts.items(), key=lambda item: min(map(_start, item[1])))
        return {key: _in_order(parts) for key, parts in by_first_point}

    def _from_singles(self) -> Iterator[tuple[SeriesKey, _Part]]:
        for key, points in self._singles.items():
            places, *columns = zip(*points, strict=True)
            yield key, (np.array(places), make_series(*columns))

    def _from_calls(self) -> Iterator[tuple[SeriesKey, _Part]]:
        for (group, names), (listed, calls) in self._calls.items():
            places = np.array(listed)
            steps = np.array([call.step for call in calls], "<i8")
            times = np.array([call.time for call in calls], "<f8")
            values = np.frombuffer(b"".join([call.values for call in calls]), "<f8")
            by_name = np.ascontiguousarray(values.reshape(len(calls), -1).T)
            for name, column in zip(
                msgspec.msgpack.decode(names, type=list[str]), by_name, strict=True
            ):
                self.free_steps.add((group, name))
                yield (group, name), (places, Series(steps, column, times))


def _start(part: _Part) -> int:
    return int(part[0][0])


def _in_order(parts: list[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    places = np.concatenate([places for places, _ in parts])
    order = np.argsort(places, kind="stable")
    points = join([points for _, points in parts])
    return places[order], Series(points.step[order], points.value[order], points.time[order])

"""Where two trials' curves part."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from undeterred.catalog.results import comparing
from undeterred.catalog.series import Series, make_series
from undeterred.catalog.store import Store
from undeterred.journal.records import SYSTEM, TRAINING

_NO_POINTS = make_series([], [], [])


class Point(msgspec.Struct, frozen=True):
    """A step of a series, and its value by trial. A trial that has none there has no entry."""

    group: str
    name: str
    step: int
    values: dict[int, float]


class CurveComparison(msgspec.Struct, frozen=True):
    """How two trials' series differ.

    `series` and `points` count what both trials have, and `parting` is the first that differs.

    `unshared` holds, by trial, its first point that the other lacks. System series and `timings`
    are never the same twice, so they are left out. So is a point that a resumed trial only repeats,
    as a script logs some values each time it starts.
    """

    series: int
    points: int
    parting: Point | None
    unshared: dict[int, Point]
    timings: list[str]


class _Curve(NamedTuple):
    """In step order."""

    trial_id: int
    points: Series

    def at(self, index: int) -> dict[int, float]:
        return {self.trial_id: float(self.points.value[index])}


def compare_curves(store: Store, one_id: int, other_id: int) -> CurveComparison:
    held = {trial_id: store.results.series_names(trial_id) for trial_id in (one_id, other_id)}
    keys = [key for key in dict.fromkeys(held[one_id] + held[other_id]) if key[0] != SYSTEM]
    timings = [key for key in keys if comparing.is_measurement(*key)]
    resumed = {trial_id for trial_id in held if len(store.attempts.of_trial(trial_id)) > 1}
    counts: list[int] = []
    partings: list[tuple[float, Point]] = []
    unshared: dict[int, list[Point]] = {trial_id: [] for trial_id in held}

    def read(trial_id: int, key: tuple[str, str]) -> _Curve:
        found = store.results.series(trial_id, *key) if key in held[trial_id] else _NO_POINTS
        return _Curve(trial_id, comparing.in_step_order(found))

    for key in (key for key in keys if key not in timings):
        one, other = read(one_id, key), read(other_id, key)
        own, theirs = comparing.pairs(one.points.step, other.points.step)
        counts.append(len(own))
        unequal = comparing.differ(one.points.value[own], other.points.value[theirs])
        for i in np.flatnonzero(unequal)[:1]:
            values = one.at(own[i]) | other.at(theirs[i])
            point = Point(*key, int(one.points.step[own[i]]), values)
            partings.append((float(one.points.time[own[i]]), point))
        for curve, paired in ((one, own), (other, theirs)):
            alone = np.delete(np.arange(len(curve.points)), paired)
            if curve.trial_id in resumed:
                alone = alone[~_repeats(curve.points, alone, paired)]
            for i in alone[:1]:
                unshared[curve.trial_id].append(Point(*key, int(curve.points.step[i]), curve.at(i)))
    return CurveComparison(
        series=sum(map(bool, counts)),
        points=sum(counts),
        parting=_earliest(partings, store.results.freely_logged(one_id)),
        unshared={trial_id: p for trial_id, points in unshared.items() if (p := first_of(points))},
        timings=[".".join(key) for key in timings],
    )


def first_of(points: Iterable[Point]) -> Point | None:
    return min(points, key=_order, default=None)


def _order(point: Point) -> tuple[int, bool]:
    """At one step, training comes before whatever is measured of its result."""
    return point.step, point.group != TRAINING


def _earliest(timed: list[tuple[float, Point]], free: set[tuple[str, str]]) -> Point | None:
    """`run.log` may count epochs where reports count batches, so only time ranks the two kinds."""
    firsts: dict[bool, tuple[float, Point]] = {}
    for time, point in sorted(timed, key=lambda pair: _order(pair[1])):
        firsts.setdefault((point.group, point.name) in free, (time, point))
    return min(firsts.values(), key=lambda pair: pair[0])[1] if firsts else None


def _repeats(points: Series, places: NDArray[np.intp], of: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Which of the points at `places` have the step and the value of one at `of`."""
    steps, bits = points.step, points.value.view(np.int64)
    of = of[np.isin(steps[of], steps[places])]
    known = set(zip(steps[of], bits[of], strict=True))
    found = np.isin(steps[places], steps[of])
    found[found] = [(steps[i], bits[i]) in known for i in places[found]]
    return found

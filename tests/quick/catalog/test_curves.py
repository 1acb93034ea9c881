import math
import random

import numpy as np
import pytest
from curve_support import Recording

from undeterred.catalog.ingestion import apply
from undeterred.catalog.results.curves import Axis, Curves, Window
from undeterred.catalog.results.downsampling import Points, outline

SPECIAL = [math.nan, math.inf, -math.inf]


def random_points(chance):
    count = chance.choice([1, 2, 30, 200, 700])
    moves = chance.choice([[1], [0], [0, 1, 1, 40], [1, 1, 1, 1, 1, 1, -25], [-1]])
    steps = np.cumsum([chance.randrange(-500, 500), *chance.choices(moves, k=count - 1)])
    trouble = chance.choice([0, 0, 0.05, 0.9, 1])
    ordinary = chance.choice([chance.random, lambda: float(chance.randrange(3))])
    values = [chance.choice(SPECIAL) if chance.random() < trouble else ordinary() for _ in steps]
    return steps.tolist(), values


def check_against_brute_force(curve, points, bucket_of, most_points):
    finite = [(x, value) for x, value in points if math.isfinite(value)]
    others = [(x, repr(value)) for x, value in points if not math.isfinite(value)]
    line = list(zip(curve.x, curve.value, strict=True))
    marks = [(mark.x, repr(mark.value), mark.points) for mark in curve.not_finite]
    assert curve.points == len(points)
    if len(points) <= most_points:
        assert (line, marks, curve.means) == (finite, [(*other, 1) for other in others], None)
        return

    assert set(line) <= set(finite)
    assert curve.x == sorted(curve.x)
    assert len(line) <= most_points + 2
    buckets, troubles = {}, {}
    for x, value in finite:
        buckets.setdefault(bucket_of(x), []).append((x, value))
    for x, kind in others:
        troubles.setdefault((bucket_of(x), kind), []).append(x)
    for bucket, own in buckets.items():
        drawn = [value for x, value in line if bucket_of(x) == bucket]
        values = [value for _, value in own]
        assert (min(drawn), max(drawn)) == (min(values), max(values))
    if finite:
        assert (curve.x[0], curve.x[-1]) == (min(finite)[0], max(finite)[0])
    in_order = [buckets[bucket] for bucket in sorted(buckets)]
    assert curve.means.points == list(map(len, in_order))
    assert curve.means.x == pytest.approx([np.mean(own, axis=0)[0] for own in in_order])
    assert curve.means.value == pytest.approx([np.mean(own, axis=0)[1] for own in in_order])
    assert sorted(marks) == sorted((min(xs), kind, len(xs)) for (_, kind), xs in troubles.items())


def test_any_series_in_any_window_agrees_with_brute_force(kept_in, home, monkeypatch):
    monkeypatch.setattr(apply, "CHUNK_POINTS", 16)
    chance = random.Random(8)
    series = {f"s{number}": random_points(chance) for number in range(40)}
    with Recording(home) as trial:
        for name, (steps, values) in series.items():
            trial.series(name, values, steps)
    curves = Curves(trial.store.database)

    for name, (steps, values) in series.items():
        ends = sorted(chance.randint(min(steps) - 5, max(steps) + 5) for _ in range(2))
        for start, end in [(-math.inf, math.inf), ends]:
            most_points = chance.choice([2, 7, 30, 100])
            window = Window(Axis.STEP, start, end)
            (curve,) = curves.within(window, [trial.id], [], [name], most_points)
            points = [(x, v) for x, v in zip(steps, values, strict=True) if start <= x <= end]
            chunks = [steps[at : at + 16] for at in range(0, len(steps), 16)]
            read = [x for some in chunks if min(some) <= end and max(some) >= start for x in some]
            first, last = max(start, min(read, default=0)), min(end, max(read, default=0))
            width = math.ceil((last - first + 1) / (most_points // 2))
            check_against_brute_force(
                curve, points, lambda x, first=first, width=width: (x - first) // width, most_points
            )


def test_a_window_of_time_keeps_its_extremes_though_the_clock_goes_back(kept_in, home, monkeypatch):
    monkeypatch.setattr(apply, "CHUNK_POINTS", 16)
    chance = np.random.default_rng(8)
    seconds, values = chance.permutation(np.arange(1, 1000)) + 0.5, chance.random(999)
    with Recording(home) as trial:
        trial.series("loss", values, seconds=seconds)
    (curve,) = Curves(trial.store.database).within(
        Window(Axis.TIME, 100, 600), [trial.id], [], ["loss"], 20
    )
    curve.x[:] = np.round(curve.x, 3).tolist()
    points = [(x, v) for x, v in zip(seconds, values, strict=True) if 100 <= x <= 600]
    check_against_brute_force(curve, points, lambda x: (x - 100) // 50, 20)


def test_the_largest_steps_and_values_survive():
    steps = np.array([-(2**63), 0, 2**63 - 3, 2**63 - 2, 2**63 - 1])
    values = np.array([1, 2, 1.7e308, 1.7e308, 1.6e308])
    found = outline([Points(steps, values)], -(2**63), 2**63 - 1, 4)
    assert found.x == [-(2**63), 0, 2**63 - 3, 2**63 - 1]
    assert found.means.value[0] == 1
    assert 2 <= found.means.value[1] <= 1.7e308


def test_a_restart_is_marked_and_what_it_rolled_back_is_gone(trial):
    writer = trial.attempt()
    writer.report(1, 1.0)
    writer.save(1)
    writer.report(2, 99.0)
    trial.attempt().report(2, 2.0)
    trial.store.refresh()
    curves = Curves(trial.store.database)
    (curve,) = curves.within(Window(), [trial.id], ["training"], ["m"], 10)
    assert (curve.x, curve.value) == ([1, 2], [1.0, 2.0])
    assert [series.points for series in curves.listing([trial.id]).series] == [2]
    saved, restarted = curves.milestones(trial.id)
    assert [(m.kind, m.step) for m in (saved, restarted)] == [("checkpoint", 1), ("restart", 1)]
    (timed,) = curves.within(Window(Axis.TIME), [trial.id], [], ["m"], 10)
    assert 0 < timed.x[0] < saved.seconds < restarted.seconds < timed.x[1]

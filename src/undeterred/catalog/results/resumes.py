"""Check each resume against the points that it superseded.

After a crash, an attempt repeats steps that an earlier one had logged. Those points are hidden
but kept, so the two runs are compared here, when someone asks, at no cost to training.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from undeterred.catalog import schema as t
from undeterred.catalog.results import comparing
from undeterred.catalog.results.environments import Change, changes_of, describe_changes, is_fork
from undeterred.catalog.rows import AttemptRow
from undeterred.catalog.series import Series, decode_chunks
from undeterred.catalog.sql import batches, fetch, has_id
from undeterred.journal.records import SYSTEM, TRAINING

Verdict = Literal["exact", "differs", "unchecked"]

# The relative gap below which a GPU's rounding first shows, for each step since the last point.
_ONSET = 2e-4
_MOST_UNSEEN_STEPS = 250
# Once two runs have drifted, a gap may be this many times the drift, and at least the next two.
_GROWTH = 30
_FLIPPED_UNIT = 5e-3  # A ReLU or a half-precision number has tipped the other way.
_FLIPPED_SAMPLE = 0.25  # So has a prediction, in a count such as a batch's accuracy.
# A value this near its own point's time is a reading of the clock, whatever its name.
_CLOCK_SECONDS = 86_400


class Mismatch(msgspec.Struct, frozen=True):
    """A point whose value was `before` in an earlier attempt, and `after` once resumed."""

    step: int
    group: str
    name: str
    before: float
    after: float


class Resume(msgspec.Struct, frozen=True):
    """One resume of a trial, and whether it repeated the earlier attempts' values.

    `step` is that of the checkpoint that `attempt` began from, or 0 if there was none. `points`
    counts the repeated points, and `difference` is the first that differs. `noise` is the largest
    relative gap that was put down to a GPU's rounding. `changes` names the packages, Python,
    hardware and hyperparameters that differ from the attempt before.
    """

    trial_id: int
    attempt: int
    step: int
    verdict: Verdict
    points: int
    difference: Mismatch | None
    noise: float
    changes: list[Change]

    def __str__(self) -> str:
        if first := self.difference:
            found = (
                f"differs at step {first.step}, where {first.group}.{first.name} "
                f"was {first.before!r} and is now {first.after!r}"
            )
        elif not self.points:
            found = "unchecked, as nothing was repeated"
        else:
            rounding = f", but for a GPU's rounding (up to {self.noise:.1g})" if self.noise else ""
            found = f"exact in {self.points:,} repeated point{'s' * (self.points != 1)}{rounding}"
        changed = f" Changed: {describe_changes(self.changes)}." if self.changes else ""
        # With no checkpoint of ours, a script may still have gone on from a file of its own.
        start = f", from step {self.step}" if self.step else ""
        return f"Trial {self.trial_id}, attempt {self.attempt}{start}: {found}.{changed}"


class _Chunk(msgspec.Struct, frozen=True):
    id: int
    attempt_id: int
    series_id: int
    group: str
    name: str
    hidden: bool
    min_step: int
    max_step: int


class _Repeated(NamedTuple):
    """The points of one series that an attempt and one earlier attempt both logged."""

    group: str
    name: str
    step: NDArray[np.int64]
    before: NDArray[np.float64]
    after: NDArray[np.float64]


def of_trial(connection: sa.Connection, trial_id: int) -> list[Resume]:
    """A record for each of a trial's own attempts but the first.

    An attempt should go on as the writer of its checkpoint did. So it is compared with that one,
    and with every other that is not known to have left the same course.
    """
    own = t.attempts.select().where(has_id(t.attempts.c.trial_id, trial_id))
    rows = fetch(connection, own.order_by(t.attempts.c.number), AttemptRow)
    if len(rows) < 2:
        return []
    chunks, writers = _chunks(connection, trial_id), _checkpoint_writers(connection, trial_id)
    owner = sa.select(*t.experiments.c["managed", "provenance"]).join(t.trials)
    managed, provenance = connection.execute(owner.where(t.trials.c.id == trial_id)).one()
    changes = changes_of(rows, managed=managed)
    on_gpus = {a.id for a in rows if ((a.provenance or {}).get("machine") or {}).get("gpus")}
    hidden = [[chunk for chunk in chunks[row.id] if chunk.hidden] for row in rows]
    # For each attempt, how its course goes on: what it and those that it agreed with had logged.
    # A fork's first attempt stands for the original, whose course it is free to leave.
    courses = [[] if is_fork(provenance) else hidden[0]]
    resumes: list[Resume] = []
    for index, row in enumerate(rows[1:], start=1):
        writer = min(writers.get(row.checkpoint_uuid or "", index), index) - 1
        expected = courses[writer]
        for since in (resume for resume in resumes[writer:] if resume.verdict != "differs"):
            expected = expected + _beyond(hidden[since.attempt - 1], expected)
        compared = list(_repeated(connection, chunks[row.id], expected))
        step, repeats = row.resumed_step or 0, [repeated for _, repeated in compared]
        may_round = row.id in on_gpus or any(earlier in on_gpus for earlier, _ in compared)
        difference, noise = _first_difference(repeats, step, may_round=may_round)
        points = _count(repeats)
        verdict: Verdict = "differs" if difference else "exact" if points else "unchecked"
        changed = changes.get(row.number, [])
        resumes.append(
            Resume(trial_id, row.number, step, verdict, points, difference, noise, changed)
        )
        courses.append(hidden[index] + ([] if difference else _beyond(expected, chunks[row.id])))
    return [resume for resume in resumes if resume.attempt in changes]


def of_experiment(connection: sa.Connection, experiment_id: int) -> list[Resume]:
    """The resumes of all an experiment's trials, by trial."""
    resumed = sa.select(t.trials.c.id).join(t.attempts).order_by(t.trials.c.id)
    resumed = resumed.where(has_id(t.trials.c.experiment_id, experiment_id))
    trial_ids = connection.scalars(resumed.where(t.attempts.c.number == 2)).all()
    return [resume for trial_id in trial_ids for resume in of_trial(connection, trial_id)]


def _checkpoint_writers(connection: sa.Connection, trial_id: int) -> dict[str, int]:
    """The number of the attempt that wrote each checkpoint from which a later one began."""
    reader, writer = t.attempts.alias(), t.attempts.alias()
    query = sa.select(t.checkpoints.c.uuid, writer.c.number).where(
        reader.c.trial_id == trial_id,
        t.checkpoints.c.uuid == reader.c.checkpoint_uuid,
        writer.c.id == t.checkpoints.c.attempt_id,
    )
    return dict(connection.execute(query).all())


def _chunks(connection: sa.Connection, trial_id: int) -> defaultdict[int, list[_Chunk]]:
    """By attempt, where its points lie in the series that have hidden ones. None is decoded."""
    c, other = t.chunks.c, t.chunks.alias().c
    query = sa.select(
        *c["id", "attempt_id", "series_id", "hidden", "min_step", "max_step"],
        *t.series.c["group", "name"],
    ).join(t.series)
    query = query.where(
        t.series.c.trial_id == trial_id,
        t.series.c.group != SYSTEM,
        sa.exists().where(other.series_id == t.series.c.id, other.hidden),
    )
    found = defaultdict(list)
    for chunk in fetch(connection, query.order_by(c.series_id, c.min_step, c.id), _Chunk):
        if not comparing.is_measurement(chunk.group, chunk.name):
            found[chunk.attempt_id].append(chunk)
    return found


def _beyond(chunks: Sequence[_Chunk], others: Sequence[_Chunk]) -> list[_Chunk]:
    """The chunks that reach further than the others do, which stand for the rest."""
    reached = {c.series_id: c.max_step for c in sorted(others, key=lambda c: c.max_step)}
    return [c for c in chunks if c.series_id not in reached or c.max_step > reached[c.series_id]]


def _repeated(
    connection: sa.Connection, own: Sequence[_Chunk], expected: Sequence[_Chunk]
) -> Iterator[tuple[int, _Repeated]]:
    """What an attempt repeated of each earlier attempt's series, with that attempt's id."""
    earlier: defaultdict[int, defaultdict[int, list[_Chunk]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for chunk in expected:
        earlier[chunk.series_id][chunk.attempt_id].append(chunk)
    for series_id, group in itertools.groupby(own, key=lambda chunk: chunk.series_id):
        later = list(group)
        for attempt_id, theirs in earlier[series_id].items():
            if shared := _overlapping(theirs, later):
                before = _decoded(connection, shared)
                after = _decoded(connection, _overlapping(later, shared))
                paired = _Repeated(later[0].group, later[0].name, *_paired(before, after))
                if len(paired.step):
                    yield attempt_id, paired


def _overlapping(chunks: Sequence[_Chunk], others: Sequence[_Chunk]) -> list[_Chunk]:
    first, last = min(c.min_step for c in others), max(c.max_step for c in others)
    return [chunk for chunk in chunks if chunk.min_step <= last and chunk.max_step >= first]


def _decoded(connection: sa.Connection, chunks: Sequence[_Chunk]) -> Series:
    ids, query = [chunk.id for chunk in chunks], sa.select(t.chunks.c.id, t.chunks.c.data)
    data: dict[int, bytes] = {}
    for some in batches(ids):
        data.update(dict(connection.execute(query.where(t.chunks.c.id.in_(some))).all()))
    return comparing.in_step_order(decode_chunks([data[chunk_id] for chunk_id in ids]))


def _paired(
    before: Series, after: Series
) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
    old, new = comparing.pairs(before.step, after.step)
    step, was, now = after.step[new], before.value[old], after.value[new]
    kept = ~(np.abs(now - after.time[new]) < _CLOCK_SECONDS)
    # A script may log many points at one step, such as an epoch's. If it resumed among them, the
    # two attempts' points at that step need not line up.
    at_first = step == after.step[0]
    is_many = max(np.sum(points.step == after.step[0]) for points in (before, after)) > 1
    if is_many and comparing.differ(was, now)[at_first].any():
        kept &= ~at_first
    return step[kept], was[kept], now[kept]


def _count(repeats: Sequence[_Repeated]) -> int:
    """How many of an attempt's points were compared, with however many earlier attempts."""
    by_series = defaultdict(list)
    for repeated in repeats:
        places = np.arange(len(repeated.step)) - repeated.step.searchsorted(repeated.step)
        by_series[repeated.group, repeated.name].append(np.stack([repeated.step, places], axis=1))
    return sum(
        len(parts[0] if len(parts) == 1 else np.unique(np.concatenate(parts), axis=0))
        for parts in by_series.values()
    )


def _first_difference(
    repeats: Sequence[_Repeated], resumed_step: int, *, may_round: bool
) -> tuple[Mismatch | None, float]:
    """The first point that differs by more than rounding, and else the largest gap of any."""
    if not any(comparing.differ(repeated.before, repeated.after).any() for repeated in repeats):
        return None, 0.0
    gaps = [_gaps(repeated) for repeated in repeats]
    limits = [np.zeros_like(gap) for gap in gaps]
    if may_round:
        limits = _rounding_limits(repeats, gaps, resumed_step)
    found = []
    for repeated, gap, limit in zip(repeats, gaps, limits, strict=True):
        for i in np.flatnonzero(gap > limit)[:1]:
            step, values = int(repeated.step[i]), (repeated.before[i], repeated.after[i])
            # A series that begins before the checkpoint's step counts something coarser, such as
            # epochs. At one step, training comes before whatever is measured of its result.
            order = (repeated.step[0] < resumed_step, step, repeated.group != TRAINING)
            found.append((order, Mismatch(step, *repeated[:2], *map(float, values))))
    if found:
        return min(found, key=lambda pair: pair[0])[1], 0.0
    return None, max(float(gap.max()) for gap in gaps)


def _gaps(repeated: _Repeated) -> NDArray[np.float64]:
    """How far apart each pair is, as a share of its size. It is 0 only for equal values."""
    before, after = repeated.before, repeated.after
    sizes = np.abs(before[np.isfinite(before)])
    # A series that passes through zero is measured by its usual size there.
    usual = np.median(sizes) if len(sizes) else 0.0
    with np.errstate(all="ignore"):
        gaps = np.abs(after - before) / np.maximum(np.maximum(abs(before), abs(after)), usual)
    gaps = np.where(np.isnan(gaps), np.inf, np.maximum(gaps, np.finfo(np.float64).tiny))
    return np.where(comparing.differ(before, after), gaps, 0.0)


def _rounding_limits(
    repeats: Sequence[_Repeated], gaps: Sequence[NDArray[np.float64]], resumed_step: int
) -> list[NDArray[np.float64]]:
    """The largest gap at each point that a GPU's rounding explains.

    Rounding starts small and grows over many steps, whereas lost state shows as a jump. So a gap
    is judged by the drift before it: the series' own largest gap, or that of any series since
    this one's last point, as a validation may follow hundreds of drifting steps.
    """
    steps = np.concatenate([repeated.step for repeated in repeats])
    order = np.argsort(steps, kind="stable")
    steps, all_gaps = steps[order], np.concatenate(gaps)[order]
    overall = _largest_before(all_gaps)
    strides = np.diff(steps, prepend=resumed_step)
    unseen = np.where(strides < 0, np.inf, strides).clip(1, _MOST_UNSEEN_STEPS)
    limits = []
    for repeated, gap in zip(repeats, gaps, strict=True):
        ends = steps.searchsorted(repeated.step)
        bounds = np.concatenate([[0], ends])
        since = np.where(np.diff(bounds) > 0, np.maximum.reduceat(all_gaps, bounds)[:-1], 0.0)
        own = _largest_before(gap)
        flipped = np.where(own > 0, _FLIPPED_UNIT, _FLIPPED_SAMPLE) * (overall[ends] > 0)
        least = np.maximum(flipped, _ONSET * unseen[ends])
        limits.append(np.clip(_GROWTH * np.maximum(own, since), least, np.finfo(np.float64).max))
    return limits


def _largest_before(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.maximum.accumulate(np.concatenate([[0.0], values[:-1]]))

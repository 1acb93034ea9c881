"""Where a trial's time went.

Nothing records when a phase begins, so each stretch is named by what the trial recorded at its
end. Results that a restart has hidden count too: their time was spent.
"""

import collections
import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.rows import AttemptRow, State, TrialRow
from undeterred.catalog.series import decode_chunk
from undeterred.journal.records import SYSTEM, TRAINING, VALIDATION, Outcome

MAX_STRETCHES = 2000


class Phase(str, enum.Enum):
    """What a trial was doing.

    `starting` lasts until the first result; `running` is unnamed work.
    """

    QUEUED = "queued"
    PAUSED = "paused"
    RESTARTING = "restarting"
    STARTING = "starting"
    TRAINING = "training"
    VALIDATING = "validating"
    CHECKPOINTING = "checkpointing"
    RUNNING = "running"
    FINISHING = "finishing"
    UNKNOWN = "unknown"


class Stretch(msgspec.Struct, frozen=True):
    phase: Phase
    start: float
    end: float


class Span(msgspec.Struct, frozen=True):
    """An attempt, or with no `attempt` a wait. Past 2,000, `stretches` is left empty."""

    attempt: int | None
    start: float
    end: float
    seconds: dict[Phase, float]
    stretches: list[Stretch]


class _Event(NamedTuple):
    time: float
    phase: Phase
    step: int | None = None


def of_trial(
    database: Database, trial: TrialRow, attempts: Sequence[AttemptRow], now: float
) -> list[Span]:
    """Return a trial's timeline without gaps, from its creation until its end or `now`."""
    spans, reached, wait = [], trial.created, Phase.QUEUED
    for attempt in attempts:
        if attempt.started > reached:
            spans.append(_span(None, [Stretch(wait, reached, attempt.started)]))
        reached = max(attempt.ended or now, attempt.started)
        with database.reading() as connection:
            events = _events(connection, attempt)
        spans.append(_span(attempt.number, _stretches(attempt, events, reached)))
        wait = Phase.RESTARTING if attempt.outcome is Outcome.FAILED else Phase.PAUSED
    if not attempts or trial.state in (State.QUEUED, State.PAUSED):
        wait = Phase.PAUSED if trial.state is State.PAUSED else wait
        spans.append(_span(None, [Stretch(wait, reached, max(trial.ended or now, reached))]))
    return spans


def _events(connection: sa.Connection, attempt: AttemptRow) -> list[_Event]:
    r, c = t.reports.c, t.checkpoints.c
    reports = sa.select(r.time, r.group, r.step).where(r.attempt_id == attempt.id)
    phases = {TRAINING: Phase.TRAINING, VALIDATION: Phase.VALIDATING}
    events = [
        _Event(time, phases[group], step)
        for time, group, step in connection.execute(reports.where(r.group.in_(phases)))
    ]
    # A checkpoint's `time` is when its state was captured, and writing may have gone on.
    saved = sa.select(sa.func.coalesce(c.replays_after, c.time), c.step)
    saved = saved.where(c.attempt_id == attempt.id, c.step.is_not(None))
    events += [_Event(time, Phase.CHECKPOINTING, step) for time, step in connection.execute(saved)]

    own = (t.chunks.c.attempt_id == attempt.id, t.series.c.group != SYSTEM)
    chunks = sa.select(sa.func.min(t.chunks.c.id), sa.func.max(t.chunks.c.max_time))
    first_chunk, last_point = connection.execute(chunks.join(t.series).where(*own)).one()
    if first_chunk is not None:
        data = connection.execute(sa.select(t.chunks.c.data).filter_by(id=first_chunk)).scalar_one()
        first_point = float(decode_chunk(data).time.min())
        # Points are rounded to the microsecond, and so may seem to follow their own report.
        if all(first_point + 1e-6 < event.time for event in events):
            events.append(_Event(first_point, Phase.STARTING))
        if all(last_point - 1e-6 > event.time for event in events):
            events.append(_Event(last_point, Phase.RUNNING))
    return sorted(events, key=lambda event: event.time)


def _stretches(attempt: AttemptRow, events: Sequence[_Event], end: float) -> list[Stretch]:
    stretches: list[Stretch] = []
    reached = attempt.started
    for until, phase in _boundaries(attempt, events, end):
        # Imported results carry the times of their own run.
        start, reached = reached, min(max(until, reached), end)
        if stretches and stretches[-1].phase is phase:
            start = stretches.pop().start
        if reached > start:
            stretches.append(Stretch(phase, start, reached))
    return stretches or [Stretch(Phase.RUNNING, end, end)]


def _boundaries(
    attempt: AttemptRow, events: Sequence[_Event], end: float
) -> Iterator[tuple[float, Phase]]:
    previous = None
    for event in events:
        if previous is None:
            yield event.time, Phase.STARTING
        elif event.phase is Phase.TRAINING or event.step == previous.step:
            yield event.time, event.phase
        else:  # Steps were taken that no training report marks the end of.
            yield event.time, Phase.RUNNING
        previous = event
    if attempt.outcome is Outcome.LOST:
        yield end, Phase.UNKNOWN  # It ends when the loss was noticed, which may be long after.
    elif events and attempt.outcome in (Outcome.COMPLETED, Outcome.PREEMPTED):
        yield end, Phase.FINISHING
    else:
        yield end, Phase.RUNNING


def _span(attempt: int | None, stretches: list[Stretch]) -> Span:
    seconds: dict[Phase, float] = collections.defaultdict(float)
    for stretch in stretches:
        seconds[stretch.phase] += stretch.end - stretch.start
    shown = stretches if len(stretches) <= MAX_STRETCHES else []
    return Span(attempt, stretches[0].start, stretches[-1].end, dict(seconds), shown)

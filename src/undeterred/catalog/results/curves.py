"""Read series for charts: which there are, their outlines, and what happened along the way."""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities.checkpoints import HAS_FILES
from undeterred.catalog.results.downsampling import Outline, Points, outline
from undeterred.catalog.results.results import chunks_of
from undeterred.catalog.rows import State
from undeterred.catalog.series import (
    MICROSECONDS,
    STEPS,
    Series,
    decode_chunk,
    decode_with_values,
)
from undeterred.catalog.sql import fetch, has_id
from undeterred.errors import NotFoundException, UndeterredError

_MOST_POINTS_IN_ALL = 1_000_000
# Enough to spread NumPy's cost for each call, and few enough to stay in the processor's cache.
_CHUNKS_PER_BLOCK = 4
_SHOWN = t.series.join(t.chunks, (t.chunks.c.series_id == t.series.c.id) & ~t.chunks.c.hidden)


class Axis(str, enum.Enum):
    STEP = "step"
    TIME = "time"  # Seconds since the trial began.


@dataclass(frozen=True)
class Window:
    """A range of a chart's axis, with both ends included."""

    axis: Axis = Axis.STEP
    start: float = -math.inf
    end: float = math.inf

    def __post_init__(self) -> None:
        if not self.start <= self.end:
            raise UndeterredError(f"No window starts at {self.start} and ends at {self.end}.")


class SeriesName(msgspec.Struct, frozen=True):
    """`points` and `updated`, the time of the newest, are over all the trials asked about."""

    group: str
    name: str
    points: int
    updated: float


class SeriesListing(msgspec.Struct, frozen=True):
    """`running` says whether any of the trials is running or queued, so that more may come."""

    series: list[SeriesName]
    running: bool


class Curve(Outline, frozen=True):
    """One trial's series within a window, which holds `points` of its points.

    Without `means`, `x` and `value` are every finite point, in the order they were logged. With
    them, they are the two ends and each bucket's lowest and highest point, in the order of `x`.
    """

    trial_id: int
    group: str
    name: str


class Milestone(msgspec.Struct, frozen=True):
    """A restart is any start but the first, even after a pause, at the step it went on from."""

    kind: Literal["checkpoint", "restart"]
    step: int
    seconds: float


class Curves:
    """Reads series for charts."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def listing(self, trial_ids: Sequence[int]) -> SeriesListing:
        """Every series that any of the trials has, in the order they were first logged."""
        keys = (t.series.c.group, t.series.c.name)
        query = sa.select(
            *keys,
            sa.func.sum(t.chunks.c.points).label("points"),
            sa.func.max(t.chunks.c.max_time).label("updated"),
        )
        query = query.select_from(_SHOWN).where(t.series.c.trial_id.in_(trial_ids))
        query = query.group_by(*keys).order_by(sa.func.min(t.series.c.id))
        with self._database.reading() as connection:
            states = _states(connection, trial_ids)
            running = not {State.RUNNING, State.QUEUED}.isdisjoint(states)
            return SeriesListing(fetch(connection, query, SeriesName), running)

    def within(
        self,
        window: Window,
        trial_ids: Sequence[int],
        groups: Sequence[str],
        names: Sequence[str],
        most_points: int,
    ) -> list[Curve]:
        """The series of these names that the trials have, in these groups or with none in any."""
        c, own = t.chunks.c, t.series.c
        query = sa.select(own.trial_id, own.group, own.name, c.series_id, c.id, c.points)
        query = query.add_columns(c.min_step, c.max_step, c.max_time).select_from(_SHOWN)
        query = query.where(own.trial_id.in_(trial_ids), own.name.in_(names))
        query = query.where(own.group.in_(groups) if groups else sa.true())
        with self._database.reading() as connection:
            _states(connection, trial_ids)
            rows = connection.execute(query.order_by(own.trial_id, c.series_id, c.id))
            found = [list(some) for _, some in itertools.groupby(rows, lambda row: row.series_id)]
            sizes = (min(sum(chunk.points for chunk in chunks), most_points) for chunks in found)
            if sum(sizes) > _MOST_POINTS_IN_ALL:
                raise UndeterredError(
                    f"These {len(found)} curves come to more than {_MOST_POINTS_IN_ALL:,} points. "
                    "Ask for fewer curves, or fewer points of each."
                )
            return [_curve(connection, chunks, window, most_points) for chunks in found]

    def milestones(self, trial_id: int) -> list[Milestone]:
        """Its restarts and the checkpoints that it still has, in the order of time."""
        a, c = t.attempts.c, t.checkpoints.c
        restarts = sa.select(sa.func.coalesce(a.resumed_step, 0), a.started)
        restarts = restarts.where(a.trial_id == trial_id, a.number > 1)
        saves = sa.select(c.step, c.time)
        saves = saves.where(c.trial_id == trial_id, HAS_FILES, ~c.hidden)
        with self._database.reading() as connection:
            _states(connection, [trial_id])
            began = _beginning(connection, trial_id)
            found = [Milestone("restart", n, at - began) for n, at in connection.execute(restarts)]
            found += [Milestone("checkpoint", n, at - began) for n, at in connection.execute(saves)]
        return sorted(found, key=lambda milestone: milestone.seconds)

    def pieces(self, trial_id: int, group: str, name: str) -> Iterator[Series]:
        """A whole series as it is now, decoded only as it is asked for."""
        with self._database.reading() as connection:
            return map(decode_chunk, chunks_of(connection, trial_id, group, name))


def _states(connection: sa.Connection, trial_ids: Sequence[int]) -> list[State]:
    """Raises for a trial that is not there."""
    chosen = sa.or_(sa.false(), *(has_id(t.trials.c.id, trial_id) for trial_id in trial_ids))
    rows = connection.execute(sa.select(t.trials.c.id, t.trials.c.state).where(chosen))
    states = {row.id: State(row.state) for row in rows}
    if missing := [trial_id for trial_id in trial_ids if trial_id not in states]:
        raise NotFoundException(f"There is no trial {missing[0]}.")
    return list(states.values())


def _beginning(connection: sa.Connection, trial_id: int) -> float:
    """When it first started, or its first point's time if earlier, as an imported one's is."""
    started = sa.select(t.attempts.c.started).where(t.attempts.c.trial_id == trial_id)
    times: list[float] = list(connection.scalars(started))
    oldest = sa.select(sa.func.min(t.chunks.c.id)).join_from(t.chunks, t.series)
    oldest = oldest.where(t.series.c.trial_id == trial_id).correlate(None)
    data = sa.select(t.chunks.c.data).where(t.chunks.c.id == oldest.scalar_subquery())
    times += [float(decode_chunk(chunk).time.min()) for chunk in connection.scalars(data)]
    return min(times, default=0.0)


def _curve(
    connection: sa.Connection, chunks: Sequence[Any], window: Window, most_points: int
) -> Curve:
    """Chunks whose summaries put them outside the window are never read."""
    series, began = chunks[0], 0.0
    if window.axis is Axis.TIME:
        began = _beginning(connection, series.trial_id)
        # A summary lacks the earliest time, and times are stored to the nearest microsecond.
        spans = {chunk.id: (-math.inf, chunk.max_time - began + 1e-6) for chunk in chunks}
    else:
        spans = {chunk.id: (chunk.min_step, chunk.max_step) for chunk in chunks}
    spans = {key: s for key, s in spans.items() if s[0] <= window.end and s[1] >= window.start}
    lowest = min((low for low, _ in spans.values()), default=0)
    highest = max((high for _, high in spans.values()), default=0)

    def blocks() -> Iterator[Points]:
        if not spans:
            return
        c = t.chunks.c
        query = sa.select(c.points, c.data).where(c.series_id == series.series_id, ~c.hidden)
        if len(spans) < len(chunks):
            query = query.where(c.id.in_(sa.bindparam("ids", list(spans), literal_execute=True)))
        for some in connection.execute(query.order_by(c.id)).partitions(_CHUNKS_PER_BLOCK):
            if window.axis is Axis.TIME:
                microseconds, values = decode_with_values(some, MICROSECONDS)
                points = Points(microseconds / 1e6 - began, values)
            else:
                points = Points(*decode_with_values(some, STEPS))
            if lowest < window.start or highest > window.end:
                points = points.take((points.x >= window.start) & (points.x <= window.end))
            yield points

    first = max(window.start, 0.0 if window.axis is Axis.TIME else lowest)
    last = min(window.end, highest)
    found = outline(blocks(), min(first, last), last, most_points)
    identity = {"trial_id": series.trial_id, "group": series.group, "name": series.name}
    return Curve(**msgspec.structs.asdict(found), **identity)

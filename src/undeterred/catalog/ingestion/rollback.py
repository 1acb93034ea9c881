"""Hide results whose work is done again. Nothing is deleted.

We know that in two ways. Our own loop repeats all that came after its checkpoint, so that is hidden
as the next attempt starts. Any other script shows what it repeats, a series at a time, by logging
at or before an earlier attempt's step. Hiding is done once, here, so that every read is a plain
`WHERE NOT hidden` and every chunk's summary describes only points that show.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.ingestion import sections
from undeterred.catalog.ingestion.sections import Cut, Integers, Mask, Places
from undeterred.catalog.series import Series, decode_chunks, encode_chunk, from_column
from undeterred.catalog.sql import batches
from undeterred.journal.records import SYSTEM, Media, Outcome, Report

_PLACE = ("id", "attempt_id", "section", "step", "time")
_SHOWN_CHUNKS = (
    sa.select(*t.chunks.c["id", "series_id", "attempt_id", "max_step"], t.series.c.free_steps)
    .join(t.series)
    .where(~t.chunks.c.hidden, t.series.c.group != SYSTEM)
    .order_by(t.chunks.c.series_id, t.chunks.c.id)
)


@dataclass(frozen=True)
class Chunks:
    """Some chunks of one series, decoded."""

    rows: "Sequence[sa.Row[Any]]"
    points: Series
    places: Places
    free_steps: bool

    @classmethod
    def read(cls, connection: sa.Connection, listed: Sequence[Any]) -> "Chunks":
        query = t.chunks.select().order_by(t.chunks.c.id)
        rows = [
            row
            for some in batches([chunk.id for chunk in listed])
            for row in connection.execute(query.where(t.chunks.c.id.in_(some)))
        ]
        points = decode_chunks([row.data for row in rows])
        attempts = np.repeat([row.attempt_id for row in rows], [row.points for row in rows])
        within = np.concatenate([sections.unpacked(row.sections, row.points) for row in rows])
        places = Places(attempts, within, points.step, points.time)
        return cls(rows, points, places, listed[0].free_steps)

    def spans(self) -> "Iterator[tuple[sa.Row[Any], slice]]":
        """Yield each chunk, and where its points lie among all."""
        ends = itertools.accumulate(row.points for row in self.rows)
        for row, end in zip(self.rows, ends, strict=True):
            yield row, slice(end - row.points, end)

    def hide(self, connection: sa.Connection, unwanted: Mask) -> None:
        for row, span in self.spans():
            gone, points, within = unwanted[span], self.points[span], self.places.section[span]
            update = t.chunks.update().where(t.chunks.c.id == row.id)
            if gone.all():
                connection.execute(update.values(hidden=True))
            elif gone.any():
                connection.execute(update.values(chunk_columns(points[~gone], within[~gone])))
                owner = {"series_id": row.series_id, "attempt_id": row.attempt_id, "hidden": True}
                hidden = chunk_columns(points[gone], within[gone])
                connection.execute(t.chunks.insert(), hidden | owner)


def chunk_columns(points: Series, within: Integers) -> dict[str, Any]:
    """Return a chunk's row, but for its owners. `within` is each point's section."""
    return {**encode_chunk(points), "sections": sections.packed(within)}


class Past(NamedTuple):
    """Which results came after a cut, and which of those a return to it drops."""

    after: Mask
    dropped: Mask


def points_past(
    connection: sa.Connection, trial_id: int, cut: Cut
) -> Iterator[tuple[Chunks, Past]]:
    """Yield, for each series, the chunks that may reach past a cut."""
    query = _SHOWN_CHUNKS.add_columns(t.chunks.c.sections, t.chunks.c.max_time)
    query = query.where(t.series.c.trial_id == trial_id)
    reaching = []
    for chunk in connection.execute(query):
        section = chunk.sections[-1][0] if chunk.sections else sections.UNKNOWN
        furthest = (chunk.attempt_id, section, chunk.max_step, chunk.max_time)
        if cut.is_past(Places(*(np.array([n]) for n in furthest)), free_steps=chunk.free_steps)[0]:
            reaching.append(chunk)
    for _, listed in itertools.groupby(reaching, key=lambda chunk: chunk.series_id):
        chunks = Chunks.read(connection, [*listed])
        yield chunks, _past(cut, chunks.places, free_steps=chunks.free_steps)


def rows_past(
    connection: sa.Connection,
    table: sa.Table,
    trial_id: int,
    cut: Cut,
    *among: sa.ColumnElement[bool],
) -> Iterator[tuple[Integers, Past]]:
    """Yield the ids of shown reports by group, or those of shown media by title and series."""
    keys = table.c["title", "series"] if table is t.media else [table.c.group]
    query = sa.select(*keys, *table.c[_PLACE]).where(table.c.trial_id == trial_id, ~table.c.hidden)
    found = connection.execute(query.where(*among).order_by(*keys, table.c.id)).all()
    for _, group in itertools.groupby(found, key=lambda row: row[: len(keys)]):
        rows = [*group]
        past = _past(cut, Places.of_rows(rows), free_steps=table is t.media)
        yield np.array([row.id for row in rows]), past


def _past(cut: Cut, places: Places, *, free_steps: bool) -> Past:
    """What follows a checkpoint at its own step, such as its validation, may not be done again."""
    after = cut.is_past(places, free_steps=free_steps)
    if free_steps and not cut.is_own_loop:  # Its step may count something else.
        return Past(after, after)
    return Past(after, after & np.logical_or.accumulate(after & (places.step != cut.step)))


def hide_past(connection: sa.Connection, trial_id: int, cut: Cut) -> None:
    """Hide what our own loop will do again."""
    for chunks, past in points_past(connection, trial_id, cut):
        chunks.hide(connection, past.dropped)
    for table in (t.reports, t.media):
        for ids, past in rows_past(connection, table, trial_id, cut, cut.may_be_past(table)):
            hide_rows(connection, table, ids[past.dropped].tolist())


def hide_rows(connection: sa.Connection, table: sa.Table, ids: Sequence[int]) -> None:
    for some in batches(ids):
        connection.execute(table.update().where(table.c.id.in_(some)).values(hidden=True))


class Repeats:
    """Hides what earlier attempts logged of a series, from the step at which this one logs it.

    Call it before the new results are stored. `score` gives a report's.
    """

    def __init__(
        self,
        connection: sa.Connection,
        attempt: "sa.Row[Any]",
        score: Callable[[Mapping[str, Any]], float | None],
    ) -> None:
        self._db = connection
        self._attempt = attempt
        self._score = score

    def hide_points(self, new: Mapping[int, Integers]) -> None:
        """`new` has the steps of each series, by its id."""
        lowest, c = {series_id: int(steps.min()) for series_id, steps in new.items()}, t.chunks.c
        reaching = (c.attempt_id.in_(self._earlier), c.max_step >= min(lowest.values()))
        reached = (
            chunk
            for chunk in self._db.execute(_SHOWN_CHUNKS.where(*reaching)).all()
            if chunk.max_step >= lowest.get(chunk.series_id, math.inf)
            and not (chunk.free_steps and chunk.attempt_id in self._finished)
        )
        for series_id, listed in itertools.groupby(reached, key=lambda chunk: chunk.series_id):
            chunks = Chunks.read(self._db, [*listed])
            is_first = functools.partial(self._has_none, t.chunks, series_id=series_id)
            steps, is_free = new[series_id], chunks.free_steps
            chunks.hide(self._db, self._repeated(chunks.places, steps, is_first, is_free))

    def hide_media(self, items: Iterable[Media]) -> None:
        new = defaultdict(list)
        for item in items:
            new[item.title, item.series].append(item.step)
        c, earlier = t.media.c, [*set(self._earlier) - set(self._finished)]
        query = sa.select(*c[_PLACE]).where(c.attempt_id.in_(earlier), ~c.hidden).order_by(c.id)
        for (title, series), steps in new.items():
            key = {"trial_id": self._attempt.trial_id, "title": title, "series": series}
            if rows := self._db.execute(query.filter_by(**key).where(c.step >= min(steps))).all():
                is_first = functools.partial(self._has_none, t.media, **key)
                repeated = self._repeated(Places.of_rows(rows), np.array(steps), is_first, True)
                hide_rows(self._db, t.media, [r.id for r in itertools.compress(rows, repeated)])

    def hide_reports(self, group: str, reports: Sequence[Report]) -> None:
        """Each metric goes as its series would. A report's other metrics stay, in a row apart."""
        new: defaultdict[str, list[int]] = defaultdict(list)
        for report in reports:
            for name in {*report.metrics, *report.columns}:
                covered = from_column(report.columns[name]).step if name in report.columns else ()
                new[name].append(int(min(covered, default=report.step)))
        if not new:
            return
        query = self._earlier_reports(group).where(t.reports.c.step >= min(map(min, new.values())))
        old = self._db.execute(query.order_by(t.reports.c.id)).all()
        logged = {name for report in reports for name in report.without_points}
        own_names = functools.cache(functools.partial(self._names_reported, group))
        gone = defaultdict(set)
        for name, steps in new.items() if old else ():
            spared = self._finished if name in logged else ()
            having = (row for row in old if name in row.metrics or name in row.batch_series)
            if rows := [row for row in having if row.attempt_id not in spared]:
                is_first = functools.partial(lambda name: name not in own_names(), name)
                places = Places.of_rows(rows)
                repeated = self._repeated(places, np.array(steps), is_first, name in logged)
                for row in itertools.compress(rows, repeated):
                    gone[row.id].add(name)
        self._hide_metrics([(row, gone[row.id]) for row in old if row.id in gone])

    def take_over_reports(self, group: str, steps: Collection[int]) -> list[dict[str, Any]]:
        """Hide and return what is left of earlier reports at these steps, which show only one."""
        c = t.reports.c
        query = self._earlier_reports(group).where(c.step.between(min(steps), max(steps)))
        rows = [row._asdict() for row in self._db.execute(query) if row.step in steps]
        hide_rows(self._db, t.reports, [row["id"] for row in rows])
        return rows

    def _repeated(
        self, old: Places, new: Integers, is_first: Callable[[], bool], free_steps: bool
    ) -> Mask:
        """Results from before the checkpoint go only if the series starts again among them.

        `is_first` says whether these are the attempt's first results in the series.
        """
        after = self._cut.is_past(old, free_steps=free_steps)
        before = ~after & (old.step >= new[0])
        if self._cut.is_own_loop and free_steps:
            before &= old.section == sections.FIRST
        goes_back = before.any() and not _goes_on(old.step, after, new[0]) and is_first()
        repeated: Mask = after & (old.step >= new.min())
        return repeated | before if goes_back else repeated

    def _hide_metrics(self, gone: "Iterable[tuple[sa.Row[Any], set[str]]]") -> None:
        whole = []
        for row, names in gone:
            left = self._part_of(row, {*row.metrics, *row.batch_series} - names)
            if any(isinstance(value, int | float) for value in left["metrics"].values()):
                self._db.execute(t.reports.update().filter_by(id=row.id).values(left))
                copy = {name: value for name, value in row._asdict().items() if name != "id"}
                part = self._part_of(row, names) | {"hidden": True}
                self._db.execute(t.reports.insert(), copy | part)
            else:
                whole.append(row.id)
        hide_rows(self._db, t.reports, whole)

    def _names_reported(self, group: str) -> set[str]:
        query = sa.select(t.reports.c.metrics).filter_by(attempt_id=self._attempt.id, group=group)
        return {name for metrics in self._db.scalars(query) for name in metrics}

    def _part_of(self, report: "sa.Row[Any]", names: Collection[str]) -> dict[str, Any]:
        metrics = {name: value for name, value in report.metrics.items() if name in names}
        return {
            "metrics": metrics,
            "batch_series": [name for name in report.batch_series if name in names],
            "score": self._score({"group": report.group, "metrics": metrics}),
        }

    def _earlier_reports(self, group: str) -> "sa.Select[Any]":
        own = {"trial_id": self._attempt.trial_id, "group": group, "hidden": False}
        return t.reports.select().filter_by(**own).where(t.reports.c.attempt_id != self._attempt.id)

    def _has_none(self, table: sa.Table, **key: Any) -> bool:
        own = sa.select(table.c.id).filter_by(attempt_id=self._attempt.id, **key)
        return self._db.scalar(own.limit(1)) is None

    @functools.cached_property
    def _cut(self) -> Cut:
        return Cut.at_checkpoint(self._db, self._attempt.checkpoint_uuid)

    @functools.cached_property
    def _outcomes(self) -> dict[int, str | None]:
        c = t.attempts.c
        earlier = (c.trial_id == self._attempt.trial_id, c.number < self._attempt.number)
        return dict(self._db.execute(sa.select(c.id, c.outcome).where(*earlier)).all())

    @property
    def _earlier(self) -> list[int]:
        return [*self._outcomes]

    @functools.cached_property
    def _finished(self) -> set[int]:
        """The attempts of a plain script that completed. What continues one is no restart."""
        outcomes = {} if self._attempt.managed else self._outcomes
        return {key for key, outcome in outcomes.items() if outcome == Outcome.COMPLETED}


def _goes_on(steps: Integers, after: Mask, first: int) -> bool:
    """Whether a series' `first` new step is one that could have followed the checkpoint.

    Some series repeat steps in an unbroken run too, such as an epoch's number for every batch.
    """
    if after.any() and steps[after][0] == first:
        return True
    if len(np.unique(steps)) == len(steps):
        return False
    return bool(steps[~after][-1] == first or (np.diff(steps) < 0).any())

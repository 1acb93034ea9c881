"""Read what trials recorded: series, reports, logs and splits. Hidden results show if asked for."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import experiments
from undeterred.catalog.results import resumes
from undeterred.catalog.results.resumes import Resume
from undeterred.catalog.rows import LogRow, ReportRow, SeriesRow
from undeterred.catalog.series import Series, decode_chunks
from undeterred.catalog.sql import as_dicts, batches, fetch, has_id
from undeterred.errors import NotFoundException
from undeterred.journal.records import FINGERPRINT_SPLIT, Split
from undeterred.system.masking import MASK

_VISIBLE_CHUNKS = (t.chunks.c.series_id == t.series.c.id, ~t.chunks.c.hidden)
SERIES_SHOWS = sa.exists().where(*_VISIBLE_CHUNKS).correlate(t.series)


@dataclass(frozen=True)
class LogFilter:
    ranks: Sequence[int] | None = None
    streams: Sequence[str] | None = None
    after: float | None = None
    before: float | None = None
    text: str | None = None

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        c = t.logs.c
        chosen: list[sa.ColumnElement[bool]] = []
        if self.ranks is not None:
            chosen.append(c.rank.in_(self.ranks))
        if self.streams is not None:
            chosen.append(c.stream.in_(self.streams))
        if self.after is not None:
            chosen.append(c.time > self.after)
        if self.before is not None:
            chosen.append(c.time < self.before)
        if self.text is not None:
            chosen.append(c.text.icontains(self.text, autoescape=True))
        return chosen


class Results:
    """Reads trials' series, reports, logs and splits."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def series_names(self, trial_id: int) -> list[tuple[str, str]]:
        """The group and name of each series that has a point to show."""
        c = t.series.c
        query = sa.select(c.group, c.name).where(c.trial_id == trial_id, SERIES_SHOWS)
        with self._database.reading() as connection:
            return [(group, name) for group, name in connection.execute(query.order_by(c.id))]

    def freely_logged(self, trial_id: int) -> set[tuple[str, str]]:
        """Return the group and name of each series whose steps the script chose, in `run.log`."""
        c = t.series.c
        query = sa.select(c.group, c.name).where(c.trial_id == trial_id, c.free_steps)
        with self._database.reading() as connection:
            return {(group, name) for group, name in connection.execute(query)}

    def series_groups(self, trial_id: int, name: str, superseded: bool = False) -> list[str]:
        """The groups that have a series of this name. With `superseded`, even a hidden one."""
        c = t.series.c
        query = sa.select(c.group).where(c.trial_id == trial_id, c.name == name)
        query = query if superseded else query.where(SERIES_SHOWS)
        with self._database.reading() as connection:
            return list(connection.scalars(query.order_by(c.id)))

    def series_summaries(self, trial_id: int) -> list[SeriesRow]:
        """Every series of a trial, without decoding any points."""
        c, keys = t.chunks.c, (t.series.c.id, t.series.c.group, t.series.c.name)
        query = sa.select(
            *keys,
            sa.func.sum(c.points).label("points"),
            sa.func.sum(c.finite_points).label("finite_points"),
            sa.func.max(c.max_step).label("max_step"),
            sa.func.min(c.min_value).label("min"),
            sa.func.max(c.max_value).label("max"),
            series_statistic("last").label("last"),
        ).where(t.series.c.trial_id == trial_id, *_VISIBLE_CHUNKS)
        with self._database.reading() as connection:
            rows = as_dicts(connection.execute(query.group_by(*keys[1:], keys[0])))
            sums = _sums(connection, trial_id)
        summaries = msgspec.convert([r | {"sum": sums[r["id"]]} for r in rows], list[SeriesRow])
        return sorted(summaries, key=lambda row: row.id)

    def series_by_id(self, series_ids: Sequence[int]) -> dict[int, Series]:
        c = t.chunks.c
        query = sa.select(c.series_id, c.data).where(~c.hidden).order_by(c.series_id, c.id)
        found = {}
        with self._database.reading() as connection:
            for some in batches(series_ids):
                rows = connection.execute(query.where(c.series_id.in_(some)))
                for series_id, chunks in itertools.groupby(rows, key=lambda row: row[0]):
                    found[series_id] = decode_chunks([data for _, data in chunks])
        return found

    def series(self, trial_id: int, group: str, name: str, superseded: bool = False) -> Series:
        """A series' points. With `superseded`, hidden ones too, an attempt at a time."""
        with self._database.reading() as connection:
            chunks = chunks_of(connection, trial_id, group, name, superseded=superseded)
        return decode_chunks(chunks)

    def resumes(self, trial_id: int) -> list[Resume]:
        """A record for each time that a trial was resumed, with its verdict."""
        with self._database.reading() as connection:
            return resumes.of_trial(connection, trial_id)

    def resumes_in(self, experiment_id: int) -> list[Resume]:
        """The resumes of all an experiment's trials."""
        with self._database.reading() as connection:
            return resumes.of_experiment(connection, experiment_id)

    def reports(self, trial_id: int, group: str | None = None) -> list[ReportRow]:
        """A trial's reports in step order, without their per-batch values."""
        with self._database.reading() as connection:
            query = _reports(trial_id, group).add_columns(sa.null().label("batch_metrics"))
            return fetch(connection, query, ReportRow)

    def report_groups(self, trial_id: int) -> list[str]:
        query = sa.select(t.reports.c.group).filter_by(trial_id=trial_id, hidden=False).distinct()
        with self._database.reading() as connection:
            return sorted(connection.scalars(query))

    def reports_with_batches(self, trial_id: int, group: str) -> list[ReportRow]:
        query = _reports(trial_id, group).add_columns(
            t.reports.c.batch_metrics, t.reports.c.batch_series
        )
        with self._database.reading() as connection:
            rows = as_dicts(connection.execute(query))
            for name in dict.fromkeys(name for row in rows for name in row["batch_series"]):
                series = decode_chunks(chunks_of(connection, trial_id, group, name))
                _fill_batches(rows, name, series)
        return msgspec.convert(rows, list[ReportRow])

    def best_validation(self, experiment_id: int) -> float | None:
        """The best finite value of the search metric among all an experiment's trials."""
        best = experiments.best_validation(t.reports.c.experiment_id == experiment_id)
        with self._database.reading() as connection:
            value = connection.scalar(sa.select(best).where(t.experiments.c.id == experiment_id))
        return None if value is None else float(value)

    def logs(
        self,
        trial_id: int,
        where: LogFilter | None = None,
        *,
        after_id: int = 0,
        before_id: int | None = None,
        limit: int = 10_000,
        newest_first: bool = False,
    ) -> list[LogRow]:
        """One page of a trial's log, in the order that its lines were stored."""
        query = t.logs.select().where(t.logs.c.trial_id == trial_id, t.logs.c.id > after_id)
        if before_id is not None:
            query = query.where(t.logs.c.id < before_id)
        query = query.where(*(where or LogFilter()).conditions())
        query = query.order_by(t.logs.c.id.desc() if newest_first else t.logs.c.id)
        sought, found, passed = ((where and where.text) or "").lower(), list[LogRow](), 0
        with self._database.reading() as connection:
            while len(found) < limit:
                page = fetch(connection, query.limit(limit).offset(passed), LogRow)
                # A line that matched only by a secret, now masked, would give that secret away.
                found += (row for row in page if MASK not in row.text or sought in row.text.lower())
                passed += limit
                if len(page) < limit:
                    break
        return found[:limit]

    def splits(self, trial_id: int, *, only_automatic: bool = False) -> dict[str, Split]:
        query = t.splits.select().where(t.splits.c.trial_id == trial_id)
        query = query.order_by(t.splits.c.name, t.splits.c.automatic.desc())
        if only_automatic:
            query = query.where(t.splits.c.automatic)
        else:
            query = query.where(t.splits.c.name != FINGERPRINT_SPLIT)
        with self._database.reading() as connection:
            return {
                row.name: msgspec.convert(row.split, Split) for row in connection.execute(query)
            }

    def packed_splits(self, trial_id: int) -> dict[str, bytes]:
        """Return the splits undecoded. One that the user logged replaces an automatic one."""
        c = t.splits.c
        query = sa.select(c.name, sa.type_coerce(c.split, sa.LargeBinary))
        query = query.where(c.trial_id == trial_id, c.name != FINGERPRINT_SPLIT)
        with self._database.reading() as connection:
            return dict(connection.execute(query.order_by(c.name, c.automatic.desc())).all())


def series_statistic(statistic: str) -> sa.ColumnElement[Any]:
    """The `last` value, or the `min` or `max` of the finite ones, for a query on `series`."""
    c = t.chunks.c
    if statistic == "last":
        query = sa.select(c.last_value).order_by(c.id.desc()).limit(1)
    else:
        query = sa.select(
            sa.func.min(c.min_value) if statistic == "min" else sa.func.max(c.max_value)
        )
    return query.where(*_VISIBLE_CHUNKS).correlate(t.series).scalar_subquery()


def chunks_of(
    connection: sa.Connection, trial_id: int, group: str, name: str, *, superseded: bool = False
) -> Sequence[bytes]:
    own, c = t.series.c, t.chunks.c
    query = sa.select(c.data).join(t.series)
    query = query.where(has_id(own.trial_id, trial_id), own.group == group, own.name == name)
    if superseded:
        # The hidden part of a chunk that a rollback split has a newer id than what followed it.
        query = query.order_by(c.attempt_id, c.hidden, sa.case((c.hidden, c.min_step), else_=0))
    else:
        query = query.where(~c.hidden)
    if not (chunks := connection.scalars(query.order_by(c.id)).all()):
        raise NotFoundException(f"Trial {trial_id} has no {group} series {name!r}.")
    return chunks


def _sums(connection: sa.Connection, trial_id: int) -> dict[int, float | None]:
    """Added up here, because a sum that overflows is an error in PostgreSQL."""
    query = sa.select(t.series.c.id, t.chunks.c.sum_value).order_by(t.chunks.c.id)
    sums: defaultdict[int, float] = defaultdict(float)
    for series_id, part in connection.execute(
        query.where(t.series.c.trial_id == trial_id, *_VISIBLE_CHUNKS)
    ):
        sums[series_id] += math.nan if part is None else part
    return {key: None if math.isnan(total) else total for key, total in sums.items()}


def _reports(trial_id: int, group: str | None) -> "sa.Select[Any]":
    c = t.reports.c
    columns = (c.trial_id, t.attempts.c.number.label("attempt"), c.group, c.step, c.time, c.metrics)
    query = sa.select(*columns).join_from(t.reports, t.attempts)
    query = query.where(c.trial_id == trial_id, ~c.hidden).order_by(c.step, c.id)
    return query if group is None else query.where(c.group == group)


def _fill_batches(reports: list[dict[str, Any]], name: str, series: Series) -> None:
    """Per-batch numbers are stored once, in their series; put them back into the reports."""
    values = dict(zip(series.step.tolist(), series.value.tolist(), strict=True))
    for report in reports:
        if name in report["batch_series"]:
            batches = report["batch_metrics"]
            for step, batch in enumerate(batches, start=report["step"] - len(batches) + 1):
                batch[name] = values.get(step)

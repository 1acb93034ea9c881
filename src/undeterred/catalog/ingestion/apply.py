"""Apply journal records to the catalog: the only way that a trial's output enters it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import sqlalchemy as sa

from undeterred.catalog import hparam_index, leases
from undeterred.catalog import schema as t
from undeterred.catalog.ingestion import attachments, rollback, sections
from undeterred.catalog.ingestion.points import PointBuffer, SeriesKey
from undeterred.catalog.ingestion.sections import Bookmark, Integers, Sectioner
from undeterred.catalog.rows import CheckpointState
from undeterred.catalog.series import (
    CHUNK_POINTS,
    Series,
    decode_chunk,
    from_column,
    join,
)
from undeterred.catalog.sql import batches
from undeterred.journal import records
from undeterred.journal.records import ArtifactKind

# Every delivery runs these, and building a statement takes longer than running it.
_ATTEMPT: "sa.Select[Any]" = (
    sa.select(
        *t.attempts.c["id", "trial_id", "number", "revoked", "checkpoint_uuid"],
        t.trials.c.experiment_id,
        *t.experiments.c["metric", "smaller_is_better", "managed"],
    )
    .select_from(t.attempts.join(t.trials).join(t.experiments))
    .where(t.attempts.c.uuid == sa.bindparam("uuid"))
)
_SERIES = t.series.select().where(t.series.c.trial_id == sa.bindparam("trial_id"))
_UNFILLED_CHUNKS = sa.select(*t.chunks.c["series_id", "id"]).where(
    t.chunks.c.attempt_id == sa.bindparam("attempt_id"),
    t.chunks.c.hidden == sa.bindparam("hidden"),
    t.chunks.c.points < CHUNK_POINTS,
)
_CHUNK_DATA = sa.select(*t.chunks.c["id", "data", "sections"]).where(
    t.chunks.c.id.in_(sa.bindparam("ids", expanding=True))
)
_GROW_CHUNK = t.chunks.update().where(t.chunks.c.id == sa.bindparam("tail"))
_ADD_SERIES = t.series.insert().returning(t.series)
_CHANGE_TRIAL = t.trials.update().where(t.trials.c.id == sa.bindparam("trial"))
_CHANGE_ATTEMPT = t.attempts.update().where(t.attempts.c.id == sa.bindparam("attempt"))
_CHANGE_CHECKPOINT = t.checkpoints.update().where(t.checkpoints.c.uuid == sa.bindparam("begun"))
_BOOKMARK = sa.select(t.attempts.c.bookmark).where(t.attempts.c.id == sa.bindparam("attempt"))
_PROVENANCE = sa.select(t.attempts.c.provenance).where(t.attempts.c.id == sa.bindparam("attempt"))
_REPORTS_BETWEEN = t.reports.select().where(
    t.reports.c.trial_id == sa.bindparam("trial_id"),
    t.reports.c.group == sa.bindparam("group"),
    t.reports.c.step.between(sa.bindparam("first"), sa.bindparam("last")),
    t.reports.c.attempt_id == sa.bindparam("attempt_id"),
    t.reports.c.hidden == sa.bindparam("hidden"),
)


def find_attempt(connection: sa.Connection, uuid: str) -> "sa.Row[Any] | None":
    return connection.execute(_ATTEMPT, {"uuid": uuid}).first()


def apply(
    connection: sa.Connection, attempt: "sa.Row[Any]", batch: Iterable[records.Record]
) -> None:
    ingestion = _Ingestion(connection, attempt)
    add_call, note_call = ingestion.points.add_call, ingestion.sectioner.take_call
    for place, record in enumerate(batch):
        if type(record) is records.Points:  # Most records are, and `match` is slow.
            note_call(place, record)
            add_call(place, record)
        else:
            ingestion.sectioner.take(place, record)
            ingestion.take(place, record)
    ingestion.finish()


class _Ingestion:
    """Gathers one attempt's records, so that each table is written to as few times as possible.

    A revoked attempt's results are kept but hidden, and it changes nothing about its trial.
    """

    def __init__(self, connection: sa.Connection, attempt: "sa.Row[Any]") -> None:
        self._db = connection
        self._attempt = attempt
        self._owner = {"attempt_id": attempt.id, "hidden": attempt.revoked}
        self.points = PointBuffer()
        self._bookmark = connection.scalar(_BOOKMARK, {"attempt": attempt.id})
        self.sectioner = Sectioner(Bookmark.of(self._bookmark))
        is_resumed = attempt.number > 1 and not attempt.revoked
        self._repeats = rollback.Repeats(connection, attempt, self._score) if is_resumed else None
        self._reports: dict[tuple[str, int], dict[str, Any]] = {}
        self._reported: defaultdict[str, list[records.Report]] = defaultdict(list)
        self._logs: list[dict[str, Any]] = []
        self._media: list[tuple[int, records.Media]] = []
        self._trial_changes: dict[str, Any] = {}

    def take(self, place: int, record: records.Record) -> None:
        match record:
            case records.Scalars():
                for name, value in record.values.items():
                    key = record.group, name
                    self.points.free_steps.add(key)
                    self.points.add_point(place, key, record.step, value, record.time)
            case records.Report():
                self._take_report(place, record)
            case records.LogLines():
                line = {
                    "trial_id": self._attempt.trial_id,
                    "attempt": self._attempt.number,
                    "time": record.time,
                    "rank": record.rank,
                    "stream": record.stream,
                }
                self._logs.extend({**line, "text": text} for text in record.lines)
            case records.Metadata():
                kept = {} if record.replace else self._trial_value("metadata")
                self._trial_changes["metadata"] = {**kept, **record.values}
            case records.Status():
                self._trial_changes["status"] = record.text
            case records.Progress():
                self._trial_changes["progress"] = record.fraction
            case records.Splits() if not self._attempt.revoked:
                self._write_splits(record)
            case records.CheckpointBegun():
                self._begin_checkpoint(record)
            case records.CheckpointSaved():
                self._commit_checkpoint(record)
            case records.CheckpointUsed():
                use = {"checkpoint_uuid": record.uuid, "trial_id": self._attempt.trial_id}
                self._db.execute(t.checkpoint_uses.delete().filter_by(**use))
                self._db.execute(t.checkpoint_uses.insert(), use)
            case records.Packages():
                self._change_attempt(packages=record.versions)
            case records.Provenance():
                self._write_provenance(record)
            case records.Media():
                self._media.append((self.sectioner.bookmark.section, record))
            case records.ArtifactSaved():
                ArtifactKind(record.kind)  # One of an unknown kind would break the listing of all.
                attachments.add_artifact(self._db, self._attempt, record)
            case records.Hparams() if not self._attempt.revoked:
                kept = self._trial_value("hparams")
                self._trial_changes["hparams"] = records.overlaid(kept, record.values)
            case records.Labels() if not self._attempt.revoked:
                self._add_labels(record)
            case records.Ended():
                self._write_outcome(record)
            case records.Reopened() if not self._attempt.revoked:
                leases.reopen(self._db, self._attempt)
            case records.Exited():
                self._write_exit(record)

    def finish(self) -> None:
        if columns := self.points.columns():
            self._write_points(columns)
        if self._reports:
            self._write_reports()
        if self._logs:
            self._db.execute(t.logs.insert(), self._logs)
        if self._media:
            if self._repeats:
                self._repeats.hide_media(item for _, item in self._media)
            attachments.add_media(self._db, self._attempt, self._media)
        self._write_bookmark()
        if self._trial_changes and not self._attempt.revoked:
            self._db.execute(
                _CHANGE_TRIAL, {"trial": self._attempt.trial_id, **self._trial_changes}
            )
            if "hparams" in self._trial_changes:
                hparam_index.write(self._db, self._attempt.trial_id, self._trial_changes["hparams"])

    def _write_bookmark(self) -> None:
        for uuid, place in self.sectioner.checkpoints.items():
            self._db.execute(_CHANGE_CHECKPOINT, {"begun": uuid, **place})
        if self.sectioner.bookmark != Bookmark.of(self._bookmark):
            self._change_attempt(bookmark=msgspec.to_builtins(self.sectioner.bookmark))

    def _trial_value(self, column: str) -> Any:
        if column in self._trial_changes:
            return self._trial_changes[column]
        return self._db.scalar(sa.select(t.trials.c[column]).filter_by(id=self._attempt.trial_id))

    def _change_attempt(self, **changes: Any) -> None:
        self._db.execute(_CHANGE_ATTEMPT, {"attempt": self._attempt.id, **changes})

    def _write_provenance(self, record: records.Provenance) -> None:
        known = self._db.scalar(_PROVENANCE, {"attempt": self._attempt.id}) or {}
        self._change_attempt(provenance=known | record.values)

    def _add_labels(self, record: records.Labels) -> None:
        own = t.experiments.c.id == self._attempt.experiment_id
        known = self._db.execute(sa.select(t.experiments.c.labels).where(own)).scalar_one()
        labels = list(dict.fromkeys(known + record.labels))
        self._db.execute(t.experiments.update().where(own).values(labels=labels))

    def _take_report(self, place: int, report: records.Report) -> None:
        self._reported[report.group].append(report)
        for name, column in report.columns.items():
            self.points.add_column(place, (report.group, name), from_column(column))
        for name, value in report.metrics.items():
            if isinstance(value, int | float) and name not in report.columns:
                self.points.add_point(place, (report.group, name), report.step, value, report.time)
        # Reading puts these values back into the batches, so both must be there.
        per_batch = [name for name, column in report.columns.items() if column.steps]
        row = {
            "group": report.group,
            "step": report.step,
            "time": report.time,
            "section": self.sectioner.bookmark.section,
            "metrics": report.metrics,
            "batch_metrics": report.batch_metrics,
            "batch_series": per_batch if report.batch_metrics else [],
        }
        earlier = self._reports.get((report.group, report.step))
        self._reports[report.group, report.step] = _merged(earlier, row) if earlier else row

    def _write_reports(self) -> None:
        for group, reports in self._reported.items():
            steps = {report.step for report in reports}
            self._merge_into_stored_reports(group, steps)
            if self._repeats:
                self._repeats.hide_reports(group, reports)
                for left in self._repeats.take_over_reports(group, steps):
                    new = self._reports[group, left["step"]]
                    new |= _merged(left, new) | {"section": new["section"]}
        ids = {"experiment_id": self._attempt.experiment_id, "trial_id": self._attempt.trial_id}
        rows = [
            {**row, **ids, **self._owner, "score": self._score(row)}
            for row in self._reports.values()
        ]
        self._db.execute(t.reports.insert(), rows)

    def _merge_into_stored_reports(self, group: str, steps: Collection[int]) -> None:
        own = {**self._owner, "trial_id": self._attempt.trial_id}
        span = {"group": group, "first": min(steps), "last": max(steps)}
        for stored in self._db.execute(_REPORTS_BETWEEN, own | span).mappings().all():
            if new := self._reports.get((group, stored["step"])):
                # Stored under a new id, so that whoever follows the reports sees it again.
                self._reports[group, stored["step"]] = _merged(dict(stored), new)
                self._db.execute(t.reports.delete().where(t.reports.c.id == stored["id"]))

    def _score(self, report: Mapping[str, Any]) -> float | None:
        value = report["metrics"].get(self._attempt.metric)
        if report["group"] != records.VALIDATION or not isinstance(value, int | float):
            return None
        if not math.isfinite(value):
            return None
        return float(value if self._attempt.smaller_is_better else -value)

    def _write_points(self, columns: dict[SeriesKey, tuple[Integers, Series]]) -> None:
        ids = self._series_ids(columns)
        if self._repeats:
            self._repeats.hide_points({ids[key]: new.step for key, (_, new) in columns.items()})
        tails = {row.series_id: row.id for row in self._db.execute(_UNFILLED_CHUNKS, self._owner)}
        growing = [tails[ids[key]] for key in columns if ids[key] in tails]
        stored = {
            row.id: row
            for some in batches(growing)
            for row in self._db.execute(_CHUNK_DATA, {"ids": some})
        }
        grown, new = [], []
        for key, (places, series) in columns.items():
            within = self.sectioner.sections_at(places)
            if (tail := tails.get(ids[key])) is not None:
                row = stored.pop(tail)
                earlier = decode_chunk(row.data)
                series = join([earlier, series])
                within = np.concatenate([sections.unpacked(row.sections, len(earlier)), within])
            spans = (slice(n, n + CHUNK_POINTS) for n in range(0, len(series), CHUNK_POINTS))
            chunks = [rollback.chunk_columns(series[span], within[span]) for span in spans]
            if tail is not None:
                grown.append({**chunks.pop(0), "tail": tail})
            new += [{**chunk, **self._owner, "series_id": ids[key]} for chunk in chunks]
        if grown:
            self._db.execute(_GROW_CHUNK, grown)
        if new:
            self._db.execute(t.chunks.insert(), new)

    def _series_ids(self, keys: Iterable[SeriesKey]) -> dict[SeriesKey, int]:
        trial_id = self._attempt.trial_id
        known = self._db.execute(_SERIES, {"trial_id": trial_id})
        ids = {(row.group, row.name): row.id for row in known}
        free, dialect = self.points.free_steps, self._db.dialect
        kept = {k: (t.name_as_kept(k[0], dialect), t.name_as_kept(k[1], dialect)) for k in keys}
        missing = [
            {"trial_id": trial_id, "group": key[0], "name": key[1], "free_steps": key in free}
            for key in kept
            if kept[key] not in ids
        ]
        if missing:
            added = self._db.execute(_ADD_SERIES, missing)
            ids |= {(row.group, row.name): row.id for row in added}
        return {key: ids[kept[key]] for key in kept}

    def _write_splits(self, record: records.Splits) -> None:
        splits = record.splits
        if record.unless_shared:
            splits = attachments.shared_splits(self._db, self._attempt.experiment_id, splits)
        for name, split in splits.items():
            key = {"trial_id": self._attempt.trial_id, "name": name, "automatic": record.automatic}
            self._db.execute(t.splits.delete().filter_by(**key))
            self._db.execute(t.splits.insert(), {**key, "split": split})

    def _begin_checkpoint(self, record: records.CheckpointBegun) -> None:
        row = {"uuid": record.uuid, "location": record.location, "state": CheckpointState.ACTIVE}
        self._db.execute(
            t.checkpoints.insert(), {**row, **self._owner, "trial_id": self._attempt.trial_id}
        )

    def _commit_checkpoint(self, record: records.CheckpointSaved) -> None:
        if math.isnan(record.time):  # SQLite would store it as null, which no listing takes.
            raise ValueError("the time of a checkpoint is NaN")
        changes = {
            "state": CheckpointState.COMPLETED,
            "hidden": self._attempt.revoked,
            "step": record.step,
            "time": record.time,
            "replays_after": record.replays_after,
            "by_script": record.by_script,
            "metadata": record.metadata,
            "files": record.files,
        }
        self._db.execute(_CHANGE_CHECKPOINT, {"begun": record.uuid, **changes})

    def _write_exit(self, record: records.Exited) -> None:
        known = self._db.scalar(sa.select(t.attempts.c.exits).filter_by(id=self._attempt.id))
        exits = dict(enumerate(known or ())) | {record.node: record.outcome}
        self._change_attempt(exits=[exits.get(node) for node in range(min(record.nodes, 2**16))])

    def _write_outcome(self, record: records.Ended) -> None:
        """Of several ranks' accounts an error counts over none, and the earliest is the cause.

        One machine's accounts arrive in order. An infinite time marks an echo of another's error.
        """
        c = t.attempts.c
        replaces: sa.ColumnElement[bool] = c.outcome.is_(None)
        if record.error is not None:
            goes_by_time = (c.outcome_machine != record.machine) | (c.outcome_time == math.inf)
            replaces = c.error.is_(None) | (goes_by_time & (c.outcome_time > record.time))
        is_open = c.ended.is_(None) | leases.IS_UNSETTLED
        attempt = t.attempts.update().where(c.id == self._attempt.id, is_open, replaces)
        when = {"outcome_time": record.time, "outcome_machine": record.machine}
        self._db.execute(attempt.values(outcome=record.outcome, error=record.error, **when))


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    return {
        **later,
        "section": earlier["section"],
        "metrics": {**earlier["metrics"], **later["metrics"]},
        "batch_metrics": later["batch_metrics"] or earlier["batch_metrics"],
        "batch_series": earlier["batch_series"] + later["batch_series"],
    }

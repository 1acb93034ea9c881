"""The catalog's record of checkpoints. Only committed ones are ever returned."""

import time
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.rows import CheckpointRow, CheckpointState
from undeterred.catalog.sql import fetch
from undeterred.errors import CheckpointNotFound
from undeterred.journal.records import VALIDATION

HAS_FILES = sa.or_(
    t.checkpoints.c.state == CheckpointState.COMPLETED,
    t.checkpoints.c.state == CheckpointState.PARTIALLY_DELETED,
)
_OTHER = t.checkpoints.alias("other")
# A script that starts over saves and validates other weights at the same steps.
_IS_OF_ANOTHER = (
    sa.exists()
    .where(_OTHER.c.attempt_id == t.reports.c.attempt_id, _OTHER.c.step == t.reports.c.step)
    .correlate_except(_OTHER)
)
IS_ITS_VALIDATION = sa.and_(
    t.reports.c.trial_id == t.checkpoints.c.trial_id,
    t.reports.c.group == VALIDATION,
    t.reports.c.step == t.checkpoints.c.step,
    ~t.reports.c.hidden,
    (t.reports.c.attempt_id <= t.checkpoints.c.attempt_id) | ~_IS_OF_ANOTHER,
)


def of_validation(column: sa.ColumnElement[Any]) -> "sa.Select[Any]":
    """A column of the validation at a checkpoint's own step, for a query on `checkpoints`."""
    return sa.select(column).where(IS_ITS_VALIDATION).order_by(t.reports.c.id.desc()).limit(1)


_COMMITTED = (
    sa.select(
        t.checkpoints,
        t.trials.c.experiment_id,
        t.attempts.c.number.label("attempt"),
        of_validation(t.reports.c.metrics).label("validation"),
    )
    .join_from(t.checkpoints, t.trials)
    .join(t.attempts, t.attempts.c.id == t.checkpoints.c.attempt_id)
    .where(t.checkpoints.c.step.is_not(None))
)
_USABLE = _COMMITTED.where(HAS_FILES, ~t.checkpoints.c.hidden)


class Checkpoints:
    """Reads and edits the rows of committed checkpoints."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, uuid: str) -> CheckpointRow:
        """Find a checkpoint by name, even a deleted one."""
        with self._database.reading() as connection:
            return find(connection, uuid)

    def of_trial(self, trial_id: int) -> list[CheckpointRow]:
        """A trial's usable checkpoints, oldest first."""
        return self._fetch(_USABLE.where(t.checkpoints.c.trial_id == trial_id))

    def of_experiment(self, experiment_id: int) -> list[CheckpointRow]:
        return self._fetch(_USABLE.where(t.trials.c.experiment_id == experiment_id))

    def users(self, uuid: str) -> list[int]:
        """The trials that reported using a checkpoint."""
        query = sa.select(t.checkpoint_uses.c.trial_id).filter_by(checkpoint_uuid=uuid)
        with self._database.reading() as connection:
            return sorted(connection.scalars(query))

    def edit_metadata(self, uuid: str, added: Mapping[str, Any], removed: Collection[str]) -> None:
        """Edit metadata in one transaction, so that two editors keep each other's keys."""
        own = t.checkpoints.c.uuid == uuid
        with self._database.writing() as connection:
            held = find(connection, uuid).metadata
            kept = {key: value for key, value in held.items() if key not in removed}
            connection.execute(t.checkpoints.update().where(own).values(metadata={**kept, **added}))

    def mark_damaged(self, checkpoint: CheckpointRow, flaw: str) -> str | None:
        """Stop listing it, and leave its files. Return the warning that its trial's log is given.

        There is none, and no mark, if it has been deleted or thinned out since the row was read.
        """
        warning = (
            f"Checkpoint {checkpoint.uuid} of trial {checkpoint.trial_id}, at step "
            f"{checkpoint.step}, is damaged and will not be used. {flaw}"
        )
        line = {"trial_id": checkpoint.trial_id, "attempt": checkpoint.attempt, "stream": "stderr"}
        with self._database.writing() as connection:
            own = t.checkpoints.c.uuid == checkpoint.uuid
            now = fetch(connection, _COMMITTED.where(own, HAS_FILES), CheckpointRow)
            if not now or now[0].files != checkpoint.files:
                return None
            connection.execute(
                t.checkpoints.update().where(own).values(state=CheckpointState.ERROR)
            )
            connection.execute(
                t.logs.insert(), {**line, "time": time.time(), "text": f"WARNING: {warning}"}
            )
        return warning

    def order_by_step(self, trial_id: int) -> None:
        """Reorder imported checkpoints by step, since ids decide which is the latest."""
        c = t.checkpoints.c
        with self._database.writing() as connection:
            own = sa.select(c.id).filter_by(trial_id=trial_id).order_by(c.step, c.id)
            ids = connection.scalars(own).all()
            # By way of negative ids, so that no two rows ever share one.
            connection.execute(t.checkpoints.update().filter_by(trial_id=trial_id).values(id=-c.id))
            for old, new in zip(ids, sorted(ids), strict=True):
                connection.execute(t.checkpoints.update().filter_by(id=-old).values(id=new))

    def _fetch(self, query: "sa.Select[Any]") -> list[CheckpointRow]:
        with self._database.reading() as connection:
            return fetch(connection, query.order_by(t.checkpoints.c.id), CheckpointRow)


def find(connection: sa.Connection, uuid: str) -> CheckpointRow:
    found = fetch(connection, _COMMITTED.where(t.checkpoints.c.uuid == uuid), CheckpointRow)
    if not found:
        raise CheckpointNotFound(f"There is no checkpoint {uuid}.")
    return found[0]


def latest(connection: sa.Connection, trial_id: int) -> CheckpointRow | None:
    own = _USABLE.where(t.checkpoints.c.trial_id == trial_id)
    found = fetch(connection, own.order_by(t.checkpoints.c.id.desc()).limit(1), CheckpointRow)
    return found[0] if found else None

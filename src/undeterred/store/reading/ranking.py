"""An experiment's trials in the order of their best validation."""

from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.store import schema as t
from undeterred.store.engine.database import Database
from undeterred.store.intake.records import VALIDATION
from undeterred.store.managing import catalog
from undeterred.store.rows import ExperimentRow, State, fetch


class RankedRow(msgspec.Struct, frozen=True):
    id: int
    state: State
    hparams: dict[str, Any]
    best_validation: float | None


def best_first(database: Database, experiment: ExperimentRow, limit: int) -> list[RankedRow]:
    """Those with no finite value come last, and ties go by id."""
    c = t.trials.c
    own = (t.reports.c.trial_id == c.id, t.reports.c.group == VALIDATION)
    best = catalog.best_validation(*own).label("best_validation")
    order = best.asc() if experiment.smaller_is_better else best.desc()
    query = sa.select(c.id, c.state, c.hparams, best).join_from(t.trials, t.experiments)
    query = query.where(c.experiment_id == experiment.id).order_by(order.nulls_last(), c.id)
    with database.reading() as connection:
        return fetch(connection, query.limit(limit), RankedRow)

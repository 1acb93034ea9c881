"""The one rule for the best trial and the best checkpoint, in SQL and for rows in hand.

A trial's score is its best finite validation that no restart has hidden, whatever its state. Of
equal scores the lower trial id wins, which does not depend on who reported first, and within a
trial the earlier checkpoint. Those with no score come last, by id.
"""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import experiments
from undeterred.catalog.rows import CheckpointRow, ExperimentRow, State, TrialRow
from undeterred.catalog.sql import fetch
from undeterred.journal.records import VALIDATION

_REPORTS_BEST_FIRST = (t.reports.c.score, t.reports.c.trial_id)
# For checkpoints joined to their validations.
CHECKPOINTS_BEST_FIRST = (*_REPORTS_BEST_FIRST, t.checkpoints.c.id)

# A trial's best value of the metric, for a query on `trials` and `experiments`.
BEST_VALIDATION = experiments.best_validation(
    t.reports.c.trial_id == t.trials.c.id, t.reports.c.group == VALIDATION
)

_SCORED_TRIALS = (
    sa.select(t.reports.c.trial_id)
    .where(t.reports.c.score.is_not(None), ~t.reports.c.hidden)
    .order_by(*_REPORTS_BEST_FIRST)
)


class RankedRow(msgspec.Struct, frozen=True):
    id: int
    state: State
    hparams: dict[str, Any]
    best_validation: float | None


_Trial = TypeVar("_Trial", RankedRow, TrialRow)


def score(value: Any, *, smaller_is_better: bool) -> float | None:
    """A metric's value as a number for which lower is better, or None if it cannot be ranked."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return value if smaller_is_better else -value


def rank_trials(trials: Iterable[_Trial], *, smaller_is_better: bool) -> list[_Trial]:
    """Trials, best first."""
    return sorted(trials, key=lambda row: _key(row.best_validation, row.id, smaller_is_better))


def rank_checkpoints(
    oldest_first: Iterable[CheckpointRow], metric: str | None, *, smaller_is_better: bool
) -> list[CheckpointRow]:
    """Checkpoints, best first by a metric of the validation at their own step."""
    return sorted(
        oldest_first, key=lambda row: _key(value_of(row, metric), row.trial_id, smaller_is_better)
    )


def value_of(checkpoint: CheckpointRow, metric: str | None) -> float | None:
    """A checkpoint's value of a validation metric, if it is one that can be ranked."""
    return score((checkpoint.validation or {}).get(metric or ""), smaller_is_better=True)


def best_first(database: Database, experiment: ExperimentRow, limit: int) -> list[RankedRow]:
    """The first of an experiment's trials, best first."""
    c = t.trials.c
    best = BEST_VALIDATION.label("best_validation")
    order = best.asc() if experiment.smaller_is_better else best.desc()
    query = sa.select(c.id, c.state, c.hparams, best).join_from(t.trials, t.experiments)
    query = query.where(c.experiment_id == experiment.id).order_by(order.nulls_last(), c.id)
    with database.reading() as connection:
        return fetch(connection, query.limit(limit), RankedRow)


def leaders(database: Database, experiment_id: int, count: int) -> list[int]:
    """The best scored trials, at a cost that does not grow with the search. There may be fewer."""
    query = _SCORED_TRIALS.where(t.reports.c.experiment_id == experiment_id)
    with database.reading() as connection:
        return list(dict.fromkeys(connection.scalars(query.limit(50 * count))))[:count]


def best_trial_id() -> sa.ColumnElement[int]:
    """The first trial of an experiment's ranking, for a query on `experiments`."""
    trials = t.trials.alias().c
    scored = _SCORED_TRIALS.where(t.reports.c.experiment_id == t.experiments.c.id).limit(1)
    first = sa.select(sa.func.min(trials.id)).where(trials.experiment_id == t.experiments.c.id)
    return sa.func.coalesce(
        *(q.correlate(t.experiments).scalar_subquery() for q in (scored, first))
    )


def _key(value: Any, trial_id: int, smaller_is_better: bool) -> tuple[float, int]:
    own = score(value, smaller_is_better=smaller_is_better)
    return math.inf if own is None else own, trial_id

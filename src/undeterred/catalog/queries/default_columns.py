"""The few hyperparameters and series that best tell some trials apart."""

from collections.abc import Sequence

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.queries.filters import Field, Hparam, Metric
from undeterred.catalog.results.results import SERIES_SHOWS
from undeterred.journal.records import SYSTEM, VALIDATION

_HPARAMS, _SERIES = 4, 3
# A trial class reports these beside its metrics, for its searcher.
_COUNTERS = ("batches", "epochs", "records")


def choose(connection: sa.Connection, trial_ids: Sequence[int]) -> list[Field]:
    return [*_results(connection, trial_ids), *_settings(connection, trial_ids)]


def _results(connection: sa.Connection, trial_ids: Sequence[int]) -> list[Metric]:
    """What was searched for, then what most have, then validation, then what was logged first."""
    c = t.series.c
    is_validation = sa.case((c.group == VALIDATION, 1), else_=0)
    is_sought = sa.func.max(sa.case((c.name == t.experiments.c.metric, is_validation), else_=0))
    query = sa.select(c.group, c.name).select_from(t.series.join(t.trials).join(t.experiments))
    query = query.where(c.trial_id.in_(trial_ids), c.group != SYSTEM, SERIES_SHOWS)
    query = query.where(c.name.not_in(_COUNTERS))
    order = (is_sought.desc(), sa.func.count().desc(), is_validation.desc(), sa.func.min(c.id))
    query = query.group_by(c.group, c.name).order_by(*order).limit(_SERIES)
    return [Metric(group, name) for group, name in connection.execute(query)]


def _settings(connection: sa.Connection, trial_ids: Sequence[int]) -> list[Hparam]:
    """Those that vary, unless there is only one trial, and first those that most have."""
    c = t.hparams.c
    variety = sa.func.count(c.number.distinct()) + sa.func.count(c.text.distinct())
    query = sa.select(c.name).where(c.trial_id.in_(trial_ids)).group_by(c.name)
    query = query.having(variety >= min(len(trial_ids), 2))
    query = query.order_by(sa.func.count().desc(), variety.desc(), c.name).limit(_HPARAMS)
    return [Hparam(name) for name in sorted(connection.scalars(query))]

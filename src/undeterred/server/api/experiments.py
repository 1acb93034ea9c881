"""One experiment: what it is, how it was configured, and how its trials rank."""

import io
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from fastapi import Query

from undeterred.catalog import hparam_index
from undeterred.catalog.entities import ranking
from undeterred.catalog.rows import Request, State
from undeterred.config import masked
from undeterred.server.routing import CurrentStore, Routes

routes = Routes("experiments")

_MAX_RANKED = 10_000


class RankedTrial(msgspec.Struct):
    """`hparams` are under dotted names. `best_validation` is of the experiment's metric."""

    id: int
    state: State
    hparams: dict[str, Any]
    best_validation: float | None


class ExperimentDetail(msgspec.Struct):
    """`managed` is false if a script recorded it. `request` is what it has yet to carry out."""

    id: int
    name: str
    description: str
    notes: str
    labels: list[str]
    workspace: str
    project: str
    user: str
    state: State
    request: Request | None
    managed: bool
    archived: bool
    progress: float
    error: str | None
    created: float
    ended: float | None
    metric: str | None
    smaller_is_better: bool
    trial_count: int
    best_trial: RankedTrial | None
    has_code: bool
    config: dict[str, Any]


class ConfigText(msgspec.Struct):
    """YAML with its secrets masked: as it was written, and with every default filled in."""

    written: str
    resolved: str


class Ranking(msgspec.Struct):
    """`logarithmic` names the hyperparameters that are searched on a log scale."""

    total: int
    trials: list[RankedTrial]
    logarithmic: list[str]


@routes.get("/experiments/{experiment_id}")
def get_experiment(store: CurrentStore, experiment_id: int) -> ExperimentDetail:
    """`best_trial` is the first of its ranking, which may not have been validated yet."""
    row = store.catalog.experiment(experiment_id)
    best = ranking.best_first(store.database, row, limit=1)
    derived = {
        "user": row.username,
        "best_trial": _ranked(best[0]) if best else None,
        "has_code": row.snapshot is not None,
        "config": masked(row.config),
    }
    return msgspec.convert(msgspec.structs.asdict(row) | derived, ExperimentDetail)


@routes.get("/experiments/{experiment_id}/config")
def get_config(store: CurrentStore, experiment_id: int) -> ConfigText:
    row = store.catalog.experiment(experiment_id)
    return ConfigText(_as_yaml(masked(row.written_config)), _as_yaml(masked(row.config)))


@routes.get("/experiments/{experiment_id}/ranking")
def get_ranking(
    store: CurrentStore,
    experiment_id: int,
    limit: Annotated[int, Query(ge=1, le=_MAX_RANKED)] = 1000,
) -> Ranking:
    """The best trials first, and those with no finite value last."""
    row = store.catalog.experiment(experiment_id)
    trials = [_ranked(trial) for trial in ranking.best_first(store.database, row, limit)]
    return Ranking(row.trial_count, trials, list(_logarithmic(row.config.get("hyperparameters"))))


def _ranked(row: ranking.RankedRow) -> RankedTrial:
    hparams = dict(hparam_index.leaves(row.hparams))
    return RankedTrial(row.id, row.state, hparams, row.best_validation)


def _logarithmic(section: Any, prefix: str = "") -> Iterator[str]:
    for name, value in section.items() if isinstance(section, Mapping) else ():
        if isinstance(value, Mapping) and value.get("type") == "log":
            yield prefix + name
        else:
            yield from _logarithmic(value, f"{prefix}{name}.")


def _as_yaml(config: Mapping[str, Any]) -> str:
    from ruamel.yaml import YAML

    text = io.StringIO()
    YAML().dump(config, text)
    return text.getvalue()

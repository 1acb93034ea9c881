"""Put rows in order. Those with no value come last in either direction, and ties keep theirs."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from undeterred.catalog.entities import ranking
from undeterred.catalog.rows import CheckpointRow, ExperimentRow, ModelRow, TrialRow
from undeterred.client._enums import (
    CheckpointSortBy,
    ExperimentSortBy,
    ModelSortBy,
    OrderBy,
    TrialSortBy,
)
from undeterred.errors import NotFoundException, suggestion
from undeterred.service.arguments import InvalidRequest, logger
from undeterred.service.operations import Service

_Row = TypeVar("_Row")
_Key = Callable[[_Row], Any]
_field = operator.attrgetter


def sort_experiments(
    service: Service, rows: Sequence[ExperimentRow], sort_by: ExperimentSortBy, order_by: OrderBy
) -> list[ExperimentRow]:
    checkpoints = service.checkpoints.of_experiment
    keys: dict[ExperimentSortBy, _Key[ExperimentRow]] = {
        ExperimentSortBy.ID: _field("id"),
        ExperimentSortBy.NAME: _field("name"),
        ExperimentSortBy.DESCRIPTION: _field("description"),
        ExperimentSortBy.START_TIME: _field("created"),
        ExperimentSortBy.END_TIME: _field("ended"),
        ExperimentSortBy.STATE: _field("state"),
        ExperimentSortBy.NUM_TRIALS: _field("trial_count"),
        ExperimentSortBy.PROGRESS: _field("progress"),
        ExperimentSortBy.USER: _field("username"),
        ExperimentSortBy.PROJECT_ID: _field("project_id"),
        ExperimentSortBy.CHECKPOINT_SIZE: lambda row: _size(checkpoints(row.id)),
        ExperimentSortBy.CHECKPOINT_COUNT: lambda row: len(checkpoints(row.id)),
        ExperimentSortBy.SEARCHER_METRIC_VAL: _field("best_validation"),
    }
    return _sorted(rows, _chosen(keys, sort_by), order_by)


def sort_trials(
    service: Service, experiment: ExperimentRow, sort_by: TrialSortBy, order_by: OrderBy
) -> list[TrialRow]:
    def score(value: Any) -> float | None:
        """Ascending means best first, whichever way the search metric points."""
        return ranking.score(value, smaller_is_better=experiment.smaller_is_better)

    now = time.time()
    keys: dict[TrialSortBy, _Key[TrialRow]] = {
        TrialSortBy.ID: _field("id"),
        TrialSortBy.START_TIME: _field("created"),
        TrialSortBy.END_TIME: _field("ended"),
        TrialSortBy.STATE: _field("state"),
        TrialSortBy.BEST_VALIDATION_METRIC: lambda row: score(row.best_validation),
        TrialSortBy.LATEST_VALIDATION_METRIC: lambda row: score(
            _lookup(row.latest_validation, experiment.metric)
        ),
        TrialSortBy.BATCHES_PROCESSED: _field("steps_completed"),
        TrialSortBy.DURATION: lambda row: (row.ended or now) - row.created,
        TrialSortBy.RESTARTS: _field("restarts"),
        TrialSortBy.CHECKPOINT_SIZE: lambda row: _size(service.checkpoints.of_trial(row.id)),
    }
    return _sorted(service.catalog.trials(experiment.id), _chosen(keys, sort_by), order_by)


def sort_models(
    rows: Sequence[ModelRow], sort_by: ModelSortBy, order_by: OrderBy
) -> list[ModelRow]:
    keys: dict[ModelSortBy, _Key[ModelRow]] = {
        ModelSortBy.NAME: _field("name"),
        ModelSortBy.DESCRIPTION: _field("description"),
        ModelSortBy.CREATION_TIME: _field("created"),
        ModelSortBy.LAST_UPDATED_TIME: _field("updated"),
        ModelSortBy.NUM_VERSIONS: _field("version_count"),
        ModelSortBy.WORKSPACE: _field("workspace"),
    }
    return _sorted(rows, _chosen(keys, sort_by), order_by)


def sort_checkpoints(
    experiment: ExperimentRow,
    rows: Sequence[CheckpointRow],
    sort_by: CheckpointSortBy | str | None,
    order_by: OrderBy | None,
) -> list[CheckpointRow]:
    """`sort_by` may name a validation metric. The default is the search metric, best first."""
    if sort_by is None or sort_by is CheckpointSortBy.SEARCHER_METRIC or isinstance(sort_by, str):
        name = sort_by if isinstance(sort_by, str) else None
        metric = _metric(experiment, rows, name)
        is_ascending = OrderBy(order_by) is OrderBy.ASC if order_by else None
        smaller_is_better = _direction(experiment, name, is_ascending)
        return ranking.rank_checkpoints(rows, metric, smaller_is_better=smaller_is_better)
    keys: dict[CheckpointSortBy, _Key[CheckpointRow]] = {
        CheckpointSortBy.UUID: _field("uuid"),
        CheckpointSortBy.TRIAL_ID: _field("trial_id"),
        CheckpointSortBy.BATCH_NUMBER: _field("step"),
        CheckpointSortBy.END_TIME: _field("time"),
        CheckpointSortBy.STATE: _field("state"),
    }
    return _sorted(rows, _chosen(keys, sort_by), order_by or OrderBy.ASC)


def top_checkpoints(
    experiment: ExperimentRow,
    rows: Sequence[CheckpointRow],
    limit: int,
    metric: str | None,
    smaller_is_better: bool | None,
) -> list[CheckpointRow]:
    """The best checkpoint of each of the best trials. A trial with no best offers its latest."""
    name = _metric(experiment, rows, metric)
    smaller_is_better = _direction(experiment, metric, smaller_is_better)
    by_trial: dict[int, CheckpointRow] = {}
    for row in ranking.rank_checkpoints(rows, name, smaller_is_better=smaller_is_better):
        if row.trial_id not in by_trial or ranking.value_of(by_trial[row.trial_id], name) is None:
            by_trial[row.trial_id] = row
    top = list(by_trial.values())[:limit]
    for row in top:
        if ranking.value_of(row, name) is None:
            reason = f"none has a finite {name!r}" if name else "there is no search metric"
            logger.warning("Taking trial %d's latest checkpoint, as %s.", row.trial_id, reason)
    return top


def _metric(
    experiment: ExperimentRow, rows: Sequence[CheckpointRow], metric: str | None
) -> str | None:
    reported = {name for row in rows for name in row.validation or ()}
    if metric is not None and reported and metric not in reported:
        raise NotFoundException(
            f"No checkpoint has the validation metric {metric!r}. {suggestion(metric, reported)}"
        )
    return metric or experiment.metric


def _direction(
    experiment: ExperimentRow, metric: str | None, smaller_is_better: bool | None
) -> bool:
    if smaller_is_better is None:
        smaller_is_better = experiment.smaller_is_better
        if metric not in (None, experiment.metric):
            logger.warning(
                "No direction was given for %r, so the searcher's applies: %s is better.",
                metric,
                "smaller" if smaller_is_better else "larger",
            )
    return smaller_is_better


def _chosen(keys: Mapping[Any, _Key[_Row]], sort_by: Any) -> _Key[_Row]:
    if sort_by not in keys:
        choices = ", ".join(map(str, keys))
        raise InvalidRequest(f"Cannot sort by {sort_by}. sort_by may be one of {choices}.")
    return keys[sort_by]


def _sorted(rows: Iterable[_Row], key: _Key[_Row], order_by: OrderBy) -> list[_Row]:
    keyed = [(key(row), row) for row in rows]
    present = [pair for pair in keyed if pair[0] is not None]
    present.sort(key=operator.itemgetter(0), reverse=OrderBy(order_by) is OrderBy.DESC)
    return [row for _, row in present] + [row for value, row in keyed if value is None]


def _lookup(metrics: Mapping[str, Any] | None, name: str | None) -> Any:
    return metrics.get(name) if metrics and name else None


def _size(checkpoints: Iterable[CheckpointRow]) -> int:
    return sum(file.size for row in checkpoints for file in row.files.values())

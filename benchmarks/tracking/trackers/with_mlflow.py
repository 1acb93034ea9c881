import contextlib
import functools
import os
import time
from collections.abc import Iterable, Iterator, Sequence

import mlflow
from mlflow.entities import Metric, Param

from benchmarks.tracking import work

DATABASE = work.STORE / "mlflow.db"
mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{DATABASE}"))
_DEFAULT_EXPERIMENT = "0"
_client = functools.cache(mlflow.MlflowClient)


@contextlib.contextmanager
def opened(name: str) -> Iterator[work.Log]:
    with mlflow.start_run(run_name=name):
        mlflow.log_params(work.HPARAMS)
        yield mlflow.log_metrics


def write(name: str, losses: Iterable[float]) -> None:
    _add_run(name, work.HPARAMS, _metrics("loss", losses))


def read(name: str, *metrics: str) -> list[work.Curve]:
    [run] = _client().search_runs([_DEFAULT_EXPERIMENT], f"attributes.run_name = '{name}'")
    series = (_client().get_metric_history(run.info.run_id, metric) for metric in metrics)
    return [([p.step for p in points], [p.value for p in points]) for points in series]


def add_trials(trials: Sequence[work.Trial]) -> None:
    for trial in trials:
        # Parameters are compared as text, so one that is filtered by size must be a metric too.
        lr = _metrics("lr", [trial.hparams["lr"]])
        losses = _metrics("validation_loss", trial.validation_losses)
        _add_run(trial.name, trial.hparams, lr + losses)


def find() -> list[str]:
    runs = _client().search_runs(
        [_DEFAULT_EXPERIMENT],
        f"metrics.lr < {work.LR_LIMIT} and metrics.validation_loss < {work.LOSS_LIMIT}",
        order_by=["metrics.validation_loss"],
    )
    return [run.info.run_name for run in runs]


def _metrics(key: str, values: Iterable[float]) -> list[Metric]:
    return [Metric(key, value, int(time.time() * 1e3), step) for step, value in enumerate(values)]


def _add_run(name: str, hparams: dict[str, float | str], metrics: list[Metric]) -> None:
    run_id = _client().create_run(_DEFAULT_EXPERIMENT, run_name=name).info.run_id
    _client().log_batch(run_id, metrics, [Param(k, str(v)) for k, v in hparams.items()])
    _client().set_terminated(run_id)

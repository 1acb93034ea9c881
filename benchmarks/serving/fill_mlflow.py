"""Insert the rows that MLflow's client would. Through the client it would take many minutes."""

import contextlib
import sqlite3
import sys
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence

import mlflow

from benchmarks.serving import contents
from benchmarks.tracking import work
from benchmarks.tracking.trackers.with_mlflow import DATABASE

_POINT = ("run_uuid", "key", "step", "value", "timestamp", "is_nan")


class _Runs:
    def __init__(self, connection: sqlite3.Connection, experiment: mlflow.entities.Experiment):
        self._connection = connection
        self._experiment = experiment

    def add(
        self, name: str, hparams: Mapping[str, object], metric: str, values: Sequence[float]
    ) -> None:
        run_id = uuid.uuid4().hex
        times = (contents.step_times(len(values), time.time()) * 1e3).astype(int).tolist()
        run = {
            "run_uuid": run_id,
            "name": name,
            "experiment_id": self._experiment.experiment_id,
            "artifact_uri": f"{self._experiment.artifact_location}/{run_id}/artifacts",
            "start_time": times[0],
            "end_time": times[-1],
            "status": "FINISHED",
            "lifecycle_stage": "active",
            "user_id": "unknown",
            "source_type": "UNKNOWN",
            **dict.fromkeys(("source_name", "source_version", "entry_point_name"), ""),
        }
        points = [(run_id, metric, step, v, times[step], False) for step, v in enumerate(values)]
        pair = ("run_uuid", "key", "value")
        self._insert("runs", list(run), [list(run.values())])
        self._insert("tags", pair, [(run_id, "mlflow.runName", name)])
        self._insert("params", pair, [(run_id, key, str(value)) for key, value in hparams.items()])
        self._insert("metrics", _POINT, points)
        self._insert("latest_metrics", _POINT, points[-1:])

    def _insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        names, places = ", ".join(columns), ", ".join("?" * len(columns))
        self._connection.executemany(f"INSERT INTO {table} ({names}) VALUES ({places})", rows)


if __name__ == "__main__":
    trials, points = map(int, sys.argv[1:])
    work.STORE.mkdir()
    [default] = mlflow.search_experiments()  # This makes the tables.
    with contextlib.closing(sqlite3.connect(DATABASE)) as connection, connection:
        runs = _Runs(connection, default)
        for trial in work.trials(trials):
            runs.add(trial.name, trial.hparams, "validation_loss", trial.validation_losses)
        if points:
            name = contents.series_name(points)
            runs.add(name, work.HPARAMS, "loss", contents.spiked_loss(points))

import contextlib
import os
from collections.abc import Iterator, Sequence

from benchmarks.tracking import work

os.environ["TRACKIO_DIR"] = str(work.STORE)  # It is read on import.

import trackio
from trackio.sqlite_storage import SQLiteStorage

# Trackio has no filter language, but `trackio query` takes SQL for its tables.
_GOOD_TRIALS = f"""
    SELECT run_name, (
        SELECT json_extract(CAST(metrics AS TEXT), '$.validation_loss') FROM metrics
        WHERE metrics.run_id = configs.run_id ORDER BY step DESC LIMIT 1
    ) AS loss
    FROM configs
    WHERE json_extract(CAST(config AS TEXT), '$.lr') < {work.LR_LIMIT} AND loss < {work.LOSS_LIMIT}
    ORDER BY loss
"""


@contextlib.contextmanager
def opened(name: str) -> Iterator[work.Log]:
    yield trackio.init(project=work.PROJECT, name=name, config=dict(work.HPARAMS)).log
    trackio.finish()


def fill(name: str, losses: Sequence[float]) -> None:
    SQLiteStorage.bulk_log(work.PROJECT, name, [{"loss": loss} for loss in losses])


def read(name: str, *metrics: str) -> list[work.Curve]:
    series = (SQLiteStorage.get_metric_values(work.PROJECT, name, metric) for metric in metrics)
    return [([p["step"] for p in points], [p["value"] for p in points]) for points in series]


def add_trials(trials: Sequence[work.Trial]) -> None:
    for trial in trials:
        rows = [{"validation_loss": loss} for loss in trial.validation_losses]
        SQLiteStorage.bulk_log(work.PROJECT, trial.name, rows, config=trial.hparams)


def find() -> list[str]:
    rows = SQLiteStorage.query_project(work.PROJECT, _GOOD_TRIALS)["rows"]
    return [row["run_name"] for row in rows]

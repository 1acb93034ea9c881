"""What each kind of thing shows: a record for `--json`, and some of its fields as a table."""

import dataclasses
import datetime
import enum
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.cli import _output
from undeterred.errors import UndeterredError

if TYPE_CHECKING:
    from undeterred.client import Checkpoint, Experiment, Trial, TrialMetrics

Record = dict[str, Any]


class Format(enum.Enum):
    TABLE = enum.auto()
    CSV = enum.auto()
    JSON = enum.auto()

    @classmethod
    def chosen(cls, as_json: bool, as_csv: bool) -> "Format":
        if as_json and as_csv:
            raise UndeterredError("Give --json or --csv, not both.")
        return cls.JSON if as_json else cls.CSV if as_csv else cls.TABLE


@dataclasses.dataclass(frozen=True)
class Listing:
    columns: Sequence[str]
    records: Sequence[Record]

    def show(self, form: Format) -> None:
        if form is Format.JSON:
            _output.print_json(self.records)
        elif form is Format.CSV:
            _output.write_csv(sys.stdout, self.columns, self._rows())
        else:
            _output.print_table([_title(name) for name in self.columns], self._rows())

    def save(self, path: Path) -> None:
        from undeterred.store.disk import writing_to

        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w", encoding="utf-8", newline="") as file:
                _output.write_csv(file, self.columns, self._rows())

    def _rows(self) -> list[list[Any]]:
        return [[record.get(name) for name in self.columns] for record in self.records]


def show_all(listings: Iterable[Listing], form: Format) -> None:
    for number, listing in enumerate(listings):
        if number:
            print()
        listing.show(form)


def show_fields(record: Record, leaving_out: Sequence[str] = ()) -> None:
    _output.print_fields({_title(k): v for k, v in record.items() if k not in leaving_out})


def experiments(found: Iterable["Experiment"], *, with_project: bool = False) -> Listing:
    columns = "id name state progress trial_count metric best_validation start_time end_time"
    project = ["workspace", "project"] if with_project else []
    return Listing([*columns.split(), *project], [_experiment(one) for one in found])


def trials(found: Iterable["Trial"]) -> Listing:
    columns = "id experiment_id state steps_completed best_validation restarts start_time hparams"
    return Listing(columns.split(), [_trial(one) for one in found])


def checkpoints(found: Iterable["Checkpoint"]) -> Listing:
    columns = "uuid trial_id steps_completed state report_time size validation"
    return Listing(columns.split(), [_checkpoint(one) for one in found])


def reports(found: Iterable["TrialMetrics"]) -> Listing:
    columns = ["trial_id", "trial_run_id", "group", "steps_completed", "end_time", "metrics"]
    return Listing(columns, [{name: getattr(one, name) for name in columns} for one in found])


def summaries(by_group: Mapping[str, Mapping[str, Record]]) -> Listing:
    records = [
        {"group": group, "metric": name, **summary}
        for group, metrics in by_group.items()
        for name, summary in metrics.items()
    ]
    return Listing(["group", "metric", "count", "min", "max", "mean", "last"], records)


def time(seconds: float | None) -> datetime.datetime | None:
    from undeterred.client._metrics import utc

    return None if seconds is None else utc(seconds)


def _experiment(experiment: "Experiment") -> Record:
    row = experiment._row
    return {
        "id": row.id,
        "name": row.name,
        "description": row.description,
        "labels": row.labels,
        "username": row.username,
        "workspace": experiment.config.get("workspace"),
        "project": experiment.config.get("project"),
        "state": row.state.value,
        "progress": row.progress,
        "trial_count": row.trial_count,
        "metric": row.metric,
        "smaller_is_better": row.smaller_is_better,
        "best_validation": row.best_validation,
        "start_time": time(row.created),
        "end_time": time(row.ended),
    }


def _trial(trial: "Trial") -> Record:
    row = trial._row
    return {
        "id": row.id,
        "experiment_id": row.experiment_id,
        "state": row.state.value,
        "status": row.status,
        "progress": row.progress,
        "steps_completed": row.steps_completed,
        "best_validation": row.best_validation,
        "latest_validation": row.latest_validation,
        "restarts": row.restarts,
        "seed": row.seed,
        "start_time": time(row.created),
        "end_time": time(row.ended),
        "hparams": row.hparams,
        "metadata": row.metadata,
    }


def _checkpoint(checkpoint: "Checkpoint") -> Record:
    row = checkpoint._row
    return {
        "uuid": row.uuid,
        "experiment_id": row.experiment_id,
        "trial_id": row.trial_id,
        "steps_completed": row.step,
        "state": row.state.value,
        "report_time": time(row.time),
        "size": sum(checkpoint.resources.values()),
        "validation": row.validation,
        "metadata": row.metadata,
        "resources": checkpoint.resources,
    }


def _title(name: str) -> str:
    return " ".join(w.upper() if w in ("id", "uuid") else w.capitalize() for w in name.split("_"))

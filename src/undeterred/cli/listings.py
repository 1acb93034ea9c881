"""What each kind of thing shows: a record for `--json`, and some of its fields as a table."""

import dataclasses
import datetime
import enum
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.cli import output
from undeterred.errors import UndeterredError

if TYPE_CHECKING:
    from undeterred.catalog.rows import (
        CheckpointRow,
        ExperimentRow,
        ModelRow,
        ModelVersionRow,
        ProjectRow,
        TrialRow,
    )
    from undeterred.client import TrialMetrics, Workspace
    from undeterred.service.operations import Service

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
    # Whether a table's headings are made into titles. Names that users chose are not.
    titled: bool = True

    def show(self, form: Format) -> None:
        if form is Format.JSON:
            output.print_json(self.records)
        elif form is Format.CSV:
            output.write_csv(sys.stdout, self.columns, self._rows())
        else:
            headings = [_title(name) if self.titled else name for name in self.columns]
            output.print_table(headings, self._rows())

    def show_one(self, as_json: bool) -> None:
        """Every field of its only record."""
        (record,) = self.records
        if as_json:
            output.print_json(record)
        else:
            show_fields(record)

    def save(self, path: Path) -> None:
        from undeterred.system.disk import writing_to

        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w", encoding="utf-8", newline="") as file:
                output.write_csv(file, self.columns, self._rows())

    def _rows(self) -> list[list[Any]]:
        return [[record.get(name) for name in self.columns] for record in self.records]


def show_all(listings: Iterable[Listing], form: Format) -> None:
    for number, listing in enumerate(listings):
        if number:
            print()
        listing.show(form)


def show_fields(record: Record, leaving_out: Sequence[str] = ()) -> None:
    output.print_fields({_title(k): v for k, v in record.items() if k not in leaving_out})


def experiments(
    found: Iterable["ExperimentRow"], *, with_project: bool = False, with_archived: bool = False
) -> Listing:
    columns = "id name state progress trial_count metric best_validation start_time end_time"
    project = ["workspace", "project"] if with_project else []
    archived = ["archived"] if with_archived else []
    shown = [*columns.split(), *project, *archived, "steps_completed", "labels"]
    return Listing(shown, [_experiment(one) for one in found])


def trials(found: Iterable["TrialRow"]) -> Listing:
    columns = "id experiment_id state steps_completed best_validation restarts start_time hparams"
    return Listing(columns.split(), [_trial(one) for one in found])


def checkpoints(found: Iterable["CheckpointRow"]) -> Listing:
    columns = "uuid trial_id steps_completed state report_time size validation"
    return Listing(columns.split(), [_checkpoint(one) for one in found])


def best_first(
    experiment: "ExperimentRow", rows: Sequence["CheckpointRow"]
) -> list["CheckpointRow"]:
    from undeterred.catalog.entities.ranking import rank_checkpoints

    return rank_checkpoints(rows, experiment.metric, smaller_is_better=experiment.smaller_is_better)


def records_of(columns: Mapping[str, Any]) -> list[Record]:
    """Turn columns, which are lists or NumPy arrays, into a record for each row."""
    plain = (cells if isinstance(cells, list) else cells.tolist() for cells in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*plain, strict=True)]


def workspaces(found: Iterable["Workspace"]) -> Listing:
    records = [
        {"id": one.id, "name": one.name, "projects": [p.name for p in one.list_projects()]}
        for one in found
    ]
    return Listing(["id", "name", "projects"], records)


def projects(found: Iterable["ProjectRow"]) -> Listing:
    columns = "id name experiment_count active_count archived description"
    return Listing(columns.split(), [_project(one) for one in found])


def models(found: Iterable["ModelRow"]) -> Listing:
    columns = "id name workspace version_count archived last_updated_time description"
    return Listing(columns.split(), [_model(one) for one in found])


def versions(service: "Service", found: Iterable["ModelVersionRow"]) -> Listing:
    columns = "version name checkpoint_uuid trial_id steps_completed validation comment"
    return Listing(
        columns.split(),
        [_version(one, service.checkpoints.get(one.checkpoint_uuid)) for one in found],
    )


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


def latest_values(service: "Service", trial_id: int) -> Listing:
    """Each series of results, as against measurements of the machine."""
    from undeterred.journal.records import SYSTEM

    records = [
        {
            "group": row.group,
            "name": row.name,
            "points": row.points,
            "max_step": row.max_step,
            "last": math.nan if row.last is None else row.last,
        }
        for row in service.results.series_summaries(trial_id)
        if row.group != SYSTEM
    ]
    return Listing(["group", "name", "points", "max_step", "last"], records)


def time(seconds: float | None) -> datetime.datetime | None:
    return (
        None if seconds is None else datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    )


def _experiment(row: "ExperimentRow") -> Record:
    from undeterred.service.states import experiment_state

    return {
        "id": row.id,
        "name": row.name,
        "description": row.description,
        "labels": row.labels,
        "username": row.username,
        "notes": row.notes,
        "workspace": row.workspace,
        "project": row.project,
        "project_id": row.project_id,
        "archived": row.archived,
        "state": experiment_state(row),
        "error": row.error,
        "progress": row.progress,
        "trial_count": row.trial_count,
        "steps_completed": row.steps_completed,
        "metric": row.metric,
        "smaller_is_better": row.smaller_is_better,
        "best_validation": row.best_validation,
        "start_time": time(row.created),
        "end_time": time(row.ended),
    }


def _trial(row: "TrialRow") -> Record:
    from undeterred.service.states import trial_state

    return {
        "id": row.id,
        "experiment_id": row.experiment_id,
        "name": row.name,
        "project": row.project,
        "labels": row.labels,
        "task_type": row.task_type,
        "state": trial_state(row),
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


def _checkpoint(row: "CheckpointRow") -> Record:
    sizes = {name: file.size for name, file in row.files.items()}
    return {
        "uuid": row.uuid,
        "experiment_id": row.experiment_id,
        "trial_id": row.trial_id,
        "steps_completed": row.step,
        "state": row.state.value,
        "report_time": time(row.time),
        "size": sum(sizes.values()),
        "validation": row.validation,
        "metadata": row.metadata,
        "resources": sizes,
    }


def _project(row: "ProjectRow") -> Record:
    return {
        "id": row.id,
        "name": row.name,
        "workspace": row.workspace,
        "key": row.key,
        "description": row.description,
        "notes": row.notes,
        "username": row.username,
        "archived": row.archived,
        "experiment_count": row.experiment_count,
        "active_count": row.active_count,
    }


def _model(row: "ModelRow") -> Record:
    return {
        "id": row.id,
        "name": row.name,
        "workspace": row.workspace,
        "description": row.description,
        "labels": row.labels,
        "metadata": row.metadata,
        "username": row.username,
        "archived": row.archived,
        "version_count": row.version_count,
        "creation_time": time(row.created),
        "last_updated_time": time(row.updated),
    }


def _version(row: "ModelVersionRow", checkpoint: "CheckpointRow") -> Record:
    return {
        "model_name": row.model_name,
        "version": row.number,
        "name": row.name,
        "comment": row.comment,
        "notes": row.notes,
        "creation_time": time(row.created),
        "checkpoint_uuid": checkpoint.uuid,
        "experiment_id": checkpoint.experiment_id,
        "trial_id": checkpoint.trial_id,
        "steps_completed": checkpoint.step,
        "validation": checkpoint.validation,
    }


def _title(name: str) -> str:
    return " ".join(w.upper() if w in ("id", "uuid") else w.capitalize() for w in name.split("_"))

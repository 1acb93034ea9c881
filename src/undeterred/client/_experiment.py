import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from undeterred.catalog.entities.edits import ExperimentEdit
from undeterred.catalog.rows import CheckpointRow, ExperimentRow
from undeterred.client import _downloads, _sorting
from undeterred.client._arguments import names
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._checkpoint_owner import CheckpointOwner
from undeterred.client._enums import ExperimentState, OrderBy, TrialSortBy
from undeterred.client._trial import Trial
from undeterred.client._trial_list import TrialList
from undeterred.config import masked
from undeterred.config.loading import Draft
from undeterred.errors import NotFoundException
from undeterred.service import states
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest, require_counts, warn_unused
from undeterred.service.operations import ControlOperations
from undeterred.system.home import Home


class Experiment(CheckpointOwner):
    """A config, a code snapshot and the trials made from them.

    Attributes keep their values until `reload` or an edit. Methods always read the newest.
    """

    def __init__(self, home: Home, row: ExperimentRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        return f"Experiment(id={self.id}, name={self.name!r}, state={self.state.name})"

    def reload(self) -> None:
        with connect(self._home) as service:
            self._take(service.catalog.experiment(self.id))

    def activate(self) -> None:
        """Run a paused experiment in the background."""
        self._steer(lambda control: control.activate(self.id))

    def pause(self) -> None:
        """Have its trials checkpoint and stop, until it is activated again."""
        self._steer(lambda control: control.pause(self.id))

    def cancel(self) -> None:
        """Have its trials checkpoint, and end it."""
        self._steer(lambda control: control.cancel(self.id))

    def kill(self) -> None:
        """End it at once, without checkpoints."""
        self._steer(lambda control: control.kill(self.id))

    def continue_training(
        self, overrides: Iterable[str] = (), *, config_file: str | os.PathLike[str] | None = None
    ) -> None:
        """Go on from its checkpoints, in the background, even if it had ended.

        `config_file` replaces its config, and each of `overrides` is an `a.b=value` on top.
        """
        changes = names(overrides)
        draft = None if config_file is None else Draft.read(Path(config_file).expanduser(), changes)
        with connect(self._home) as service:
            service.control.reopen(self.id, changes, draft)
        self.unarchive()
        self.activate()

    def wait(self, interval: float = 5.0) -> ExperimentState:
        """Return the state that the experiment ends in. A paused one raises `ValueError`."""
        self.reload()
        while not self._row.state.is_final:
            self._let_run(interval)
        return self.state

    def await_first_trial(self, interval: float = 0.1) -> Trial:
        self.reload()
        while not self._row.trial_count:
            if self._row.state.is_final:
                raise NotFoundException(f"Experiment {self.id} ended without starting a trial.")
            self._let_run(interval)
        return self.list_trials()[0]

    def list_trials(
        self, sort_by: TrialSortBy = TrialSortBy.ID, order_by: OrderBy = OrderBy.ASC
    ) -> TrialList:
        with connect(self._home) as service:
            rows = _sorting.sort_trials(service, self._row, sort_by, order_by)
        return TrialList(Trial(self._home, row) for row in rows)

    def iter_trials(
        self,
        sort_by: TrialSortBy = TrialSortBy.ID,
        order_by: OrderBy = OrderBy.ASC,
        limit: int | None = None,
    ) -> Iterator[Trial]:
        warn_unused("it is the size of a server's pages, and every trial is read", limit=limit)
        return iter(self.list_trials(sort_by, order_by))

    get_trials = list_trials  # Determined's older name.

    def top_n_checkpoints(
        self, limit: int, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> list[Checkpoint]:
        """The best checkpoint of each of the best `limit` trials, best first."""
        require_counts(limit=limit)
        return self._top(limit, sort_by, smaller_is_better)

    def download_code(self, output_dir: str | os.PathLike[str] | None = None) -> str:
        """Save the code snapshot as `exp-<id>_code.tar.gz`, and return the file's path."""
        target = Path(output_dir or "", f"exp-{self.id}_code.tar.gz").expanduser()
        with connect(self._home) as service:
            _downloads.save(service.files.read_code(self.id), target)
        return str(target)

    def set_name(self, name: str) -> None:
        self._edit(name=name)

    def set_description(self, description: str) -> None:
        self._edit(description=description)

    def set_notes(self, notes: str) -> None:
        self._edit(notes=notes)

    def set_labels(self, labels: Iterable[str]) -> None:
        self._edit(labels=names(labels))

    def add_label(self, label: str) -> None:
        self._edit(add_labels=names([label]))

    def remove_label(self, label: str) -> None:
        self._edit(remove_labels=[label])

    def move_to_project(self, workspace_name: str, project_name: str) -> None:
        with connect(self._home) as service:
            project = service.workspaces.project_named(workspace_name, project_name)
        self._edit(project_id=project.id)

    def archive(self) -> None:
        """Leave it out of `experiment list`. It must have ended, and nothing is deleted."""
        self._edit(archived=True)

    def unarchive(self) -> None:
        self._edit(archived=False)

    def set_max_slots(self, max_slots: int | None) -> None:
        """The most slots that its trials hold between them. None lifts the limit."""
        self._configure("resources", max_slots=max_slots)

    def set_weight(self, weight: float) -> None:
        self._configure("resources", weight=weight)

    def set_priority(self, priority: int) -> None:
        self._configure("resources", priority=priority)

    def apply_retention(
        self,
        *,
        save_experiment_best: int | None = None,
        save_trial_best: int | None = None,
        save_trial_latest: int | None = None,
        dry_run: bool = False,
    ) -> list[Checkpoint]:
        """Delete the checkpoints that its policy does not keep, and return them as they were.

        The counts that are given become part of the policy. A `dry_run` changes nothing.
        """
        given = {
            "save_experiment_best": save_experiment_best,
            "save_trial_best": save_trial_best,
            "save_trial_latest": save_trial_latest,
        }
        counts = {name: count for name, count in given.items() if count is not None}
        with connect(self._home) as service:
            rows = service.retention.doomed(self.id, policy=counts)
            if not dry_run:
                if counts:
                    self._keep_counts(counts)
                rows = service.retention.apply(self.id)
        return [Checkpoint(self._home, row) for row in rows]

    def delete_tensorboard_files(self) -> None:
        with connect(self._home) as service:
            service.delete.tensorboard_files(self.id)

    def delete(self) -> None:
        """Remove it with its results, checkpoints and files. It must not be running."""
        with connect(self._home) as service:
            service.delete.experiment(self.id)
        self.state = ExperimentState.DELETED

    def _keep_counts(self, counts: Mapping[str, int]) -> None:
        if self._row.managed:
            self._configure("checkpoint_storage", **counts)
        else:
            with connect(self._home) as service:
                service.retention.set_counts(self.id, counts)
            self.reload()

    def _configure(self, section: str, **values: float | None) -> None:
        overrides = [f"{section}.{k}={'null' if v is None else v}" for k, v in values.items()]
        self._steer(lambda control: control.configure(self.id, overrides))

    def _steer(self, action: Callable[[ControlOperations], None]) -> None:
        with connect(self._home) as service:
            action(service.control)
        self.reload()

    def _edit(self, **changes: Any) -> None:
        with connect(self._home) as service:
            self._take(service.catalog.edit_experiment(self.id, ExperimentEdit(**changes)))

    def _let_run(self, seconds: float) -> None:
        if self.state is ExperimentState.PAUSED:
            raise InvalidRequest(
                f"Experiment {self.id} is paused. Carry on with: undeterred resume {self.id}"
            )
        time.sleep(seconds)
        self.reload()

    def _checkpoints(self) -> tuple[ExperimentRow, list[CheckpointRow]]:
        with connect(self._home) as service:
            return self._row, service.checkpoints.of_experiment(self.id)

    def _take(self, row: ExperimentRow) -> None:
        self._row = row
        self.id = row.id
        self.name = row.name
        self.description = row.description
        self.labels = set(row.labels)
        self.notes = row.notes
        self.archived = row.archived
        self.project_id = row.project_id
        self.workspace_id = row.workspace_id
        self.state = states.of_experiment(row)
        self.error = row.error
        self.progress = row.progress
        self.config = masked(row.config)

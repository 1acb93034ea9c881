"""Experiments and their trials, which lead to each other."""

import abc
import functools
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from undeterred.catalog.entities.edits import ExperimentEdit
from undeterred.catalog.queries.filters import parse_sort
from undeterred.catalog.results import environments
from undeterred.catalog.results.environments import Attempt
from undeterred.catalog.results.folders import ModelFolder, WorkingFolder
from undeterred.catalog.results.resumes import Resume
from undeterred.catalog.rows import AttemptRow, CheckpointRow, ExperimentRow, TrialRow
from undeterred.catalog.series import Series
from undeterred.client import _downloads, _metrics, _series, _sorting
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._enums import (
    CheckpointSortBy,
    ExperimentState,
    OrderBy,
    TrialSortBy,
    TrialState,
)
from undeterred.client._metrics import TrialMetrics, utc
from undeterred.client._outputs import OutputOwner
from undeterred.config import masked
from undeterred.config.loading import Draft
from undeterred.errors import CheckpointNotFound, NotFoundException
from undeterred.journal.records import TRAINING, VALIDATION
from undeterred.service import arguments
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest, logger, names, require_counts, warn_unused
from undeterred.service.logs import Moment, format_line, read_log
from undeterred.service.operations import ControlOperations, Service
from undeterred.service.retention import apply_retention
from undeterred.service.states import experiment_state, trial_state
from undeterred.system.home import Home
from undeterred.system.tables import Table, Tabular

if TYPE_CHECKING:
    from undeterred.compare.reproduction import ReproductionResult
    from undeterred.compare.trials import TrialComparison

_POLL_SECONDS = 0.2
_ORDERS = {"asc": OrderBy.ASC, "desc": OrderBy.DESC} | {order: order for order in OrderBy}


class CheckpointOwner(abc.ABC):
    """What experiments and trials have in common: checkpoints to list and to choose among."""

    id: int
    _home: Home

    def list_checkpoints(
        self,
        sort_by: CheckpointSortBy | str | None = None,
        order_by: OrderBy | None = None,
        max_results: int | None = None,
    ) -> list[Checkpoint]:
        """Return the checkpoints that are not deleted, by default best first.

        Those with no finite value come last. Ties go to the lower trial id, then to the earliest.

        Args:
            sort_by: A validation metric's name or a `CheckpointSortBy`. By default, the searcher's
                metric.
            order_by: The direction. For a metric it defaults to the searcher's.
            max_results: The most to return.
        """
        require_counts(max_results=max_results)
        rows = _sorting.sort_checkpoints(*self._checkpoints(), sort_by, order_by)
        return [Checkpoint(self._home, row) for row in rows[:max_results]]

    def top_checkpoint(
        self, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> Checkpoint:
        """Return the best checkpoint or, with a warning, the latest if none can be ranked.

        Args:
            sort_by: A validation metric, by default the searcher's.
            smaller_is_better: The metric's direction, by default the searcher's.
        """
        return self._first(self._top(1, sort_by, smaller_is_better))

    @abc.abstractmethod
    def _checkpoints(self) -> tuple[ExperimentRow, list[CheckpointRow]]:
        """The usable checkpoints, oldest first, and the experiment whose metric ranks them."""

    def _top(
        self, limit: int, sort_by: str | None, smaller_is_better: bool | None
    ) -> list[Checkpoint]:
        rows = _sorting.top_checkpoints(*self._checkpoints(), limit, sort_by, smaller_is_better)
        return [Checkpoint(self._home, row) for row in rows]

    def _first(self, checkpoints: list[Checkpoint]) -> Checkpoint:
        if not checkpoints:
            raise CheckpointNotFound(f"{type(self).__name__} {self.id} has no checkpoints.")
        return checkpoints[0]


class Trial(CheckpointOwner, OutputOwner):
    """One set of hyperparameters and its results.

    Its attributes are `id`, `experiment_id`, `state`, `hparams`, `metadata` and `restarts`, and its
    experiment's `name`, `project` and `labels`. They and its properties keep their values until
    `reload`. Methods always read the newest results.
    """

    def __init__(self, home: Home, row: TrialRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        return f"Trial(id={self.id}, experiment_id={self.experiment_id}, state={self.state.name})"

    def reload(self) -> None:
        """Read the attributes and properties again."""
        with connect(self._home) as service:
            self._take(service.catalog.trial(self.id))
        for cached in ("attempts", "error", "packages", "provenance", "resumes", "summary_metrics"):
            vars(self).pop(cached, None)

    def kill(self) -> None:
        """End it at once, without a checkpoint. The rest of its search goes on."""
        with connect(self._home) as service:
            service.control.kill_trial(self.id)
        self.reload()

    def diff(self, other: "Trial | int") -> "TrialComparison":
        """Say how it differs from the trial or id `other`, and where their curves part."""
        other_id = other.id if isinstance(other, Trial) else operator.index(other)
        if other_id == self.id:
            raise InvalidRequest(f"Trial {self.id} cannot be compared with itself.")
        with connect(self._home) as service:
            return service.comparisons.trials(self.id, other_id)

    def reproduce(self) -> "ReproductionResult":
        """Run it again as a new experiment, wait for that, and say whether it `matched`."""
        with connect(self._home) as service:
            row = service.catalog.experiment(service.control.reproduce(self.id))
        experiment = Experiment(self._home, row)
        while True:
            experiment.activate()
            experiment.wait(_POLL_SECONDS)
            with connect(self._home) as service:
                if not service.control.advance_reproduction(experiment.id):
                    return service.comparisons.verdict(experiment.id)

    def fork(
        self, step: int | None = None, overrides: Iterable[str] = (), *, activate: bool = True
    ) -> "Trial":
        """Branch from a checkpoint into a new experiment, and return that one's only trial.

        Args:
            step: The checkpoint's step, by default the latest.
            overrides: Changes to the config, each as `a.b=value`.
            activate: Whether to run it now, in the background.
        """
        if step is not None and type(step) is not int:
            raise TypeError(f"step must be a whole number or None, not {step!r}.")
        changes = arguments.names(overrides)
        with connect(self._home) as service:
            row = service.catalog.trial(service.control.fork(self.id, step, changes))
            if activate:
                service.control.activate(row.experiment_id)
            return Trial(self._home, service.catalog.trial(row.id))

    def get_experiment(self) -> "Experiment":
        """Return its experiment."""
        with connect(self._home) as service:
            return Experiment(self._home, service.catalog.experiment(self.experiment_id))

    @functools.cached_property
    def error(self) -> str | None:
        """The traceback or message that the latest attempt ended with, if there was one.

        A later script's failure is not a completed trial's. It is in `attempts`.
        """
        with connect(self._home) as service:
            return environments.error_of(*self._history(service))

    @functools.cached_property
    def summary_metrics(self) -> dict[str, dict[str, dict[str, Any]]]:
        """A summary of each metric, under `avg_metrics`, `validation_metrics` or its own group.

        Each has `type` and `last`, and a number has `count`, `sum`, `min`, `max` and `mean`. A NaN
        makes the sum and the mean NaN, but is neither the minimum nor the maximum.
        """
        with connect(self._home) as service:
            return _metrics.summarize(service, self.id)

    @functools.cached_property
    def packages(self) -> dict[str, str]:
        """The version of each distribution that its first attempt had. See also `attempts`."""
        with connect(self._home) as service:
            experiment = service.catalog.experiment(self.experiment_id)
            return environments.packages_of(experiment, service.attempts.of_trial(self.id)) or {}

    @functools.cached_property
    def provenance(self) -> dict[str, Any]:
        """How it was first started: git commit and diff, command line, arguments and machine."""
        with connect(self._home) as service:
            experiment = service.catalog.experiment(self.experiment_id)
            return environments.provenance_of(experiment, service.attempts.of_trial(self.id))

    @functools.cached_property
    def attempts(self) -> list[Attempt]:
        """Each start of its processes, with that one's command, machine, packages and outcome."""
        with connect(self._home) as service:
            return environments.describe_attempts(*self._history(service))

    @functools.cached_property
    def resumes(self) -> list[Resume]:
        """A record for each resume: its `step`, its `verdict`, and what had changed."""
        with connect(self._home) as service:
            return service.results.resumes(self.id)

    def list_files(self, *, include_code: bool = False) -> dict[str, int]:
        """Return the size of each file that it wrote or changed in its working folder, by path.

        `include_code` adds those that are still as in the snapshot. Bytecode and links are left
        out.
        """
        with connect(self._home) as service:
            return service.files.working(self.id, bool(include_code))

    def download_files(
        self,
        path: str | os.PathLike[str],
        patterns: Iterable[str] | None = None,
        *,
        include_code: bool = False,
    ) -> dict[str, int]:
        """Copy out the files that `list_files` gives, and return their sizes.

        Args:
            path: The folder to copy to. Files of the same name are replaced.
            patterns: Globs that start at the working folder. `**` crosses folders, and each must
                match something.
            include_code: Also copy the files that are still as in the snapshot.
        """
        sizes = self.list_files(include_code=include_code)
        folder, target = WorkingFolder(self.id), Path(path).expanduser()
        with connect(self._home) as service:
            return _downloads.download_files(service.files, folder, sizes, patterns, target)

    def list_model_dir(self) -> dict[str, int]:
        """The size of each file in the folder that callbacks know as `model_dir`, by path."""
        with connect(self._home) as service:
            return service.files.model_dir(self.id)

    def download_model_dir(
        self, path: str | os.PathLike[str], patterns: Iterable[str] | None = None
    ) -> dict[str, int]:
        """Copy the files of `list_model_dir` to `path`, with their `latest` links.

        `patterns` and the result are as in `download_files`.
        """
        sizes, folder, target = self.list_model_dir(), ModelFolder(self.id), Path(path).expanduser()
        with connect(self._home) as service:
            copied = _downloads.download_files(service.files, folder, sizes, patterns, target)
            _downloads.link_latest(service.files.latest_folders(self.id), copied, target)
        return copied

    def series_names(self) -> list[tuple[str, str]]:
        """The group and the name of every series."""
        with connect(self._home) as service:
            return service.results.series_names(self.id)

    def series(self, name: str, group: str | None = None, *, superseded: bool = False) -> Series:
        """Return every point of a series, in the order logged.

        Args:
            name: The series' name.
            group: Needed only if several groups have that name.
            superseded: Add the points that restarts have hidden, an attempt at a time, so that
                steps repeat.
        """
        with connect(self._home) as service:
            return _series.one(service, self.id, name, group, bool(superseded))

    def series_table(self, names: Iterable[str] | None = None, group: str | None = None) -> Table:
        """Return a table with a row for each point: group, name, step, value and time.

        It has every series, or those with these `names` or in this `group`.
        """
        chosen = None if names is None else arguments.names(names)
        with connect(self._home) as service:
            return _series.table(service, self.id, chosen, group)

    def splits(self) -> dict[str, list[int | str]]:
        """The ids of the samples in each part of the data, such as `train` and `validation`."""
        with connect(self._home) as service:
            splits = service.results.splits(self.id)
        return {name: split.ids for name, split in splits.items()}

    def iter_metrics(self, group: str | None = None) -> Iterator[TrialMetrics]:
        """Yield the reports of a `group`, such as `validation`, or of each, in step order."""
        return _metrics.iter_reports(self._home, [self.id], group)

    def iter_logs(
        self,
        follow: bool = False,
        *,
        head: int | None = None,
        tail: int | None = None,
        container_ids: Sequence[str] | None = None,
        rank_ids: Sequence[int] | None = None,
        stdtypes: Sequence[str] | None = None,
        min_level: str | None = None,
        timestamp_before: Moment | None = None,
        timestamp_after: Moment | None = None,
        sources: Sequence[str] | None = None,
        search_text: str | None = None,
    ) -> Iterator[str]:
        """Yield the lines of its log, each with its time, rank and newline.

        Args:
            follow: Go on until the trial ends or is paused.
            head: Only the first so many of the lines that pass the other filters.
            tail: Only the last so many.
            container_ids: Has no effect.
            rank_ids: Only lines from these ranks.
            stdtypes: Only lines from `stdout`, or from `stderr`.
            min_level: Only lines of this level and above. One that does not begin with a level,
                such as `WARNING:`, is `INFO`.
            timestamp_before: Only lines before an RFC 3339 time, a `datetime` or seconds since
                1970. A time with no zone is local.
            timestamp_after: Only lines after such a time.
            sources: Has no effect.
            search_text: Only lines that hold this text.
        """
        reason = "lines come from a trial's processes, with no containers or agents between"
        warn_unused(reason, container_ids=container_ids, sources=sources)
        rows = read_log(
            self._home,
            self.id,
            follow=follow,
            head=head,
            tail=tail,
            rank_ids=rank_ids,
            stdtypes=stdtypes,
            min_level=min_level,
            timestamp_before=timestamp_before,
            timestamp_after=timestamp_after,
            search_text=search_text,
        )
        return (format_line(row) + "\n" for row in rows)

    def select_checkpoint(
        self,
        latest: bool = False,
        best: bool = False,
        uuid: str | None = None,
        sort_by: str | None = None,
        smaller_is_better: bool | None = None,
    ) -> Checkpoint:
        """Return the `latest` checkpoint, the `best`, or the one with this `uuid`.

        Give exactly one. `sort_by` and `smaller_is_better` go with `best`, as in `top_checkpoint`.
        """
        if [bool(latest), bool(best), uuid is not None].count(True) != 1:
            raise InvalidRequest("Give exactly one of latest, best and uuid.")
        if best:
            return self.top_checkpoint(sort_by, smaller_is_better)
        if sort_by is not None or smaller_is_better is not None:
            raise InvalidRequest("sort_by and smaller_is_better go only with best.")
        _, rows = self._checkpoints()
        if uuid is not None:
            rows = [row for row in rows if row.uuid == str(uuid)]
            if not rows:
                raise CheckpointNotFound(f"Trial {self.id} has no checkpoint {uuid}.")
        return self._first([Checkpoint(self._home, row) for row in rows[-1:]])

    # Determined's older names.
    logs = iter_logs
    stream_metrics = iter_metrics
    get_checkpoints = CheckpointOwner.list_checkpoints

    def stream_training_metrics(self) -> Iterator[TrialMetrics]:
        """Yield its training reports."""
        return self.iter_metrics(TRAINING)

    def stream_validation_metrics(self) -> Iterator[TrialMetrics]:
        """Yield its validation reports."""
        return self.iter_metrics(VALIDATION)

    def _history(self, service: Service) -> tuple[ExperimentRow, TrialRow, list[AttemptRow]]:
        experiment = service.catalog.experiment(self.experiment_id)
        return experiment, service.catalog.trial(self.id), service.attempts.of_trial(self.id)

    def _checkpoints(self) -> tuple[ExperimentRow, list[CheckpointRow]]:
        with connect(self._home) as service:
            return service.catalog.experiment(self.experiment_id), service.checkpoints.of_trial(
                self.id
            )

    def _take(self, row: TrialRow) -> None:
        self._row = row
        self.id = row.id
        self.experiment_id = row.experiment_id
        self.name = row.name
        self.project = row.project
        self.labels = set(row.labels)
        self.state = TrialState[trial_state(row)]
        self.hparams = row.hparams
        self.metadata = row.metadata
        self.restarts = row.restarts


class TrialList(Tabular, list[Trial]):
    """A list of trials, which converts to a table with a row for each."""

    @overload
    def __getitem__(self, which: SupportsIndex, /) -> Trial: ...
    @overload
    def __getitem__(self, which: slice, /) -> "TrialList": ...
    def __getitem__(self, which: SupportsIndex | slice, /) -> "Trial | TrialList":
        if isinstance(which, slice):
            return TrialList(super().__getitem__(which))
        return super().__getitem__(which)

    def table(self, columns: Iterable[str] | None = None) -> Table:
        """Return a table with a row for each trial.

        `columns` are fields, as filters name them. The default is all that any of the trials has.
        """
        # A list is built as any other, so only its trials know their store.
        home = self[0]._home if self else None  # noqa: SLF001
        with connect(home) as service:
            ids = [trial.id for trial in self]
            page = service.finder.table(ids, None if columns is None else names(columns))
        for name in page.cells.keys() & {"created", "ended"}:
            page.cells[name] = [None if when is None else utc(when) for when in page.cells[name]]
        _warn(page.warnings)
        return Table(page.cells)

    def _columns(self) -> dict[str, Any]:
        table = self.table()
        return {name: table[name] for name in table}


def find_trials(
    home: Home,
    filter: str | None,
    sort_by: Iterable[str] | None,
    order_by: OrderBy | str | None,
    limit: int | None,
    offset: int,
) -> TrialList:
    require_counts(limit=limit, offset=offset)
    if not isinstance(sort_by, Iterable | None):
        raise InvalidRequest(f'sort_by names a field, such as "validation.loss", not {sort_by}.')
    if order_by is not None and order_by not in _ORDERS:
        raise InvalidRequest(f'order_by is "asc", "desc" or an OrderBy, not {order_by!r}.')
    keys, order = names(sort_by), None if order_by is None else _ORDERS[order_by]
    if order is OrderBy.ASC and any(key.descending for text in keys for key in parse_sort(text)):
        raise InvalidRequest("order_by is ascending, but a '-' in sort_by asks for descending.")
    with connect(home) as service:
        page = service.finder.page(
            "" if filter is None else filter,
            sort_by=keys,
            descending=order is OrderBy.DESC,
            limit=limit,
            offset=offset,
        )
    _warn(page.warnings)
    return TrialList(Trial(home, row) for row in page.trials)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)


class Experiment(CheckpointOwner):
    """A config, a code snapshot and the trials made from them.

    Its attributes are `id`, `name`, `description`, `notes`, `labels`, `archived`, `project_id`,
    `workspace_id`, `state`, `progress`, `config` (with secrets masked) and `error` (a failure that
    belongs to no trial, such as the searcher's). They keep their values until `reload` or an edit.
    Methods always read the newest results.

    `pause`, `cancel` and `kill` wait up to 10 seconds for their effect, and then return anyway.
    """

    def __init__(self, home: Home, row: ExperimentRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        return f"Experiment(id={self.id}, name={self.name!r}, state={self.state.name})"

    def reload(self) -> None:
        """Read the attributes again."""
        with connect(self._home) as service:
            self._take(service.catalog.experiment(self.id))

    def activate(self) -> None:
        """Run a paused experiment in the background."""
        self._steer(lambda control: control.activate(self.id))

    def pause(self) -> None:
        """Have its trials checkpoint and stop, until it is activated again."""
        self._steer(lambda control: control.pause(self.id))

    def cancel(self) -> None:
        """Have its trials checkpoint, and end it as `CANCELED`."""
        self._steer(lambda control: control.cancel(self.id))

    def kill(self) -> None:
        """End it at once as `CANCELED`, without checkpoints."""
        self._steer(lambda control: control.kill(self.id))

    def continue_training(
        self, overrides: Iterable[str] = (), *, config_file: str | os.PathLike[str] | None = None
    ) -> None:
        """Go on from its checkpoints in the background, even if it had ended.

        It must not be running.

        Args:
            overrides: Changes to its config, such as `searcher.max_length.batches=2000`.
            config_file: A config that replaces its own, before the overrides apply.
        """
        changes = names(overrides)
        draft = None if config_file is None else Draft.read(Path(config_file).expanduser(), changes)
        with connect(self._home) as service:
            service.control.reopen(self.id, changes, draft)
        self.unarchive()
        self.activate()

    def wait(self, interval: float = 5.0) -> ExperimentState:
        """Poll every `interval` seconds, and return the final state.

        A paused experiment raises `ValueError`.
        """
        self.reload()
        while not self._row.state.is_final:
            self._let_run(interval)
        return self.state

    def await_first_trial(self, interval: float = 0.1) -> Trial:
        """Poll every `interval` seconds, and return the first trial once there is one."""
        self.reload()
        while not self._row.trial_count:
            if self._row.state.is_final:
                raise NotFoundException(f"Experiment {self.id} ended without starting a trial.")
            self._let_run(interval)
        return self.list_trials()[0]

    def list_trials(
        self, sort_by: TrialSortBy = TrialSortBy.ID, order_by: OrderBy = OrderBy.ASC
    ) -> TrialList:
        """Return its trials, sorted by `sort_by` in the direction `order_by`.

        For the best or the latest validation, ascending means best first.
        """
        with connect(self._home) as service:
            rows = _sorting.sort_trials(service, self._row, sort_by, order_by)
        return TrialList(Trial(self._home, row) for row in rows)

    def iter_trials(
        self,
        sort_by: TrialSortBy = TrialSortBy.ID,
        order_by: OrderBy = OrderBy.ASC,
        limit: int | None = None,
    ) -> Iterator[Trial]:
        """Iterate over `list_trials` with this `sort_by` and `order_by`. `limit` has no effect."""
        warn_unused("it is the size of a server's pages, and every trial is read", limit=limit)
        return iter(self.list_trials(sort_by, order_by))

    get_trials = list_trials  # Determined's older name.

    def top_n_checkpoints(
        self, limit: int, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> list[Checkpoint]:
        """Return the best checkpoint of each of the best trials, best first.

        Args:
            limit: How many trials.
            sort_by: A validation metric, by default the searcher's.
            smaller_is_better: The metric's direction, by default the searcher's.
        """
        require_counts(limit=limit)
        return self._top(limit, sort_by, smaller_is_better)

    def download_code(self, output_dir: str | os.PathLike[str] | None = None) -> str:
        """Save the code in `output_dir` as `exp-<id>_code.tar.gz`, and return the file's path."""
        target = Path(output_dir or "", f"exp-{self.id}_code.tar.gz").expanduser()
        with connect(self._home) as service:
            _downloads.save(service.files.read_code(self.id), target)
        return str(target)

    def set_name(self, name: str) -> None:
        """Replace its `name`. As with every edit, `config` still shows what was submitted."""
        self._edit(name=name)

    def set_description(self, description: str) -> None:
        """Replace its `description`."""
        self._edit(description=description)

    def set_notes(self, notes: str) -> None:
        """Replace its `notes`."""
        self._edit(notes=notes)

    def set_labels(self, labels: Iterable[str]) -> None:
        """Replace its `labels`."""
        self._edit(labels=names(labels))

    def add_label(self, label: str) -> None:
        """Add a `label`."""
        self._edit(add_labels=names([label]))

    def remove_label(self, label: str) -> None:
        """Remove a `label`."""
        self._edit(remove_labels=[label])

    def move_to_project(self, workspace_name: str, project_name: str) -> None:
        """Move it to the existing project `project_name` of the workspace `workspace_name`."""
        with connect(self._home) as service:
            project = service.workspaces.project_named(workspace_name, project_name)
        self._edit(project_id=project.id)

    def archive(self) -> None:
        """Leave it out of `experiment list`. It must have ended, and nothing is deleted."""
        self._edit(archived=True)

    def unarchive(self) -> None:
        """Show it in `experiment list` again."""
        self._edit(archived=False)

    def set_max_slots(self, max_slots: int | None) -> None:
        """Limit its trials to `max_slots` between them, even while it runs. None lifts it."""
        self._set_resource("max_slots", max_slots)

    def set_weight(self, weight: float) -> None:
        """Change the `weight` in its `resources`, even while it runs."""
        self._set_resource("weight", weight)

    def set_priority(self, priority: int) -> None:
        """Change its `priority` for slots, from 1 (first) to 99, even while it runs."""
        self._set_resource("priority", priority)

    def apply_retention(
        self,
        *,
        save_experiment_best: int | None = None,
        save_trial_best: int | None = None,
        save_trial_latest: int | None = None,
        dry_run: bool = False,
    ) -> list[Checkpoint]:
        """Delete the checkpoints that its policy does not keep, and return them as they were.

        The counts that are given become part of the policy.

        Args:
            save_experiment_best: How many of the experiment's best to keep.
            save_trial_best: How many of each trial's best to keep.
            save_trial_latest: How many of each trial's latest to keep.
            dry_run: Return the same, and change nothing.
        """
        given = {
            "save_experiment_best": save_experiment_best,
            "save_trial_best": save_trial_best,
            "save_trial_latest": save_trial_latest,
        }
        rows = apply_retention(self._home, self.id, given, dry_run=dry_run)
        if not dry_run and any(count is not None for count in given.values()):
            self.reload()
        return [Checkpoint(self._home, row) for row in rows]

    def delete_tensorboard_files(self) -> None:
        """Remove its trials' TensorBoard folders. It must not be running."""
        with connect(self._home) as service:
            service.delete.tensorboard_files(self.id)

    def delete(self) -> None:
        """Remove it with its results, checkpoints and files. Its ids are never used again.

        This is refused while it runs, while one of its checkpoints is registered, and while an
        unfinished experiment warm-starts from one.
        """
        with connect(self._home) as service:
            service.delete.experiment(self.id)
        self.state = ExperimentState.DELETED

    def _set_resource(self, name: str, value: float | None) -> None:
        override = f"resources.{name}={'null' if value is None else value}"
        self._steer(lambda control: control.configure(self.id, [override]))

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
        self.state = ExperimentState[experiment_state(row)]
        self.error = row.error
        self.progress = row.progress
        self.config = masked(row.config)

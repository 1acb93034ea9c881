import functools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.catalog.results import environments
from undeterred.catalog.results.environments import Attempt
from undeterred.catalog.results.folders import ModelFolder, WorkingFolder
from undeterred.catalog.results.resumes import Resume
from undeterred.catalog.rows import AttemptRow, CheckpointRow, ExperimentRow, SeriesRow, TrialRow
from undeterred.catalog.series import Series
from undeterred.client import _arguments, _metrics, _series, _working_files
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._checkpoint_owner import CheckpointOwner
from undeterred.client._metrics import TrialMetrics
from undeterred.client._outputs import OutputOwner
from undeterred.errors import CheckpointNotFound
from undeterred.journal.records import TRAINING, VALIDATION, Split
from undeterred.service import logs as _logs
from undeterred.service import states
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest, warn_unused
from undeterred.service.operations import Service
from undeterred.system.home import Home
from undeterred.system.tables import Table

if TYPE_CHECKING:
    from undeterred.client._experiment import Experiment
    from undeterred.compare.reproduction import ReproductionResult
    from undeterred.compare.trials import TrialComparison

_POLL_SECONDS = 0.2


class Trial(CheckpointOwner, OutputOwner):
    """One set of hyperparameters and its results.

    Attributes keep their values until `reload`. Methods always read the newest.
    """

    def __init__(self, home: Home, row: TrialRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        return f"Trial(id={self.id}, experiment_id={self.experiment_id}, state={self.state.name})"

    def reload(self) -> None:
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
        """How the two differ, and where their curves part."""
        other_id = other.id if isinstance(other, Trial) else operator.index(other)
        if other_id == self.id:
            raise InvalidRequest(f"Trial {self.id} cannot be compared with itself.")
        with connect(self._home) as service:
            return service.comparisons.trials(self.id, other_id)

    def reproduce(self) -> "ReproductionResult":
        """Run it again as a new experiment, wait for that, and say whether it `matched`."""
        from undeterred.client._experiment import Experiment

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
        """Branch from the checkpoint at a step, or the latest, into a new experiment's one trial.

        Each of `overrides` is an `a.b=value`. It runs in the background, if `activate` is true.
        """
        if step is not None and type(step) is not int:
            raise TypeError(f"step must be a whole number or None, not {step!r}.")
        changes = _arguments.names(overrides)
        with connect(self._home) as service:
            row = service.catalog.trial(service.control.fork(self.id, step, changes))
            if activate:
                service.control.activate(row.experiment_id)
            return Trial(self._home, service.catalog.trial(row.id))

    def get_experiment(self) -> "Experiment":
        from undeterred.client._experiment import Experiment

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
        """The size of each file that it wrote or changed in its working folder, by path.

        `include_code` adds those that are still as in the snapshot. Links are never listed.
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
        """Copy the listed files, or those that match a glob, to `path`. Return their sizes."""
        sizes = self.list_files(include_code=include_code)
        folder, target = WorkingFolder(self.id), Path(path).expanduser()
        with connect(self._home) as service:
            return _working_files.download(service.files, folder, sizes, patterns, target)

    def list_model_dir(self) -> dict[str, int]:
        """The size of each file in the folder that callbacks know as `model_dir`, by path."""
        with connect(self._home) as service:
            return service.files.model_dir(self.id)

    def download_model_dir(
        self, path: str | os.PathLike[str], patterns: Iterable[str] | None = None
    ) -> dict[str, int]:
        """As `download_files`, for `model_dir`. The `latest` links to what is copied come too."""
        sizes, folder, target = self.list_model_dir(), ModelFolder(self.id), Path(path).expanduser()
        with connect(self._home) as service:
            copied = _working_files.download(service.files, folder, sizes, patterns, target)
            _working_files.link_latest(service.files.latest_folders(self.id), copied, target)
        return copied

    def series_names(self) -> list[tuple[str, str]]:
        """The group and the name of every series."""
        with connect(self._home) as service:
            return service.results.series_names(self.id)

    def series(self, name: str, group: str | None = None, *, superseded: bool = False) -> Series:
        """Every point of a series. `group` is needed only if several groups have that name.

        `superseded` adds the points that restarts have hidden. Each attempt's then follow those of
        the attempt before, so steps repeat.
        """
        with connect(self._home) as service:
            return _series.one(service, self.id, name, group, bool(superseded))

    def series_table(self, names: Iterable[str] | None = None, group: str | None = None) -> Table:
        """A row for each point of these series, or of all: group, name, step, value and time."""
        chosen = None if names is None else _arguments.names(names)
        with connect(self._home) as service:
            return _series.table(service, self.id, chosen, group)

    def splits(self) -> dict[str, list[int | str]]:
        """The ids of the samples in each part of the data, such as `train` and `validation`."""
        return {name: split.ids for name, split in self._splits().items()}

    def iter_metrics(self, group: str | None = None) -> Iterator[TrialMetrics]:
        """The reports of a group, such as `validation`, in step order. By default, of each."""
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
        timestamp_before: _logs.Moment | None = None,
        timestamp_after: _logs.Moment | None = None,
        sources: Sequence[str] | None = None,
        search_text: str | None = None,
    ) -> Iterator[str]:
        """Lines with their time, rank and newline. `follow` goes on while the trial runs."""
        reason = "lines come from a trial's processes, with no containers or agents between"
        warn_unused(reason, container_ids=container_ids, sources=sources)
        rows = _logs.read(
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
        return (_logs.formatted(row) + "\n" for row in rows)

    def select_checkpoint(
        self,
        latest: bool = False,
        best: bool = False,
        uuid: str | None = None,
        sort_by: str | None = None,
        smaller_is_better: bool | None = None,
    ) -> Checkpoint:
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
        return self.iter_metrics(TRAINING)

    def stream_validation_metrics(self) -> Iterator[TrialMetrics]:
        return self.iter_metrics(VALIDATION)

    def _history(self, service: Service) -> tuple[ExperimentRow, TrialRow, list[AttemptRow]]:
        experiment = service.catalog.experiment(self.experiment_id)
        return experiment, service.catalog.trial(self.id), service.attempts.of_trial(self.id)

    def _series_summaries(self) -> list[SeriesRow]:
        with connect(self._home) as service:
            return service.results.series_summaries(self.id)

    def _splits(self) -> dict[str, Split]:
        with connect(self._home) as service:
            return service.results.splits(self.id)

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
        self.state = states.of_trial(row)
        self.hparams = row.hparams
        self.metadata = row.metadata
        self.restarts = row.restarts

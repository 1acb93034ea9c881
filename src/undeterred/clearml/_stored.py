"""The half of a task that reads, through the client. It starts nothing."""

import abc
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from undeterred.clearml._logger import SUMMARY
from undeterred.errors import UndeterredError
from undeterred.journal.records import SYSTEM, TRAINING, overlaid
from undeterred.tracking.artifacts import is_url
from undeterred.tracking.tasks import parameters
from undeterred.tracking.tasks.messages import warn_unused

if TYPE_CHECKING:
    from undeterred import client

_STATUSES = {"COMPLETED": "completed", "ERROR": "failed", "CANCELED": "stopped", "QUEUED": "queued"}


class Artifact:
    """A stored artifact, with ClearML's methods for reading it."""

    def __init__(self, stored: "client.Artifact") -> None:
        self._stored = stored
        self.name = stored.name
        self.metadata = stored.metadata

    def get(self, force_download: bool = False) -> Any:
        """Load the object. It is always read afresh, whatever `force_download` says."""
        return self._stored.load()

    def get_local_copy(
        self,
        extract_archive: bool = True,
        raise_on_error: bool = True,
        force_download: bool = False,
    ) -> str:
        """A fresh copy in a temporary folder, or the path that a reference names."""
        warn_unused("a folder is stored unpacked", {"extract_archive=False": not extract_archive})
        warn_unused("a failure always raises", {"raise_on_error=False": not raise_on_error})
        if (target := self._stored.target) and not is_url(target):
            return target
        return str(self._stored.download(tempfile.mkdtemp(prefix="undeterred-artifact-")))


class StoredTask(abc.ABC):
    """The methods of `Task` that only read."""

    def __init__(self, project: str | None, name: str | None) -> None:
        self.name = name
        self._project = project

    def __repr__(self) -> str:
        return f"Task(id={self.id!r}, name={self.name!r})"

    @property
    @abc.abstractmethod
    def id(self) -> str: ...

    @property
    def task_id(self) -> str:
        """The same as `id`."""
        return self.id

    @property
    def artifacts(self) -> dict[str, Artifact]:
        """The task's artifacts by name, each with `get()` and `get_local_copy()`."""
        return {stored.name: Artifact(stored) for stored in self._trial().list_artifacts()}

    @property
    def status(self) -> str:
        """The same as `get_status()`."""
        return self.get_status()

    def get_status(self) -> str:
        """One of `queued`, `in_progress`, `completed`, `failed` and `stopped`."""
        return _STATUSES.get(self._trial().state.name, "in_progress")

    def get_project_name(self) -> str | None:
        """The name of the task's project."""
        return self._project

    def get_tags(self) -> list[str]:
        """The task's tags, sorted."""
        return sorted(self._trial().get_experiment().labels)

    def get_parameters_as_dict(self, cast: bool = False) -> dict[str, dict[str, Any]]:
        """The parameters by section, as strings unless `cast` is set."""
        sections = parameters.in_sections(self._hparams())
        return sections if cast else parameters.as_text(sections)

    def get_parameters(
        self, backwards_compatibility: bool = True, cast: bool = False
    ) -> dict[str, Any]:
        """The parameters under names such as `General/lr`, as strings unless `cast` is set.

        `backwards_compatibility` has no effect, as there are none of ClearML's legacy kind.
        """
        return dict(parameters.flattened(self.get_parameters_as_dict(cast)))

    def get_parameter(self, name: str, default: Any = None, cast: bool = False) -> Any:
        """The parameter called `name`, as a string unless `cast` is set, or else `default`."""
        known = dict(parameters.flattened(self._hparams()))
        if (key := "/".join(parameters.path(name))) not in known:
            return default
        return known[key] if cast else parameters.as_text(known[key])

    def get_last_iteration(self) -> int:
        """The highest iteration that has been reported, or 0."""
        return max((int(points.step.max()) for _, _, points in self._curves()), default=0)

    def get_last_scalar_metrics(self) -> dict[str, dict[str, dict[str, float]]]:
        """The `last`, `min` and `max` of each scalar, by title and series."""
        charts: dict[str, dict[str, dict[str, float]]] = {}
        for title, series, points in self._curves():
            values = points.value
            charts.setdefault(title, {})[series] = {
                "last": float(values[-1]),
                "min": float(np.fmin.reduce(values)),
                "max": float(np.fmax.reduce(values)),
            }
        return charts

    def get_reported_single_values(self) -> dict[str, float]:
        """The values from `Logger.report_single_value`, by name."""
        trial = self._trial()
        names = [name for group, name in trial.series_names() if group == SUMMARY]
        return {name: float(trial.series(name, SUMMARY).value[-1]) for name in names}

    def _curves(self) -> "Iterator[tuple[str, str, client.Series]]":
        """Yield each curve's title, series and points. Outside training a title has its group."""
        trial = self._trial()
        for group, name in trial.series_names():
            if group not in (SYSTEM, SUMMARY) and len(points := trial.series(name, group)):
                title, _, series = name.partition("/")
                yield title if group == TRAINING else f"{group}.{title}", series or title, points

    def _hparams(self) -> dict[str, Any]:
        """The trial's hyperparameters, with those that a managed trial keeps in its metadata."""
        trial = self._trial()
        return dict(overlaid(trial.metadata.get("hparams", {}), trial.hparams))

    def _trial(self) -> "client.Trial":
        from undeterred import client

        if not int(self.id):
            raise UndeterredError(
                "Only rank 0 has a trial to read from, once its server (if any) has answered."
            )
        return client.get_trial(int(self.id))


def latest(
    project: str | None, name: str | None, tags: Sequence[str], allow_archived: bool
) -> "client.Trial | None":
    """The newest trial of the newest experiment that matches, if there is one."""
    from undeterred import client

    for experiment in sorted(client.list_experiments(labels=tags), key=lambda one: -one.id):
        if name not in (None, experiment.name) or (experiment.archived and not allow_archived):
            continue
        is_in_project = project is None or project == project_of(experiment)
        if is_in_project and (trials := experiment.list_trials()):
            return max(trials, key=lambda trial: trial.id)
    return None


def project_of(experiment: "client.Experiment") -> str | None:
    """The name of an experiment's project, of which the client gives only the id."""
    from undeterred.service.access import connect

    with connect() as service:
        return service.catalog.experiment(experiment.id).project

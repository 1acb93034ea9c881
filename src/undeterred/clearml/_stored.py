"""The half of a task that reads, through the client. It starts nothing."""

import abc
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from undeterred.clearml._logger import SUMMARY
from undeterred.errors import UndeterredError
from undeterred.journal.records import SYSTEM, TRAINING, overlaid
from undeterred.system.home import Home
from undeterred.tracking.artifacts import is_url
from undeterred.tracking.tasks import parameters
from undeterred.tracking.tasks.messages import warn_unused

if TYPE_CHECKING:
    from undeterred import client

_STATUSES = {"COMPLETED": "completed", "ERROR": "failed", "CANCELED": "stopped", "QUEUED": "queued"}


class Artifact:
    def __init__(self, stored: "client.Artifact") -> None:
        self._stored = stored
        self.name = stored.name
        self.metadata = stored.metadata

    def get(self, force_download: bool = False) -> Any:
        """Always read afresh, so `force_download` holds either way."""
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
        return self.id

    @property
    def artifacts(self) -> dict[str, Artifact]:
        return {stored.name: Artifact(stored) for stored in self._trial().list_artifacts()}

    @property
    def status(self) -> str:
        return self.get_status()

    def get_status(self) -> str:
        return _STATUSES.get(self._trial().state.name, "in_progress")

    def get_project_name(self) -> str | None:
        return self._project

    def get_tags(self) -> list[str]:
        return sorted(self._trial().get_experiment().labels)

    def get_parameters_as_dict(self, cast: bool = False) -> dict[str, dict[str, Any]]:
        sections = parameters.in_sections(self._hparams())
        return sections if cast else parameters.as_text(sections)

    def get_parameters(
        self, backwards_compatibility: bool = True, cast: bool = False
    ) -> dict[str, Any]:
        """There are no parameters of ClearML's legacy kind, for which the first argument is."""
        return dict(parameters.flattened(self.get_parameters_as_dict(cast)))

    def get_parameter(self, name: str, default: Any = None, cast: bool = False) -> Any:
        known = dict(parameters.flattened(self._hparams()))
        if (key := "/".join(parameters.path(name))) not in known:
            return default
        return known[key] if cast else parameters.as_text(known[key])

    def get_last_iteration(self) -> int:
        return max((int(points.step.max()) for _, _, points in self._curves()), default=0)

    def get_last_scalar_metrics(self) -> dict[str, dict[str, dict[str, float]]]:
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
        trial = self._trial()
        names = [name for group, name in trial.series_names() if group == SUMMARY]
        return {name: float(trial.series(name, SUMMARY).value[-1]) for name in names}

    def _curves(self) -> "Iterator[tuple[str, str, client.Series]]":
        """Each with its title and series. Outside training, the title begins with the group."""
        trial = self._trial()
        for group, name in trial.series_names():
            if group not in (SYSTEM, SUMMARY) and len(points := trial.series(name, group)):
                title, _, series = name.partition("/")
                yield title if group == TRAINING else f"{group}.{title}", series or title, points

    def _hparams(self) -> dict[str, Any]:
        """What a managed trial adds to its searcher's is in its metadata."""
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

    with connect(Home.from_environment()) as service:
        return service.catalog.experiment(experiment.id).project

"""The entry to the client: creating and finding things."""

import dataclasses
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from undeterred.catalog.rows import ExperimentRow, ModelRow, State
from undeterred.client import _metrics, _sorting, _transfer
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._enums import ExperimentSortBy, ExperimentState, ModelSortBy, OrderBy
from undeterred.client._experiment import Experiment, Trial, TrialList, find_trials
from undeterred.client._metrics import TrialMetrics
from undeterred.client._model import Model
from undeterred.client._workspace import Workspace
from undeterred.config.loading import Draft
from undeterred.journal.records import TRAINING, VALIDATION
from undeterred.service.access import caller, connect
from undeterred.service.arguments import as_id, names, warn_unused
from undeterred.service.states import experiment_state
from undeterred.system.home import Home
from undeterred.tracking.values import plain


@dataclasses.dataclass(frozen=True)
class User:
    """The user of a server's token or, with no server, an account of the operating system."""

    username: str
    user_id: int


def login(
    master: str | None = None,
    user: str | None = None,
    password: str | None = None,
    cert_path: str | None = None,
    cert_name: str | None = None,
    noverify: bool = False,
) -> None:
    """Accept Determined's login, which has no effect here.

    Giving `master`, `user`, `password`, `cert_path`, `cert_name` or `noverify` logs a warning.
    `UNDETERRED_URL` and `UNDETERRED_TOKEN` name a server.
    """
    warn_unused(
        "the store is local, unless UNDETERRED_URL and UNDETERRED_TOKEN name a server",
        master=master,
        user=user,
        password=password,
        cert_path=cert_path,
        cert_name=cert_name,
        noverify=noverify,
    )


class Determined:
    """The client, whose methods are also functions of `undeterred.client`.

    Each call works on the store that `UNDETERRED_URL` or `UNDETERRED_HOME` names at the time. As in
    `login`, `master`, `user`, `password`, `cert_path`, `cert_name` and `noverify` have no effect.
    """

    def __init__(
        self,
        master: str | None = None,
        user: str | None = None,
        password: str | None = None,
        cert_path: str | None = None,
        cert_name: str | None = None,
        noverify: bool = False,
    ) -> None:
        login(master, user, password, cert_path, cert_name, noverify)

    def whoami(self) -> User:
        """Return the token's user or, with no server, the operating system's."""
        name, user_id, _ = caller(Home.from_environment())
        return User(name, user_id)

    def logout(self) -> None:
        """Do nothing: a token is sent with each request, so there is no session to end."""

    def create_experiment(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        model_dir: str | os.PathLike[str] | None = None,
        includes: Iterable[str | os.PathLike[str]] | None = None,
        project_id: int | None = None,
        template: str | None = None,
        *,
        paused: bool = False,
    ) -> Experiment:
        """Start an experiment in the background, where it outlives this process.

        Args:
            config: A config, or the path of one.
            model_dir: The folder whose contents are its code.
            includes: Files and folders to add to the code, each under its own name.
            project_id: Overrides the config's `workspace` and `project`.
            template: The name of a site's template, which fills in settings.
            paused: Create it without starting it.
        """
        from undeterred.service.submitting import submit

        extras = [includes] if isinstance(includes, str | os.PathLike) else includes or ()
        experiment_id = submit(
            Home.from_environment(),
            Draft.read(config),
            None if model_dir is None else Path(model_dir).expanduser(),
            template=template,
            includes=[Path(extra).expanduser() for extra in extras],
            project_id=None if project_id is None else as_id(project_id),
        )
        experiment = self.get_experiment(experiment_id)
        if not paused:
            experiment.activate()
        return experiment

    def get_experiment(self, experiment_id: int | str) -> Experiment:
        """Return the experiment with the id `experiment_id`."""
        with connect() as service:
            return Experiment(service.home, service.catalog.experiment(as_id(experiment_id)))

    def get_trial(self, trial_id: int | str) -> Trial:
        """Return the trial with the id `trial_id`."""
        with connect() as service:
            return Trial(service.home, service.catalog.trial(as_id(trial_id)))

    def find_trials(
        self,
        filter: str | None = None,
        *,
        sort_by: str | Iterable[str] | None = None,
        order_by: OrderBy | str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> TrialList:
        """Return the trials, of any experiment, that match a filter.

        Args:
            filter: Such as `hparams.lr < 0.01 and validation.loss < 0.3`.
            sort_by: Fields, named as in a filter. A leading `-` reverses one. Trials that lack the
                field come last, and ties go by id.
            order_by: `"asc"`, `"desc"` or an `OrderBy`.
            limit: The most to return.
            offset: How many to skip first.
        """
        return find_trials(Home.from_environment(), filter, sort_by, order_by, limit, offset)

    def get_checkpoint(self, uuid: str) -> Checkpoint:
        """Return the checkpoint with this `uuid`."""
        with connect() as service:
            return Checkpoint(service.home, service.checkpoints.get(str(uuid)))

    def import_checkpoints(self, folder: str | os.PathLike[str]) -> _transfer.ImportResult:
        """Copy in the Determined checkpoints in or under `folder`, keeping their UUIDs."""
        return _transfer.import_checkpoints(Home.from_environment(), Path(folder).expanduser())

    def list_experiments(
        self,
        sort_by: ExperimentSortBy | None = None,
        order_by: OrderBy | None = None,
        experiment_ids: Collection[int] | None = None,
        labels: Collection[str] | None = None,
        users: Collection[str] | None = None,
        states: Collection[ExperimentState] | None = None,
        name: str | None = None,
        project_id: int | None = None,
    ) -> list[Experiment]:
        """Return the experiments that pass every filter, archived ones included.

        Args:
            sort_by: The order, by default by id.
            order_by: The direction, by default ascending.
            experiment_ids: Any of these ids.
            labels: All of these labels.
            users: Any of these users' names.
            states: Any of these states. `ACTIVE` means queued or running.
            name: Any part of the name, in any case.
            project_id: Their project.
        """
        ids = {as_id(given) for given in experiment_ids or ()}
        wanted_states = {ExperimentState(state).name for state in states or ()}
        if ExperimentState.ACTIVE.name in wanted_states:
            wanted_states |= {State.QUEUED.name, State.RUNNING.name}

        def passes(row: ExperimentRow) -> bool:
            return (
                (not ids or row.id in ids)
                and set(names(labels)) <= set(row.labels)
                and (not users or row.username in names(users))
                and (not wanted_states or experiment_state(row) in wanted_states)
                and (project_id is None or row.project_id == as_id(project_id))
                and (name or "").casefold() in row.name.casefold()
            )

        with connect() as service:
            rows = _sorting.sort_experiments(
                service,
                [row for row in service.catalog.experiments() if passes(row)],
                sort_by or ExperimentSortBy.ID,
                order_by or OrderBy.ASC,
            )
            return [Experiment(service.home, row) for row in rows]

    def iter_trials_metrics(self, trial_ids: Iterable[int], group: str) -> Iterator[TrialMetrics]:
        """Yield the reports in one `group` of each of `trial_ids` in turn, in step order."""
        with connect() as service:
            existing = [service.catalog.trial(as_id(given)).id for given in trial_ids]
            return _metrics.iter_reports(service.home, existing, group)

    def create_workspace(self, name: str) -> Workspace:
        """Add a workspace called `name`."""
        with connect() as service:
            return Workspace(service.home, service.workspaces.create(name))

    def get_workspace(self, name: str) -> Workspace:
        """Return the workspace called `name`."""
        with connect() as service:
            return Workspace(service.home, service.workspaces.get(name))

    def list_workspaces(self) -> list[Workspace]:
        """Return every workspace, by id."""
        with connect() as service:
            return [Workspace(service.home, row) for row in service.workspaces.all()]

    def delete_workspace(self, name: str) -> None:
        """Delete the workspace `name` and its projects. It must hold no experiments or models."""
        with connect() as service:
            service.workspaces.delete(name)

    def create_model(
        self,
        name: str,
        description: str | None = "",
        metadata: Mapping[str, Any] | None = None,
        workspace_name: str | None = None,
    ) -> Model:
        """Add a model, with no versions yet.

        Args:
            name: A name that is new, and not a number.
            description: What it is for.
            metadata: Any values that JSON can hold.
            workspace_name: Its workspace, by default `Uncategorized`.
        """
        values = plain(dict(metadata or {}))
        with connect() as service:
            row = service.registry.create(name, description or "", values, workspace_name)
            return Model(service.home, row)

    def get_model(self, identifier: str | int) -> Model:
        """Return the model whose name or id is `identifier`."""
        is_name = isinstance(identifier, str) and not identifier.isdecimal()
        with connect() as service:
            row = service.registry.get(identifier if is_name else as_id(identifier))
            return Model(service.home, row)

    def list_models(
        self,
        sort_by: ModelSortBy = ModelSortBy.NAME,
        order_by: OrderBy = OrderBy.ASC,
        name: str | None = None,
        description: str | None = None,
        model_id: int | None = None,
        workspace_names: Collection[str] | None = None,
        workspace_ids: Collection[int] | None = None,
    ) -> list[Model]:
        """Return the models that pass every filter.

        Args:
            sort_by: The order.
            order_by: The direction.
            name: Any part of the name, in any case.
            description: Any part of the description, in any case.
            model_id: The model's id.
            workspace_names: Any of these workspaces, by name.
            workspace_ids: Any of these workspaces, by id.
        """

        def passes(row: ModelRow) -> bool:
            return (
                (name or "").casefold() in row.name.casefold()
                and (description or "").casefold() in row.description.casefold()
                and (model_id is None or row.id == as_id(model_id))
                and (not workspace_names or row.workspace in names(workspace_names))
                and (not workspace_ids or row.workspace_id in map(as_id, workspace_ids))
            )

        with connect() as service:
            rows = [row for row in service.registry.all() if passes(row)]
        return [Model(service.home, row) for row in _sorting.sort_models(rows, sort_by, order_by)]

    def get_model_labels(self) -> list[str]:
        """Return the labels that models have, the most used first."""
        used = Counter(label for model in self.list_models() for label in model.labels)
        return [label for label, _ in used.most_common()]

    # Determined's older names.
    get_models = list_models
    stream_trials_metrics = iter_trials_metrics

    def get_model_by_id(self, model_id: int) -> Model:
        """Return the model with the id `model_id`."""
        return self.get_model(as_id(model_id))

    def stream_trials_training_metrics(self, trial_ids: Iterable[int]) -> Iterator[TrialMetrics]:
        """Yield the training reports of each of `trial_ids` in turn."""
        return self.iter_trials_metrics(trial_ids, TRAINING)

    def stream_trials_validation_metrics(self, trial_ids: Iterable[int]) -> Iterator[TrialMetrics]:
        """Yield the validation reports of each of `trial_ids` in turn."""
        return self.iter_trials_metrics(trial_ids, VALIDATION)

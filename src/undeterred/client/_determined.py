"""The entry to the client: finding experiments, trials and checkpoints."""

import dataclasses
import getpass
import operator
import os
from collections.abc import Collection, Iterable, Iterator

from undeterred.client import _metrics, _sorting
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._enums import ExperimentSortBy, ExperimentState, OrderBy
from undeterred.client._experiment import Experiment
from undeterred.client._messages import InvalidRequest, warn_unused
from undeterred.client._metrics import TrialMetrics
from undeterred.client._stores import opened
from undeterred.client._trial import Trial
from undeterred.store.home import Home
from undeterred.store.records import TRAINING, VALIDATION
from undeterred.store.rows import ExperimentRow, State


@dataclasses.dataclass(frozen=True)
class User:
    """An account of the operating system."""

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
    """The local store needs no login, so this only warns about the arguments that it is given."""
    warn_unused(
        "there is no server, only the local store",
        master=master,
        user=user,
        password=password,
        cert_path=cert_path,
        cert_name=cert_name,
        noverify=noverify,
    )


class Determined:
    """Reads the store that `UNDETERRED_HOME` names at the time of each call."""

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
        return User(getpass.getuser(), os.getuid())

    def logout(self) -> None:
        """The local store has no sessions, so there is none to end."""

    def get_experiment(self, experiment_id: int | str) -> Experiment:
        with opened(Home.from_environment()) as store:
            return Experiment(store.home, store.catalog.experiment(_id(experiment_id)))

    def get_trial(self, trial_id: int | str) -> Trial:
        with opened(Home.from_environment()) as store:
            return Trial(store.home, store.catalog.trial(_id(trial_id)))

    def get_checkpoint(self, uuid: str) -> Checkpoint:
        with opened(Home.from_environment()) as store:
            return Checkpoint(store.home, store.checkpoints.get(str(uuid)))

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
        """Those that pass every filter: all of `labels`, and `name` as any part of their own."""
        if project_id is not None:
            raise InvalidRequest("Cannot filter by project_id: projects have no ids.")
        ids = {_id(given) for given in experiment_ids or ()}
        wanted_states = {ExperimentState(state).name for state in states or ()}
        if ExperimentState.ACTIVE.name in wanted_states:
            wanted_states |= {State.QUEUED.name, State.RUNNING.name}

        def passes(row: ExperimentRow) -> bool:
            return (
                (not ids or row.id in ids)
                and _names(labels) <= set(row.labels)
                and (not users or row.username in _names(users))
                and (not wanted_states or row.state.name in wanted_states)
                and (name or "").casefold() in row.name.casefold()
            )

        with opened(Home.from_environment()) as store:
            rows = _sorting.sort_experiments(
                store,
                [row for row in store.catalog.experiments() if passes(row)],
                sort_by or ExperimentSortBy.ID,
                order_by or OrderBy.ASC,
            )
            return [Experiment(store.home, row) for row in rows]

    def iter_trials_metrics(self, trial_ids: Iterable[int], group: str) -> Iterator[TrialMetrics]:
        """One group's reports, trial by trial and in step order."""
        with opened(Home.from_environment()) as store:
            existing = [store.catalog.trial(_id(given)).id for given in trial_ids]
            return _metrics.iter_reports(store.home, existing, group)

    # Determined's older names.
    stream_trials_metrics = iter_trials_metrics

    def stream_trials_training_metrics(self, trial_ids: Iterable[int]) -> Iterator[TrialMetrics]:
        return self.iter_trials_metrics(trial_ids, TRAINING)

    def stream_trials_validation_metrics(self, trial_ids: Iterable[int]) -> Iterator[TrialMetrics]:
        return self.iter_trials_metrics(trial_ids, VALIDATION)


def _id(given: int | str) -> int:
    """Scripts often pass an id straight from `sys.argv`."""
    try:
        return int(given) if isinstance(given, str) else operator.index(given)
    except (TypeError, ValueError):
        raise InvalidRequest(f"An id is a whole number, not {given!r}.") from None


def _names(given: Collection[str] | None) -> set[str]:
    return {given} if isinstance(given, str) else set(given or ())

"""Determined's states, which also say what a running experiment or trial has been asked to do."""

from undeterred.catalog.rows import ExperimentRow, Request, State, TrialRow
from undeterred.client._enums import ExperimentState, TrialState

_STOPPING: dict[Request | None, str] = {
    Request.CANCEL: "STOPPING_CANCELED",
    Request.KILL: "STOPPING_KILLED",
}


def of_experiment(row: ExperimentRow) -> ExperimentState:
    stopping = _STOPPING.get(row.request) if row.state is State.RUNNING else None
    return ExperimentState[stopping or row.state.name]


def of_trial(row: TrialRow) -> TrialState:
    if row.state not in (State.QUEUED, State.RUNNING):
        return TrialState[row.state.name]
    if stopping := _STOPPING.get(Request.KILL if row.kill_requested else row.experiment_request):
        return TrialState[stopping]
    return TrialState[row.state.name] if row.stop_step is None else TrialState.STOPPING_COMPLETED

"""The states that users see, which also say what a running experiment or trial was asked to do."""

from undeterred.catalog.rows import ExperimentRow, Request, State, TrialRow

_STOPPING: dict[Request | None, str] = {
    Request.CANCEL: "STOPPING_CANCELED",
    Request.KILL: "STOPPING_KILLED",
}


def experiment_state(row: ExperimentRow) -> str:
    stopping = _STOPPING.get(row.request) if row.state is State.RUNNING else None
    return stopping or row.state.name


def trial_state(row: TrialRow) -> str:
    if row.state not in (State.QUEUED, State.RUNNING):
        return row.state.name
    if stopping := _STOPPING.get(Request.KILL if row.kill_requested else row.experiment_request):
        return stopping
    return row.state.name if row.stop_step is None else "STOPPING_COMPLETED"

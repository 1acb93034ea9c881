"""Start, pause, cancel and kill an experiment from outside its supervisor."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from undeterred.catalog.rows import ExperimentRow, Request, State
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.launch import environment
from undeterred.orchestration.submitting import credentials
from undeterred.orchestration.supervising.recovery import kill_orphans
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.system.processes import Process

logger = logging.getLogger(__name__)

# Long enough for most trials to stop; one with a slow step is left to do so in its own time.
_WAIT_SECONDS = 10
_POLL_SECONDS = 0.05
_SIGNAL_SECONDS = 0.2  # Two signals that come closer together may be taken for one.


def activate(store: Store, experiment_id: int, *, served: bool = False) -> None:
    """Start a supervisor that outlives this process. On return the experiment shows as running.

    A server that starts resumes those that are `served`, unless they have been asked to stop.
    """
    wait_for_pause(store, experiment_id)
    if (experiment := managed_experiment(store, experiment_id)).state is State.RUNNING:
        return
    credentials.for_trials(store, experiment)  # Or only the supervisor's log would say.
    folder = store.home.experiment(experiment_id)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        log = supervisor_log(store.home, experiment_id).open("ab")
    with log:
        process = subprocess.Popen(
            [sys.executable, "-m", "undeterred.orchestration", str(experiment_id)],
            cwd=folder,
            env=environment.for_own_process(store.home),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        store.catalog.claim(experiment_id, Process.of(process.pid))
        store.catalog.set_served(experiment_id, served)
    except BaseException:
        process.kill()
        raise
    finally:
        threading.Thread(target=process.wait, daemon=True).start()


def supervisor_log(home: Home, experiment_id: int) -> Path:
    return home.experiment(experiment_id) / "supervisor.log"


def wait_for_pause(store: Store, experiment_id: int) -> None:
    """Wait until a supervisor that was asked to pause has done so, so that another can start."""
    if (experiment := managed_experiment(store, experiment_id)).request is Request.PAUSE:
        logger.warning("Waiting for experiment %d to finish pausing.", experiment_id)
        if (supervisor := experiment.supervisor) and not supervisor.runs_here():
            logger.warning("If %s has died, only a command on that host can tell.", supervisor)
    while managed_experiment(store, experiment_id).request is Request.PAUSE:
        time.sleep(_POLL_SECONDS)


def pause(store: Store, experiment_id: int) -> None:
    if (state := _request(store, experiment_id, Request.PAUSE)).is_final:
        raise UndeterredError(f"Experiment {experiment_id} has already ended, as {state.value}.")


def interrupt(store: Store, experiment_id: int, *, is_impatient: bool) -> None:
    """Pause as Ctrl-C does. With `is_impatient`, do not wait for checkpoints."""
    supervisor = _require_managed(store.catalog.experiment(experiment_id)).supervisor
    Supervision(store, experiment_id).request(Request.PAUSE)
    for _ in range(2 if is_impatient else 0):
        if supervisor and supervisor.runs_here():
            with contextlib.suppress(ProcessLookupError):
                os.kill(supervisor.pid, signal.SIGINT)
            time.sleep(_SIGNAL_SECONDS)


def cancel(store: Store, experiment_id: int) -> None:
    """End an experiment once its trials have checkpointed. One that has ended stays as it is."""
    _end(store, experiment_id, Request.CANCEL)


def kill(store: Store, experiment_id: int) -> None:
    _end(store, experiment_id, Request.KILL)


def kill_trial(store: Store, trial_id: int) -> None:
    """End one trial at once. Its search goes on."""
    experiment_id = store.catalog.trial(trial_id).experiment_id
    is_running = managed_experiment(store, experiment_id).state is State.RUNNING
    supervision = Supervision(store, experiment_id)
    supervision.request_kill(trial_id)
    if is_running:
        _wait(lambda: store.catalog.trial(trial_id).state.is_final)
    else:
        supervision.end_trial(trial_id, State.CANCELED)
        store.retention.apply(experiment_id, trial_id)


def _end(store: Store, experiment_id: int, request: Request) -> None:
    _request(store, experiment_id, request)
    experiment = store.catalog.experiment(experiment_id)
    if experiment.state is State.PAUSED:
        store.catalog.claim(experiment_id, Process.current())
        store.retention.apply(experiment_id, has_ended=True)
        store.attempts.release(experiment_id, State.CANCELED)
    elif (
        request is Request.KILL and experiment.supervisor and not experiment.supervisor.runs_here()
    ):
        # One on another host, or under this one's old name, that has not answered.
        store.attempts.release(experiment_id, State.CANCELED)
    kill_orphans(store, experiment_id)


def _request(store: Store, experiment_id: int, request: Request) -> State:
    """Return the state in which the request found the experiment."""
    # Before catching up, which takes long behind a trial that floods its log.
    _require_managed(store.catalog.experiment(experiment_id))
    state = Supervision(store, experiment_id).request(request)
    _wait(lambda: managed_experiment(store, experiment_id).state is not State.RUNNING)
    return state


def _wait(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def managed_experiment(store: Store, experiment_id: int) -> ExperimentRow:
    """Return an experiment's up-to-date row, or raise if a script recorded it."""
    store.refresh()
    return _require_managed(store.catalog.experiment(experiment_id))


def _require_managed(experiment: ExperimentRow) -> ExperimentRow:
    if not experiment.managed:
        raise UndeterredError(
            f"Experiment {experiment.id} was recorded by a script, which alone can run or stop it."
        )
    return experiment

"""End the processes of attempts that outlived both their supervisor and its fork server."""

from undeterred.launch import strays
from undeterred.store.intake.records import Outcome
from undeterred.store.processes.liveness import Process
from undeterred.store.store import Store


def end_survivors(store: Store, experiment_id: int) -> None:
    for attempt in store.attempts.unrevoked(experiment_id, Outcome.LOST):
        for process in filter(Process.runs_here, attempt.processes):
            strays.kill_group(process.pid)
        strays.kill_descendants(str(store.home.attempt_spec(attempt.trial_id, attempt.number)))

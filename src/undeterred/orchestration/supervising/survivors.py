"""Clear up after the attempts of a supervisor that died, or lost its catalog."""

from undeterred.catalog.rows import State
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.journal.records import Outcome
from undeterred.launch import orphans
from undeterred.storage import private_files
from undeterred.system.processes import Process


def take_over(store: Store, experiment_id: int) -> None:
    """Close what an earlier supervisor left open, and complete the trials that had finished."""
    log = Supervision(store, experiment_id)
    for attempt in log.open_attempts():
        error = store.attempts.account(attempt).error
        store.attempts.end(attempt, Outcome.LOST, State.QUEUED, error=error)
    end_survivors(store, experiment_id)
    store.ingester.ingest()
    log.complete_finished()


def end_survivors(store: Store, experiment_id: int) -> None:
    """End the processes that outlived their supervisor and were not ended by its fork server."""
    for attempt in store.attempts.unrevoked(experiment_id, Outcome.LOST):
        for process in filter(Process.runs_here, attempt.processes):
            orphans.kill_group(process.pid)
        orphans.kill_descendants(str(store.home.attempt_spec(attempt.trial_id, attempt.number)))
        own = store.home.attempt(attempt.trial_id, attempt.number).glob("work*")
        for folder in (store.home.trial(attempt.trial_id) / "work", *own):
            private_files.take_away(folder)

"""Store finished runs through the code that ingests journals, but all in one transaction."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping

from benchmarks.tracking import work
from undeterred.store import catalog, ingest, records, schema
from undeterred.store.home import Home
from undeterred.store.link import briefly_open
from undeterred.store.rows import State

Run = tuple[str, Mapping[str, float | str], Iterable[records.Record]]  # Name, hparams, journal.


def add_trials(trials: Iterable[work.Trial]) -> None:
    add_runs((trial.name, trial.hparams, _validations(trial)) for trial in trials)


def add_runs(runs: Iterable[Run]) -> None:
    with briefly_open(Home.from_environment()) as store, store.database.writing() as connection:
        for name, hparams, journal in runs:
            config = {"name": name, "project": work.PROJECT}
            experiment_id = catalog.add_experiment(connection, config, managed=False)
            trial_id = catalog.add_trial(connection, experiment_id, 0, hparams, 0)
            attempt = _finished_attempt(trial_id)
            connection.execute(schema.attempts.insert(), attempt)
            ingest.apply(connection, ingest.find_attempt(connection, attempt["uuid"]), journal)
        for table in (schema.trials, schema.experiments):
            connection.execute(table.update().values(catalog.state_change(State.COMPLETED)))


def _validations(trial: work.Trial) -> Iterator[records.Record]:
    for step, loss in enumerate(trial.validation_losses):
        yield records.Scalars(records.VALIDATION, step, time.time(), {"loss": loss})


def _finished_attempt(trial_id: int) -> dict[str, object]:
    return {
        "uuid": str(uuid.uuid4()),
        "trial_id": trial_id,
        "number": 1,
        "processes": [],
        "started": time.time(),
        "ended": time.time(),
        "outcome": records.Outcome.COMPLETED,
    }

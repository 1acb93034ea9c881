"""Store finished runs through the code that ingests journals, but all in one transaction."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping

import sqlalchemy as sa

from benchmarks.tracking import work
from undeterred.catalog import schema
from undeterred.catalog.entities import experiments as catalog
from undeterred.catalog.ingestion import apply
from undeterred.catalog.rows import State
from undeterred.journal import records
from undeterred.link.direct import briefly_open
from undeterred.system.home import Home

Run = tuple[str, Mapping[str, float | str], Iterable[records.Record]]  # Name, hparams, journal.


def add_trials(trials: Iterable[work.Trial]) -> None:
    add_runs((trial.name, trial.hparams, _validations(trial)) for trial in trials)


def add_runs(runs: Iterable[Run]) -> None:
    with briefly_open(Home.from_environment()) as store, store.database.writing() as connection:
        experiments = _Experiments(connection)
        for name, hparams, journal in runs:
            trial_id = catalog.add_trial(connection, experiments.add(name), 0, hparams, 0)
            attempt = _finished_attempt(trial_id)
            connection.execute(schema.attempts.insert(), attempt)
            apply.apply(connection, apply.find_attempt(connection, attempt["uuid"]), journal)
        for table in (schema.trials, schema.experiments):
            connection.execute(table.update().values(catalog.state_change(State.COMPLETED)))


class _Experiments:
    """Later ones are copies of the first one's row, which spares the checks on their project."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._shared: dict[str, object] = {}

    def add(self, name: str) -> int:
        config = {"name": name, "project": work.PROJECT}
        if not self._shared:
            first = catalog.add_experiment(self._connection, config, managed=False)
            row = catalog.stored_experiment(self._connection, first)._asdict()
            self._shared = {k: v for k, v in row.items() if k != "id" and v is not None}
            return first
        own = {"uuid": str(uuid.uuid4()), "name": name, "created": time.time()}
        row = {**self._shared, **own, "config": config, "written_config": config}
        return self._connection.execute(schema.experiments.insert(), row).inserted_primary_key[0]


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

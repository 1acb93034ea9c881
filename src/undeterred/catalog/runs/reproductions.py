"""An experiment that runs another's trial again: how it is marked, and how it is added."""

from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import experiments
from undeterred.catalog.rows import ExperimentRow, State, TrialRow

KEY = "reproduces"  # In its provenance.


class Reproduction(msgspec.Struct, frozen=True):
    """The mark of an experiment that reproduces a trial.

    Each time that the original was continued, a `stage` began. They count from 0.

    `stop_after` is the group and step of the report that ends this stage, if it was cut short.
    """

    trial_id: int
    trial_uuid: str
    stage: int
    stop_after: tuple[str, int] | None


def reproduction_in(experiment: ExperimentRow) -> Reproduction | None:
    return msgspec.convert((experiment.provenance or {}).get(KEY), Reproduction | None)


def add(database: Database, original: TrialRow, hparams: dict[str, Any], **columns: Any) -> int:
    """Add a paused experiment whose one trial has the original's seed, threads and splits."""
    with database.writing() as connection:
        experiment_id = experiments.add_experiment(connection, managed=True, **columns)
        kept = {"threads": original.threads, "state": State.PAUSED}
        trial_id = experiments.add_trial(
            connection, experiment_id, 0, hparams, original.seed, **kept
        )
        c = t.splits.c
        drawn = sa.select(sa.literal(trial_id), c.name, c.automatic, c.split)
        drawn = drawn.where(c.trial_id == original.id, c.automatic)
        connection.execute(t.splits.insert().from_select(list(c), drawn))
        return experiment_id

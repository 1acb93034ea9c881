"""Find the splits that an experiment's trials are to share, where their draw cannot be pinned."""

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.journal.records import Split

# Under a searched fraction no two trials' splits have one shape, and each would read them all.
_TRIALS_SEARCHED = 32


def first_like(
    connection: sa.Connection, experiment_id: int, splits: dict[str, Split]
) -> dict[str, Split]:
    """The first automatic splits in the experiment with the shape of these, or else these."""
    c = t.splits.c
    trials = sa.select(c.trial_id).join_from(t.splits, t.trials).distinct()
    trials = trials.where(t.trials.c.experiment_id == experiment_id, c.automatic)
    for trial_id in connection.scalars(trials.order_by(c.trial_id).limit(_TRIALS_SEARCHED)).all():
        rows = connection.execute(t.splits.select().where(c.trial_id == trial_id, c.automatic))
        theirs = {row.name: msgspec.convert(row.split, Split) for row in rows}
        if _shape(theirs) == _shape(splits):
            return theirs
    return splits


def _shape(splits: dict[str, Split]) -> dict[str, object]:
    return {
        name: (split.dataset, split.dataset_length, [[*map(len, s)] for s in split.selections])
        for name, split in splits.items()
    }

"""Decide which checkpoints a policy lets go, and delete them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa

from undeterred.errors import UndeterredError
from undeterred.store import schema as t
from undeterred.store.engine.database import Database
from undeterred.store.managing import catalog, checkpoints
from undeterred.store.managing.deletion import Deletion
from undeterred.store.rows import CheckpointRow, State

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Policy(msgspec.Struct, frozen=True):
    save_experiment_best: _Count = 0
    save_trial_best: _Count = 1
    save_trial_latest: _Count = 1


class Retention:
    """Keeps the union of a policy's counts, and whatever is still needed.

    Given a trial, only its checkpoints are judged, and those that it has pushed out of the
    experiment's best. So the cost does not grow with the number of trials.
    """

    def __init__(self, database: Database, deletion: Deletion) -> None:
        self._database = database
        self._deletion = deletion

    def doomed(
        self,
        experiment_id: int,
        trial_id: int | None = None,
        policy: Mapping[str, int] | None = None,
    ) -> list[CheckpointRow]:
        """What `apply` would delete, were the counts in `policy` to replace the config's."""
        with self._database.reading() as connection:
            return _doomed(connection, experiment_id, trial_id, policy or {})

    def set_counts(self, experiment_id: int, counts: Mapping[str, int]) -> None:
        """For a script's experiment. A managed one's config is changed through its supervisor."""
        with self._database.writing() as connection:
            experiment = catalog.stored_experiment(connection, experiment_id)
            if experiment.managed or counts.keys() - Policy.__struct_fields__:
                raise UndeterredError(f"Experiment {experiment_id} cannot be given {dict(counts)}.")
            _policy(connection, experiment_id, counts)
            held = experiment.config.get("checkpoint_storage")
            storage = {**(held if isinstance(held, dict) else {}), **counts}
            config = {**experiment.config, "checkpoint_storage": storage}
            own = t.experiments.update().filter_by(id=experiment_id)
            connection.execute(own.values(config=config))

    def apply(self, experiment_id: int, trial_id: int | None = None) -> list[CheckpointRow]:
        with self._deletion.transaction() as connection:
            doomed = _doomed(connection, experiment_id, trial_id, {})
            self._deletion.discard(connection, doomed)
        return doomed


_IS_PINNED = sa.or_(
    sa.exists().where(t.model_versions.c.checkpoint_uuid == t.checkpoints.c.uuid),
    sa.exists().where(t.experiments.c.source_checkpoint == t.checkpoints.c.uuid),
)
_CANDIDATES = (
    sa.select(
        t.checkpoints.c.uuid,
        t.checkpoints.c.trial_id,
        t.checkpoints.c.hidden,
        t.trials.c.state.label("trial_state"),
        checkpoints.of_validation(t.reports.c.score).label("score"),
        _IS_PINNED.label("is_pinned"),
    )
    .join_from(t.checkpoints, t.trials)
    .where(checkpoints.HAS_FILES)
    .order_by(t.checkpoints.c.id)
)
_IN_EXPERIMENT = _CANDIDATES.where(t.trials.c.experiment_id == sa.bindparam("experiment"))
_IN_TRIAL = _CANDIDATES.where(t.trials.c.id == sa.bindparam("trial"))
_BEST_FIRST = (
    sa.select(t.checkpoints.c.uuid, t.checkpoints.c.trial_id)
    .join_from(t.reports, t.checkpoints, checkpoints.IS_ITS_VALIDATION)
    .where(t.reports.c.score.is_not(None), checkpoints.HAS_FILES, ~t.checkpoints.c.hidden)
    .order_by(t.reports.c.score, t.checkpoints.c.id)
)


def _doomed(
    connection: sa.Connection, experiment_id: int, trial_id: int | None, changes: Mapping[str, int]
) -> list[CheckpointRow]:
    policy = _policy(connection, experiment_id, changes)
    if policy is None:
        return []
    scope = _IN_EXPERIMENT if trial_id is None else _IN_TRIAL
    candidates = list(connection.execute(scope, {"experiment": experiment_id, "trial": trial_id}))

    kept: set[str] = set()
    if places := policy.save_experiment_best:
        ranking = _BEST_FIRST.where(t.reports.c.experiment_id == experiment_id)
        # Each of a trial's checkpoints can have pushed one other out.
        leaders = connection.execute(ranking.limit(places + len(candidates))).all()
        kept = {row.uuid for row in leaders[:places]}
        if trial_id is not None:
            overtaken = {row.trial_id for row in leaders[places:]} - {trial_id}
            candidates += connection.execute(_CANDIDATES.where(t.trials.c.id.in_(overtaken)))

    by_trial = defaultdict(list)
    for row in candidates:
        if not row.hidden:
            by_trial[row.trial_id].append(row)
    for own in by_trial.values():
        kept.update(row.uuid for row in _kept_of_trial(own, policy))
    doomed = (row.uuid for row in candidates if row.uuid not in kept and not row.is_pinned)
    return [checkpoints.find(connection, uuid) for uuid in doomed]


def _kept_of_trial(oldest_first: Sequence[Any], policy: Policy) -> Iterator[Any]:
    newest_first = oldest_first[::-1]
    yield from newest_first[: policy.save_trial_latest]
    ranked = sorted((row for row in oldest_first if row.score is not None), key=lambda r: r.score)
    # With nothing to rank, a trial's top checkpoint is its latest.
    yield from (ranked or newest_first[:1])[: policy.save_trial_best]
    if newest_first[0].trial_state != State.COMPLETED:
        yield newest_first[0]


def _policy(
    connection: sa.Connection, experiment_id: int, changes: Mapping[str, int]
) -> Policy | None:
    """None for a script that has set no count: it never agreed to lose a checkpoint."""
    experiment = catalog.stored_experiment(connection, experiment_id)
    storage = experiment.config.get("checkpoint_storage")
    settings = {**(storage if isinstance(storage, dict) else {}), **changes}
    counts = {n: settings[n] for n in Policy.__struct_fields__ if settings.get(n) is not None}
    if not counts and not experiment.managed:
        return None
    try:
        return msgspec.convert(counts, Policy)
    except msgspec.ValidationError:
        raise UndeterredError(
            f"Counts of checkpoints to keep are whole numbers from 0 up, unlike {counts}."
        ) from None

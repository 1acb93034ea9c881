"""Decide which checkpoints a policy lets go, and delete them."""

import itertools
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database, home_of
from undeterred.catalog.entities import checkpoints, experiments
from undeterred.catalog.entities.deletion import Deletion
from undeterred.catalog.entities.ranking import CHECKPOINTS_BEST_FIRST
from undeterred.catalog.rows import CheckpointRow, State
from undeterred.errors import UndeterredError
from undeterred.storage import locations
from undeterred.system.home import Home

_Count = Annotated[int, msgspec.Meta(ge=0)]
# What one script's spared checkpoints may take, of the space that would be free without them. As
# it is a share of what is left, any number of trials together cannot fill the disk.
_SPARED_SHARE = 0.5
_CROWDED_OUT = (
    "WARNING: Checkpoint {uuid}, at step {step}, is deleted, as the script's older checkpoints "
    "take more than half of the disk's free space. Set checkpoint_storage.save_trial_latest to "
    "choose how many are kept."
)


class Policy(msgspec.Struct, frozen=True):
    save_experiment_best: _Count = 0
    save_trial_best: _Count = 1
    save_trial_latest: _Count = 1


class Retention:
    """Keeps the union of a policy's counts, and whatever is still needed.

    Unless the user has chosen a count, that includes what an unfinished script saved with its own
    calls, as it may read any of them back.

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
            return _doomed(connection, experiment_id, trial_id, policy or {})[0]

    def set_counts(self, experiment_id: int, counts: Mapping[str, int]) -> None:
        """Set a script's policy. A managed experiment's changes through its supervisor."""
        with self._database.writing() as connection:
            experiment = experiments.stored_experiment(connection, experiment_id)
            if experiment.managed or counts.keys() - Policy.__struct_fields__:
                raise UndeterredError(f"Experiment {experiment_id} cannot be given {dict(counts)}.")
            _policy(connection, experiment_id, counts)
            held = experiment.config.get("checkpoint_storage")
            storage = {**(held if isinstance(held, dict) else {}), **counts}
            config = {**experiment.config, "checkpoint_storage": storage}
            own = t.experiments.update().filter_by(id=experiment_id)
            connection.execute(own.values(config=config))

    def apply(
        self, experiment_id: int, trial_id: int | None = None, *, has_ended: bool = False
    ) -> list[CheckpointRow]:
        """Delete and return what is not kept. With `has_ended`, no trial counts as unfinished."""
        with self._deletion.transaction() as connection:
            doomed, crowded_out = _doomed(connection, experiment_id, trial_id, {}, has_ended)
            self._deletion.discard(connection, doomed)
            for row in (row for row in doomed if row.uuid in crowded_out):
                line = {"trial_id": row.trial_id, "attempt": row.attempt, "stream": "stderr"}
                text = _CROWDED_OUT.format(uuid=row.uuid, step=row.step)
                connection.execute(t.logs.insert(), {**line, "time": time.time(), "text": text})
        if not doomed:
            return []
        with self._database.reading() as connection:  # Only a reader's rows are masked.
            shown = [checkpoints.find(connection, row.uuid) for row in doomed]
        return [
            msgspec.structs.replace(row, metadata=read.metadata, validation=read.validation)
            for row, read in zip(doomed, shown, strict=True)
        ]


_IS_PINNED = sa.or_(
    sa.exists().where(t.model_versions.c.checkpoint_uuid == t.checkpoints.c.uuid),
    sa.exists().where(t.experiments.c.source_checkpoint == t.checkpoints.c.uuid),
)
_CANDIDATES = (
    sa.select(
        t.checkpoints.c.uuid,
        t.checkpoints.c.trial_id,
        t.checkpoints.c.hidden,
        t.checkpoints.c.by_script,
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
    .order_by(*CHECKPOINTS_BEST_FIRST)
)


def _doomed(
    connection: sa.Connection,
    experiment_id: int,
    trial_id: int | None,
    changes: Mapping[str, int],
    has_ended: bool = False,
) -> tuple[list[CheckpointRow], set[str]]:
    """Return the checkpoints to delete, and the UUIDs of those that go only for want of room."""
    policy = _policy(connection, experiment_id, changes)
    if policy is None:
        return [], set()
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
        if own[-1].uuid in kept and any(row.uuid not in kept for row in own):
            kept.update(_needed_to_resume(connection, own[-1].uuid) & {row.uuid for row in own})
    unkept = [row for row in candidates if row.uuid not in kept and not row.is_pinned]

    readable = {row.uuid for row in unkept if row.by_script and not State(row.trial_state).is_final}
    if has_ended or changes or (readable and _has_chosen_counts(connection, experiment_id)):
        readable = set()
    owners = {row.trial_id for row in unkept if row.uuid in readable}
    spared = {uuid for owner in owners for uuid in _newest_that_fit(connection, owner, readable)}
    doomed = [checkpoints.find(connection, row.uuid) for row in unkept if row.uuid not in spared]
    return doomed, readable - spared


def _needed_to_resume(connection: sa.Connection, uuid: str) -> set[str]:
    """Return the checkpoints that a restart from this one also reads, by its metadata."""
    metadata = connection.scalar(sa.select(t.checkpoints.c.metadata).filter_by(uuid=uuid))
    listed = (metadata or {}).get("depends_on")
    return set(map(str, listed)) if isinstance(listed, list) else set()


def _has_chosen_counts(connection: sa.Connection, experiment_id: int) -> bool:
    """A plain script has no retention at all until it chooses one."""
    experiment = experiments.stored_experiment(connection, experiment_id)
    written = experiment.written_config.get("checkpoint_storage")
    chosen = written if isinstance(written, dict) else {}
    return not experiment.managed or any(
        chosen.get(name) is not None for name in Policy.__struct_fields__
    )


def _newest_that_fit(connection: sa.Connection, trial_id: int, among: set[str]) -> list[str]:
    """Return the UUIDs of as many of a trial's checkpoints as its share of the disk holds."""
    c = t.checkpoints.c
    query = sa.select(c.uuid, c.location, c.files).filter_by(trial_id=trial_id)
    rows = connection.execute(query.where(checkpoints.HAS_FILES).order_by(c.id.desc()))
    newest_first = [row for row in rows if row.uuid in among]
    sizes = (sum(file["size"] for file in row.files.values()) for row in newest_first)
    totals = list(itertools.accumulate(sizes))
    free = _free_bytes(home_of(connection), newest_first[0].location)
    room = _SPARED_SHARE * (free + totals[-1])
    return [row.uuid for row, total in zip(newest_first, totals, strict=True) if total <= room]


def _free_bytes(home: Home, location: str) -> float:
    if locations.is_url(location):
        return math.inf
    try:
        return shutil.disk_usage(home.locate(location).parent).free
    except OSError:  # A disk that is not mounted here is no reason to delete anything.
        return math.inf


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
    experiment = experiments.stored_experiment(connection, experiment_id)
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

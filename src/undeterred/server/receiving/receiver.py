"""A server's side of remote runs: it takes what they send into its own store."""

import contextlib
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import leases
from undeterred.catalog import schema as t
from undeterred.catalog.entities.edits import ListedKeys
from undeterred.catalog.entities.users import Role, TokenRow
from undeterred.catalog.ingestion import apply, ingester
from undeterred.catalog.runs import scripts
from undeterred.catalog.runs.tokens import AttemptToken
from undeterred.catalog.store import Store
from undeterred.errors import ForbiddenException, UndeterredError
from undeterred.journal import records
from undeterred.journal.backlog import Slice
from undeterred.journal.files import RecordBatch, in_order
from undeterred.journal.records import FileDigest, StepCounts
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link
from undeterred.link.http import messages, validation
from undeterred.link.http.messages import Ack, AttemptUnknown, BadDelivery
from undeterred.server.receiving import committing
from undeterred.server.receiving.incoming import Incoming
from undeterred.storage import snapshot
from undeterred.system.home import IN_THE_STORE

_BAD_VALUE = (
    *(msgspec.MsgspecError, sa.exc.StatementError),
    *(ValueError, TypeError, OverflowError, RecursionError),
)
_SENDER = (
    sa.select(
        t.attempts.c.trial_id,
        t.trials.c.experiment_id,
        t.attempts.c.number,
        t.experiments.c.snapshot,
        t.experiments.c.storage,
        t.leases.c.username,
    )
    .select_from(t.attempts.join(t.trials).join(t.experiments).outerjoin(t.leases))
    .where(t.attempts.c.uuid == sa.bindparam("uuid"))
)


class _NamedConfig(ListedKeys):
    name: str


def start_listening(store: Store) -> None:
    with store.database.writing() as connection:
        leases.adopt(connection)


def begin(
    store: Store, attempt_uuid: str, caller: TokenRow, wish: messages.StartRequest
) -> AttemptSpec:
    """The answer is the same however often it is asked for."""
    messages.require_form(attempt_uuid, messages.UUID, "an attempt's UUID")
    if wish.snapshot is not None:
        messages.require_form(wish.snapshot, messages.SHA256, "a snapshot's name")
    script = scripts.Script(attempt_uuid, wish.process, min(wish.time, time.time()), caller.user)
    try:
        msgspec.convert(wish.config, _NamedConfig)
        spec = scripts.begin(
            store,
            wish.config,
            wish.hparams,
            snapshot=wish.snapshot,
            seed=wish.seed,
            external_experiment_id=wish.external_experiment_id,
            external_trial_id=wish.external_trial_id,
            resume=wish.resume,
            job=wish.job,
            script=script,
        )
    except _BAD_VALUE as error:
        raise BadDelivery(f"The run's settings are malformed: {_reason(error)}.") from None
    Receiver(store, attempt_uuid, caller)  # It may have been begun before, by someone else.
    return msgspec.structs.replace(spec, home="")


class Receiver:
    """For one attempt. Making it is the one check of who may write to that attempt."""

    def __init__(self, store: Store, attempt_uuid: str, caller: TokenRow | AttemptToken) -> None:
        if isinstance(caller, AttemptToken) and caller.attempt_uuid != attempt_uuid:
            raise ForbiddenException("This token is good only for another attempt.")
        with store.database.reading() as connection:
            row = connection.execute(_SENDER, {"uuid": attempt_uuid}).first()
        if row is None:
            raise _unknown(attempt_uuid)
        if isinstance(caller, TokenRow) and (
            row.username is None or (row.username != caller.user and caller.role is not Role.ADMIN)
        ):
            raise ForbiddenException(
                f"Trial {row.trial_id} is not a script that {caller.user} began on this server."
            )
        self.store = store
        self.trial_id: int = row.trial_id
        self.experiment_id: int = row.experiment_id
        self.incoming = Incoming(store.home, row.trial_id)
        self._uuid = attempt_uuid
        self._number: int = row.number
        self._snapshot: str | None = row.snapshot
        self._is_managed = isinstance(caller, AttemptToken)
        # A script's config is its sender's word, and must not choose a folder here.
        storage = row.storage if self._is_managed else IN_THE_STORE
        self._filing = committing.FileCommitter(store.home, row.trial_id, storage, self.incoming)

    def renew_lease(self) -> None:
        self.store.attempts.renew_lease(self._uuid)

    def end(self, ending: messages.FinishRequest) -> None:
        at = min(ending.time, time.time())
        self.store.attempts.end_script(self._uuid, ending.outcome, ending.error, at)
        self.incoming.clear()

    def verdict(self) -> bool:
        """Whether the trial should stop, once its searcher has acted on all that is delivered."""
        path = self.store.home.attempt_spec(self.trial_id, self._number)
        if not (self._is_managed and path.exists()):
            raise UndeterredError(f"Trial {self.trial_id} has no supervisor to judge it.")
        return Link(AttemptSpec.load(str(path))).verdict()

    def best(self, *, without_repeats: bool) -> float | None:
        if without_repeats:
            return self.store.attempts.best_without_repeats(self._uuid)
        return self.store.results.best_validation(self.experiment_id)

    def step_counts(self) -> StepCounts:
        return self.store.attempts.step_counts(self._uuid)

    def automatic_splits(self, trial_id: int, checkpoint: str) -> dict[str, records.Split]:
        """Ids can be guessed, so a managed trial must name a checkpoint of any other trial."""
        is_open = trial_id == self.trial_id or not self._is_managed
        if not (is_open or (checkpoint and self._owner_of(checkpoint) == trial_id)):
            raise ForbiddenException(f"This token does not open trial {trial_id}'s splits.")
        trial = self.store.catalog.trial(trial_id)
        return self.store.results.splits(trial.id, only_automatic=True)

    def delete_checkpoint(self, name: str) -> None:
        if self._is_managed and self._owner_of(name) != self.trial_id:
            raise ForbiddenException(
                f"Checkpoint {name} is another trial's. On a node, a trial can delete only its own."
            )
        self.store.delete.checkpoint(name, asking_trial=self.trial_id)

    def take_journals(self, slices: Sequence[Slice], lost: Collection[str]) -> Ack:
        """Ingest what is new in bytes of one machine's writers, once their files are all here.

        It takes all or none. `lost` names the folders that the sender cannot send, whose records
        are passed over.
        """
        writers = [part.writer for part in slices]
        if not writers or len(set(writers)) < len(writers):
            raise BadDelivery("A delivery of journals must hold each of its writers once.")
        with self.store.database.reading() as connection:
            known = ingester.positions_of(connection, writers)
        # A file's start is the earliest position that the sender still has.
        starts = {part.writer: max(known.get(part.writer, 0), part.file_start) for part in slices}
        if any(starts[part.writer] < part.start for part in slices):
            return _receipt(starts)
        try:
            stretches = [
                RecordBatch.of(part.data[start - part.start :], start)
                for part, start in zip(slices, starts.values(), strict=True)
            ]
            for stretch in stretches:
                if stretch.malformed:
                    raise ValueError(stretch.malformed)
            if not (batch := list(validation.checked(in_order(stretches)))):
                return _receipt(starts)
            ends = {writer: stretch.end for writer, stretch in zip(writers, stretches, strict=True)}
            return self._take(known, batch, ends, lost)
        except _BAD_VALUE as error:
            raise BadDelivery(f"A record is malformed: {_reason(error)}.") from None

    def take_folder(self, changes: messages.FolderChanges) -> list[str]:
        """Return the hashes of the files that must be sent first, if any."""
        for digest in changes.files.values():
            messages.require_form(digest.sha256, messages.SHA256, "a SHA-256 hash")
        if not (missing := self.incoming.missing(changes.files.values())):
            if self._is_managed and self._snapshot:
                self.incoming.unpack_code(self._snapshot)
            self.incoming.change_trial_folder(changes)
            self.incoming.discard(changes.files.values())
        return missing

    def take_code(self, archive: FileDigest, name: str) -> list[str]:
        """As `take_folder`. An experiment keeps only the snapshot that it was created with."""
        messages.require_form(archive.sha256, messages.SHA256, "a SHA-256 hash")
        if name != self._snapshot or snapshot.archive(self.store.home, name).exists():
            return []
        if not (missing := self.incoming.missing([archive])):
            self.incoming.keep_as_snapshot(archive, name)
        return missing

    def _take(
        self,
        known: Mapping[str, int],
        batch: list[records.Record],
        ends: Mapping[str, int],
        lost: Collection[str],
    ) -> Ack:
        commits = [record for record in batch if self._filing.needs_files(record)]
        warnings = [_loss(commit) for commit in commits if validation.folder_name(commit) in lost]
        kept = [commit for commit in commits if validation.folder_name(commit) not in lost]
        if warnings:
            batch = [r for r in batch if r in kept or not self._filing.needs_files(r)]
        if self._snapshot:
            self._filing.reuse_code(kept, self._snapshot)
        with (
            self._filing.copied_out(kept) as copies,
            self.store.database.writing() as connection,
            # Undone before the lock is given up, or it could undo another delivery's folders.
            contextlib.ExitStack() as undoing,
        ):
            if (attempt := apply.find_attempt(connection, self._uuid)) is None:
                raise _unknown(self._uuid)
            stored = ingester.positions_of(connection, [*ends])
            positions = {writer: stored.get(writer, 0) for writer in ends}
            if stored != known:
                return _receipt(positions)  # Another process has delivered them meanwhile.
            if missing := self.incoming.missing(committing.digests(kept)):
                return _receipt(positions, missing=missing)
            admitted = list(self._filing.filed(connection, batch, copies, undoing))
            if warnings:
                admitted.append(records.LogLines(time.time(), None, "stderr", warnings))
            apply.apply(connection, attempt, admitted)
            ingester.move(connection, attempt, ends)
            undoing.pop_all()
        self.incoming.discard(committing.digests(kept))
        if self._snapshot:
            self._filing.share_code(kept, self._snapshot)
        warnings += self._delete_unwanted(batch)
        if attempt.revoked:
            warnings.append(
                f"Trial {self.trial_id} has been continued by another run, so what this one "
                "delivers now is hidden."
            )
        if any(isinstance(commit, records.ArtifactSaved) for commit in kept):
            self.store.refresh()  # So that a model saved every epoch does not pile up.
        return _receipt(ends, stored=list(map(validation.folder_name, kept)), warnings=warnings)

    def _owner_of(self, checkpoint: str) -> int:
        return self.store.checkpoints.get(checkpoint).trial_id

    def _delete_unwanted(self, batch: Sequence[records.Record]) -> list[str]:
        refusals = []
        for record in batch:
            if type(record) is records.CheckpointUnwanted:
                try:
                    self.delete_checkpoint(record.uuid)
                except UndeterredError as error:
                    refusals.append(f"A checkpoint was not deleted. {error}")
        return refusals


def _receipt(positions: Mapping[str, int], **news: list[str]) -> Ack:
    first, *others = positions.values()
    return Ack(first, other_positions=others, **news)


def _loss(commit: validation.Commit) -> str:
    if isinstance(commit, records.CheckpointSaved):
        what = f"Checkpoint {commit.uuid}"
    else:
        what = f"Artifact {commit.name!r}"
    return f"{what} was not stored: its files were changed or removed before they were delivered."


def _unknown(attempt_uuid: str) -> AttemptUnknown:
    return AttemptUnknown(f"The server has no run {attempt_uuid}. It may have been deleted.")


def _reason(error: Exception) -> Any:
    return getattr(error, "orig", error)

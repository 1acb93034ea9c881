"""Take the journals, files and code that attempts on other hosts deliver into the store."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import msgspec

from undeterred.catalog.entities.edits import ListedKeys
from undeterred.catalog.entities.users import TokenRow
from undeterred.catalog.ingestion.ingester import MALFORMED, Transaction
from undeterred.catalog.runs import scripts
from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.journal import records
from undeterred.journal.backlog import Slice
from undeterred.journal.files import ROTATE_BYTES, RecordBatch, in_order
from undeterred.journal.records import FileDigest
from undeterred.journal.spec import AttemptSpec
from undeterred.link import handler, requests
from undeterred.link.handler import Access, Caller
from undeterred.link.http import messages
from undeterred.link.http.messages import Ack, BadDelivery, Commit, FolderChanges
from undeterred.storage import code_copies, files, locations, private_files, snapshot
from undeterred.system.disk import DiskFull, sync_path, writing_to
from undeterred.system.home import IN_THE_STORE, Home


class _NamedConfig(ListedKeys):
    name: str


def begin(
    store: Store, attempt_uuid: str, token: TokenRow, start: messages.StartRequest
) -> AttemptSpec:
    """Begin a script's attempt, and return its spec. Asking again gives the same one."""
    messages.require_form(attempt_uuid, messages.UUID, "an attempt's UUID")
    if start.snapshot is not None:
        messages.require_form(start.snapshot, messages.SHA256, "a snapshot's name")
    script = scripts.Script(attempt_uuid, start.process, min(start.time, time.time()), token.user)
    try:
        msgspec.convert(start.config, _NamedConfig)
        spec = scripts.begin(
            store,
            start.config,
            start.hparams,
            snapshot=start.snapshot,
            seed=start.seed,
            external_experiment_id=start.external_experiment_id,
            external_trial_id=start.external_trial_id,
            resume=start.resume,
            job=start.job,
            script=script,
        )
    except MALFORMED as error:
        raise BadDelivery(f"The run's settings are malformed: {_reason(error)}.") from None
    handler.authorize(store, attempt_uuid, token)  # Someone else may have begun it before.
    return msgspec.structs.replace(spec, home="")


class Receiver:
    """Takes the deliveries of one attempt, which `handler.authorize` has let in."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._store = caller.store()
        self._snapshot = caller.snapshot
        self.incoming = Incoming(self._store.home, caller.trial_id)
        self._committer = FileCommitter(self._store.home, caller, self.incoming)

    def end(self, finish: messages.FinishRequest) -> None:
        at = min(finish.time, time.time())
        self._store.attempts.end_script(self._caller.uuid, finish.outcome, finish.error, at)
        self.incoming.clear()

    def take_journals(self, slices: Sequence[Slice], lost: Collection[str]) -> Ack:
        """Ingest what is new in the bytes of one machine's writers, once their files are all here.

        A malformed record is set aside, and an unsafe one refuses the whole delivery. `lost` names
        the folders that the sender cannot send, whose records are passed over.
        """
        writers = [part.writer for part in slices]
        if not writers or len(set(writers)) < len(writers):
            raise BadDelivery("A delivery of journals must hold each of its writers once.")
        known = self._store.ingester.positions(writers)
        # A file's start is the earliest position that the sender still has.
        starts = {part.writer: max(known.get(part.writer, 0), part.file_start) for part in slices}
        if any(starts[part.writer] < part.start for part in slices):
            return Ack(starts)
        new = [
            msgspec.structs.replace(part, start=start, data=part.data[start - part.start :])
            for part, start in zip(slices, starts.values(), strict=True)
        ]
        try:
            by_writer = {p.writer: messages.screened(RecordBatch.of(p.data, p.start)) for p in new}
            if all(batch.end == starts[writer] for writer, batch in by_writer.items()):
                return Ack(starts)
            return self._take(known, new, by_writer, lost)
        except MALFORMED as error:
            raise BadDelivery(f"A record is malformed: {_reason(error)}.") from None

    def take_folder(self, changes: messages.FolderChanges) -> list[str]:
        """Change the trial's folder, or return the hashes of the files to upload first."""
        for digest in changes.files.values():
            messages.require_form(digest.sha256, messages.SHA256, "a SHA-256 hash")
        if not (missing := self.incoming.missing(changes.files.values())):
            if self._caller.access is Access.NODE and self._snapshot:
                self.incoming.unpack_code(self._snapshot)
            self.incoming.change_trial_folder(changes)
            self.incoming.discard(changes.files.values())
        return missing

    def take_code(self, archive: FileDigest, name: str) -> list[str]:
        """Keep the snapshot that the experiment was created with, or return its hash to upload."""
        messages.require_form(archive.sha256, messages.SHA256, "a SHA-256 hash")
        if name != self._snapshot or snapshot.archive(self._store.home, name).exists():
            return []
        if not (missing := self.incoming.missing([archive])):
            self.incoming.keep_as_snapshot(archive, name)
        return missing

    def _take(
        self,
        known: Mapping[str, int],
        slices: Sequence[Slice],
        by_writer: Mapping[str, RecordBatch],
        lost: Collection[str],
    ) -> Ack:
        committer, batch = self._committer, in_order([*by_writer.values()])
        commits = [record for record in batch if committer.needs_files(record)]
        warnings = [_loss(commit) for commit in commits if messages.folder_name(commit) in lost]
        kept = [commit for commit in commits if messages.folder_name(commit) not in lost]
        if warnings:
            batch = [r for r in batch if r in kept or not committer.needs_files(r)]
            batch.append(records.LogLines(time.time(), None, "stderr", [*warnings]))
        if self._snapshot:
            committer.reuse_code(kept, self._snapshot)
        with (
            committer.copied_out(kept) as copies,
            self._store.ingester.delivery(self._caller.uuid) as transaction,
            # Undone before the lock is given up, or it could undo another delivery's folders.
            contextlib.ExitStack() as undo,
        ):
            if transaction is None:
                raise handler.unknown_attempt(self._caller.uuid)
            stored = transaction.positions([*by_writer])
            positions = {writer: stored.get(writer, 0) for writer in by_writer}
            if stored != known:
                return Ack(positions)  # Another process has delivered them meanwhile.
            if missing := self.incoming.missing(_digests(kept)):
                return Ack(positions, missing=missing)
            admitted = [*committer.commit(transaction, batch, copies, undo)]
            reasons = transaction.ingest(by_writer, admitted)
            for part in slices:
                if reason := reasons.get(part.writer):
                    warnings.append(self._set_aside(part, by_writer[part.writer].end, reason))
            undo.pop_all()
        self.incoming.discard(_digests(kept))
        if self._snapshot:
            committer.share_code(kept, self._snapshot)
        warnings += self._delete_unwanted(batch)
        if transaction.is_revoked:
            warnings.append(
                f"Trial {self._caller.trial_id} has been continued by another run, so what this "
                "one delivers now is hidden."
            )
        if any(isinstance(commit, records.ArtifactSaved) for commit in kept):
            self._store.refresh()  # So that a model saved every epoch does not pile up.
        ends = {writer: one.end for writer, one in by_writer.items()}
        return Ack(ends, stored=[*map(messages.folder_name, kept)], warnings=warnings)

    def _set_aside(self, part: Slice, end: int, reason: str) -> str:
        """Keep the bytes around a malformed record as a damaged journal, and return a warning.

        Deliveries share a sparse file, or a run could leave one more, and be warned, every second.
        """
        folder = self._store.home.journals
        first = max(part.file_start, part.start - part.start % ROTATE_BYTES)
        path = folder / f"{self._caller.uuid}.{part.writer}.{first:016d}.damaged"
        with writing_to(folder):
            path.touch()
            with path.open("r+b") as file:
                file.seek(part.start - first)
                file.write(part.data[: end - part.start])
            sync_path(path)  # The sender deletes its own copy once it has the reply.
            sync_path(folder)
        return f"A malformed record was left out ({reason}). The server keeps it in {path.name}."

    def _delete_unwanted(self, batch: Sequence[records.Record]) -> list[str]:
        refusals = []
        for record in batch:
            if type(record) is records.CheckpointUnwanted:
                try:
                    handler.handle(self._caller, requests.DeleteCheckpoint(record.uuid))
                except UndeterredError as error:
                    refusals.append(f"A checkpoint was not deleted. {error}")
        return refusals


class FileCommitter:
    """Puts delivered checkpoints and artifacts where the store chooses, never where a sender says.

    If the checkpoints' storage is a bucket, the node uploads them itself.
    """

    def __init__(self, home: Home, caller: Caller, incoming: "Incoming") -> None:
        self._home = home
        self._trial_id = caller.trial_id
        self._storage = caller.storage
        self._is_bucket = locations.is_url(caller.storage)
        self._incoming = incoming

    def needs_files(self, record: records.Record) -> TypeGuard[Commit]:
        is_uploaded = self._is_bucket and type(record) is records.CheckpointSaved
        return messages.is_commit(record) and not is_uploaded

    @contextlib.contextmanager
    def copied_out(self, commits: Sequence[Commit]) -> Iterator[dict[str, Path]]:
        """Copy checkpoints that go outside the store before the write lock is taken, by UUID."""
        copies = {}
        with contextlib.ExitStack() as stack:
            is_outside = self._storage != IN_THE_STORE
            if is_outside and not self._incoming.missing(_digests(commits)):
                for commit in commits:
                    if isinstance(commit, records.CheckpointSaved):
                        near = self._home.locate(self._storage)
                        copy = self._incoming.assembled(commit.files, near)
                        copies[commit.uuid] = stack.enter_context(copy)
            yield copies

    def commit(
        self,
        transaction: Transaction,
        batch: Iterable[records.Record],
        copies: Mapping[str, Path],
        undo: contextlib.ExitStack,
    ) -> Iterator[records.Record]:
        """Put each commit's files in place, and yield the records that say where."""
        begun: set[str] = set()
        for record in batch:
            if type(record) is records.CheckpointBegun:
                # Any other checkpoint has no folder here until it is whole.
                if self._is_bucket:
                    if record != self._begun_record(transaction, record.uuid):
                        raise BadDelivery(f"{record.uuid} is not in its experiment's storage.")
                    begun.add(record.uuid)
                    yield record
            elif type(record) is records.CheckpointSaved:
                if not self._is_bucket:
                    begun_record = self._begun_record(transaction, record.uuid)
                    self._put(record, copies.get(record.uuid), begun_record.location, undo)
                    yield begun_record
                elif not (
                    record.uuid in begun or transaction.has_checkpoint(record.uuid, under_way=True)
                ):
                    raise BadDelivery(f"Trial {self._trial_id} has not begun {record.uuid}.")
                yield record
            elif type(record) is records.ArtifactSaved and messages.is_commit(record):
                trial = self._home.trial(self._trial_id).relative_to(self._home.root)
                location = f"{trial}/artifacts/{uuid.uuid4()}"
                self._put(record, None, location, undo)
                yield msgspec.structs.replace(record, location=location, automatic=False)
            else:
                yield record

    def reuse_code(self, commits: Iterable[Commit], code: str) -> None:
        """Take checkpoints' code from earlier checkpoints, so that it need not be sent again."""
        wanted = [i for c in commits for i in c.files.items() if code_copies.is_code(i[0])]
        if wanted and (earlier := code_copies.latest_checkpoint(self._home, code)):
            for name, digest in wanted:
                self._incoming.adopt(earlier / name, digest)

    def share_code(self, commits: Iterable[Commit], code: str) -> None:
        """Link the code of checkpoints that have been committed to that of others."""
        for commit in commits:
            if isinstance(commit, records.CheckpointSaved):
                folder = self._home.locate(f"{self._storage}/{commit.uuid}")
                code_copies.share_checkpoint(self._home, code, folder)

    def _begun_record(self, transaction: Transaction, name: str) -> records.CheckpointBegun:
        if transaction.has_checkpoint(name):
            raise BadDelivery(f"There is a checkpoint {name} already.")
        return records.CheckpointBegun(name, f"{self._storage}/{name}")

    def _put(
        self, commit: Commit, copy: Path | None, location: str, undo: contextlib.ExitStack
    ) -> None:
        target = self._home.locate(location)
        made = contextlib.nullcontext(copy) if copy else self._incoming.assembled(commit.files)
        with made as new:
            _move(new, target)
        undo.callback(shutil.rmtree, target, ignore_errors=True)


class Incoming:
    """Files that were uploaded for a trial, which wait by their hashes to be put in place.

    No sender names a path while it uploads. Folders are made of hard links afterwards, in a moment.
    """

    def __init__(self, home: Home, trial_id: int) -> None:
        self._home = home
        self._trial = home.trial(trial_id)
        self._folder = self._trial / "incoming"

    @contextlib.contextmanager
    def receiving(
        self, expected: FileDigest, executable: bool
    ) -> Iterator[Callable[[bytes], None]]:
        """Yield a function that writes a block. The file is kept only if it matches its hash."""
        messages.require_form(expected.sha256, messages.SHA256, "a SHA-256 hash")
        sha256 = hashlib.sha256()
        with self._scratch() as partial:
            if expected.size > shutil.disk_usage(self._folder).free:
                raise DiskFull(self._home.root)
            partial.touch(0o777 if executable else 0o666)
            with partial.open("wb") as file:

                def write(block: bytes) -> None:
                    if file.tell() + len(block) > expected.size:
                        raise BadDelivery(f"A file is longer than its {expected.size:,} bytes.")
                    sha256.update(block)
                    file.write(block)

                yield write
            if FileDigest(partial.stat().st_size, sha256.hexdigest()) != expected:
                raise BadDelivery("A file does not match its hash.")
            sync_path(partial)
            partial.replace(self._folder / expected.sha256)

    def adopt(self, path: Path, digest: FileDigest) -> None:
        """Take a file that the store has already in place of an upload, if it has that hash."""
        with contextlib.suppress(OSError):
            if not self._holds(digest) and path.is_file() and files.digest(path) == digest:
                with self._scratch() as new:
                    try:
                        new.hardlink_to(path)
                    except OSError:  # It is on another disk.
                        shutil.copy2(path, new)
                    new.replace(self._folder / digest.sha256)

    def missing(self, digests: Iterable[FileDigest]) -> list[str]:
        return sorted({digest.sha256 for digest in digests if not self._holds(digest)})

    @contextlib.contextmanager
    def assembled(
        self, listed: Mapping[str, FileDigest], near: Path | None = None
    ) -> Iterator[Path]:
        """Yield a durable folder of these files, to `_move` before the block ends.

        `near` is a folder outside the store, and perhaps on another disk, to make it in.
        """
        with self._scratch(near) as staged:
            staged.mkdir()
            for name, digest in listed.items():
                path = staged / name
                (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
                if name.endswith("/"):
                    continue
                if near:
                    shutil.copy2(self._folder / digest.sha256, path)
                    sync_path(path)
                else:
                    path.hardlink_to(self._folder / digest.sha256)
            for folder, _, _ in os.walk(staged):
                sync_path(Path(folder))
            yield staged

    def unpack_code(self, name: str) -> None:
        """Begin a managed trial's working folder as its node did, so that only changes are sent."""
        work = self._trial / "work"
        if work.is_symlink() or not work.exists():  # A link is to a local attempt's folder.
            with self._scratch() as staged:
                snapshot.extract(self._home, name, staged)
                private_files.take_away(staged)
                code_copies.share_working_folder(self._home, name, staged, files.listing(staged))
                work.unlink(missing_ok=True)
                staged.replace(work)

    def change_trial_folder(self, changes: FolderChanges) -> None:
        with writing_to(self._trial):
            for name in changes.removed:
                path = self._in_trial_folder(name)
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    if path.is_symlink() or not path.is_dir():
                        path.unlink()
            for name, digest in changes.files.items():
                with self._replacing(name) as new:
                    new.hardlink_to(self._folder / digest.sha256)
                    if new.stat().st_nlink > 2:  # A checkpoint may have it, and must not change.
                        code_copies.unshare(new.parent)
            for name, target in changes.links.items():
                messages.require_inside(target)
                messages.require_form(target, r"[^/]+", "a name beside the link")
                with self._replacing(name) as new:
                    new.symlink_to(target)

    def keep_as_snapshot(self, archive: FileDigest, name: str) -> None:
        """Check an archive and store it, as later experiments run whatever has its name."""
        path = self._folder / archive.sha256
        messages.require_snapshot(path, name)
        with writing_to(self._home.snapshots):
            self._home.snapshots.mkdir(exist_ok=True)
            path.replace(snapshot.archive(self._home, name))
            sync_path(self._home.snapshots)

    def discard(self, digests: Iterable[FileDigest]) -> None:
        for digest in digests:
            (self._folder / digest.sha256).unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _holds(self, digest: FileDigest) -> bool:
        try:
            return (self._folder / digest.sha256).stat().st_size == digest.size
        except FileNotFoundError:
            return False

    def _in_trial_folder(self, name: str) -> Path:
        messages.require_inside(name)
        top, _, rest = name.partition("/")
        path = self._trial.resolve() / name
        if top not in messages.TRIAL_FOLDERS or not rest:
            raise BadDelivery(f"{name!r} is not in a folder that a trial may fill.")
        if Path(os.path.realpath(path.parent)) != path.parent:
            raise BadDelivery(f"{name!r} lies beyond a link.")
        return path

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        path = self._in_trial_folder(name)
        with self._scratch() as new:
            yield new
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            new.replace(path)
            sync_path(path.parent)

    @contextlib.contextmanager
    def _scratch(self, near: Path | None = None) -> Iterator[Path]:
        """Yield a free path, at which nothing is left afterwards."""
        parent = near or self._folder
        with writing_to(near or self._trial):
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent, prefix=".incoming-") as folder:
                yield Path(folder, "new")


def _move(assembled: Path, target: Path) -> None:
    """Make an assembled folder a checkpoint's or an artifact's, durably and atomically."""
    with writing_to(target.parent):
        target.parent.mkdir(exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)  # Made before a crash, and never listed.
        assembled.replace(target)
        sync_path(target.parent)


def _digests(commits: Iterable[Commit]) -> list[FileDigest]:
    return [d for commit in commits for name, d in commit.files.items() if not name.endswith("/")]


def _loss(commit: messages.Commit) -> str:
    if isinstance(commit, records.CheckpointSaved):
        what = f"Checkpoint {commit.uuid}"
    else:
        what = f"Artifact {commit.name!r}"
    return f"{what} was not stored: its files were changed or removed before they were delivered."


def _reason(error: Exception) -> Any:
    return getattr(error, "orig", error)

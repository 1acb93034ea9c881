"""A checkpoint's or an artifact's files, as objects in a bucket."""

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from undeterred.errors import CheckpointNotFound, StorageError
from undeterred.journal.records import FileDigest
from undeterred.storage import files
from undeterred.storage.backend import (
    Content,
    Digests,
    FileFacts,
    Lost,
    StoredFile,
    Vanished,
    blocks_of,
    stage,
)
from undeterred.storage.buckets import keys, services
from undeterred.storage.buckets.address import Address
from undeterred.storage.buckets.session import Absent, Session
from undeterred.system.disk import atomic_write, writing_to
from undeterred.system.home import Home

REST_SECONDS = 300
_UPLOAD_TRIES = 3

# By bucket and hash, where this process last put each file of its code.
_uploaded: dict[tuple[Address, str], Address] = {}


class Changed(StorageError):
    def __init__(self, address: Address) -> None:
        super().__init__(f"{address} has changed since it was stored.")


class Bucket:
    """A `StorageBackend` in a bucket. An empty folder is known only from the catalog."""

    def __init__(
        self, home: Home, address: Address, retry_timeout: float = 0, given: keys.Keys | None = None
    ) -> None:
        self._home = home
        self._address = address
        self._retry_timeout = retry_timeout
        self._given = given

    @property
    def name(self) -> str:
        return self._address.name

    def shown(self) -> str:
        return str(self._address)

    def try_out(self) -> None:
        probe = self._address / f".undeterred-{uuid.uuid4()}"
        steps = {
            # First, since some servers would make a misspelt bucket in order to write to it.
            "list": lambda system: system.find(probe.key, timeout=services.ANSWER_SECONDS),
            "write to": lambda system: system.pipe_file(probe.key, b"?"),
            "read from": lambda system: system.cat_file(probe.key, start=0, end=1),
            "delete from": lambda system: system.rm_file(probe.key),
        }
        try:
            for verb, request in steps.items():
                self._session.ask(verb, self._address, request)
        except Absent:
            there = f" at {self._address.endpoint}" if self._address.endpoint else ""
            raise StorageError(f"There is no bucket {self._address.bucket!r}{there}.") from None
        with contextlib.suppress(OSError):
            self._failure_note.unlink()

    def begin(self, staging: Path) -> Path:
        return stage(staging, self.name, self._address.location)

    def finish(self, folder: Path, known: Digests) -> dict[str, FileDigest]:
        sealed = files.seal(folder, known, durably=False)
        # Other tools take a folder that has this file for a whole checkpoint.
        for name in sorted(_without_folders(sealed), key=files.METADATA_FILE.__eq__):
            target, key = self._address / name, (self._address.lineage()[-1], sealed[name].sha256)
            if not (name in known and self._copy(_uploaded.get(key), target)):
                self._upload(folder / name, target, sealed[name])
            if name in known:
                _uploaded[key] = target
        # A name that was rewritten on its way reads back well enough, but no restore would find it.
        if misplaced := sorted(set(_without_folders(sealed)) - self._sizes().keys()):
            raise StorageError(
                f"{self._address} does not list {misplaced[0]!r} under that name. Rename the file."
            )
        shutil.rmtree(folder, ignore_errors=True)
        return sealed

    def readable(self, listed: Digests | None, staging: Path) -> Path:
        """Download the files, once for all of a machine's ranks."""
        folder, listed = staging / "restored" / self.name, listed or self._unlisted()
        with writing_to(staging):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with (staging / "restoring").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not folder.exists():
                    with atomic_write(folder) as partial:
                        self._download(listed, partial)
        return folder

    def require_present(self, listed: Digests) -> None:
        try:
            self.files(listed)
        except Lost as lost:
            raise CheckpointNotFound(f"Checkpoint {self.name} has lost {lost}.") from None

    def flaw(self, listed: Digests) -> str | None:
        if not self._sizes():
            raise Vanished(f"{self._address} is gone.")
        try:
            for file in self.files({n: listed[n] for n in _without_folders(listed)}).values():
                for _ in blocks_of(file):
                    pass
        except Lost as lost:
            return f"{lost} is missing."
        except Changed as changed:
            return str(changed)
        return None

    def files(self, listed: Digests) -> dict[str, StoredFile]:
        wanted = _without_folders(listed)
        # Reading a checkpoint file by file must not list all of it for each.
        sizes = self._size_of(wanted[0]) if len(wanted) == 1 else self._sizes()
        for name in wanted:
            if name not in sizes:
                raise Lost(self._address / name)
            if sizes[name] != listed[name].size:
                raise Changed(self._address / name)
        return {n: _Object(self._session, self._address / n, file) for n, file in listed.items()}

    def is_known_gone(self) -> bool:
        return False

    def locations_of(self, names: Collection[str]) -> list[str]:
        return [(self._address / name).location for name in _without_folders(names)]

    def is_worth_trying(self) -> bool:
        try:
            return abs(time.time() - self._failure_note.stat().st_mtime) > REST_SECONDS
        except OSError:
            return True

    def remove(self) -> None:
        address = self._address
        try:
            with contextlib.suppress(Absent):
                self._session.ask("remove", address, lambda s: services.abort_uploads(s, address))
                for key in self._session.ask("list", address, lambda s: s.find(address.key)):
                    if f"{key}/".startswith(f"{address.key}/"):
                        self._delete(key)
        except Exception as error:  # Such as for want of the library, which others may have.
            with writing_to(self._home.buckets):
                self._home.buckets.mkdir(mode=0o700, exist_ok=True)
                self._failure_note.touch()
            raise StorageError(str(error)) from error

    @functools.cached_property
    def _session(self) -> Session:
        return self._new_session(self._retry_timeout)

    def _new_session(self, retry_timeout: float) -> Session:
        kept = keys.find(self._home, self._address).values()
        return Session(self._address, self._given or next(iter(kept), {}), retry_timeout)

    @property
    def _failure_note(self) -> Path:
        return keys.note_on(self._home, self._address.lineage()[-1], "failed")

    def _sizes(self) -> dict[str, int]:
        address, found = self._address, {}
        with contextlib.suppress(Absent):
            found = self._session.ask("list", address, lambda s: s.find(address.key, detail=True))
        return {
            key.removeprefix(f"{address.key}/"): int(facts["size"])
            for key, facts in found.items()
            if key.startswith(f"{address.key}/") and not key.endswith("/")
        }

    def _size_of(self, name: str) -> dict[str, int]:
        address = self._address / name
        with contextlib.suppress(Absent):
            return {name: int(self._session.ask("read", address, lambda s: s.size(address.key)))}
        return {}

    def _unlisted(self) -> Digests:
        """The files of a checkpoint that no catalog here knows, and so has no hashes for."""
        sizes = self._sizes()
        if files.METADATA_FILE not in sizes:
            raise CheckpointNotFound(f"There is no checkpoint at {self._address}.")
        return {name: FileDigest(size, "") for name, size in sizes.items()}

    def _copy(self, source: Address | None, target: Address) -> bool:
        """Have the service copy an object itself. It is asked once, as uploading will also do."""
        if source is None:
            return False
        once = self._new_session(retry_timeout=0)
        try:
            once.ask("write", target, lambda system: system.cp_file(source.key, target.key))
        except StorageError:
            return False
        return True

    def _upload(self, path: Path, target: Address, digest: FileDigest) -> None:
        """It is read back, since retention may delete the last good checkpoint on its word."""
        options = services.upload_options(target, digest.size)
        for tries_left in reversed(range(_UPLOAD_TRIES)):
            try:
                self._session.ask(
                    "write", target, lambda s: s.put_file(str(path), target.key, **options)
                )
                for _ in _Object(self._session, target, digest).blocks():
                    pass
                return
            except Changed:
                if not tries_left:
                    raise StorageError(f"{target} does not read back as it was sent.") from None
            except Absent:  # A server that restarts may forget an upload in parts.
                if not tries_left:
                    raise

    def _download(self, listed: Digests, folder: Path) -> None:
        if misplaced := [name for name in listed if not files.is_inside(name)]:
            raise StorageError(f"{self._address} lists {misplaced[0]!r}, which leads out of it.")
        self.require_present(listed)
        for name, digest in listed.items():
            (folder / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
            if not name.endswith("/"):
                with (folder / name).open("wb") as file:
                    file.writelines(_Object(self._session, self._address / name, digest).blocks())

    def _delete(self, key: str) -> None:
        with contextlib.suppress(Absent):
            self._session.ask("remove", self._address, lambda system: system.rm_file(key))


@dataclasses.dataclass(frozen=True)
class _Object:
    session: Session
    address: Address
    digest: FileDigest
    path = None

    def facts(self) -> FileFacts:
        return FileFacts(0o644, time.time_ns())

    @contextlib.contextmanager
    def opened(self) -> Iterator[Content]:
        yield Content(self.digest.size, self.facts(), self.blocks())

    def blocks(self) -> Iterator[bytes]:
        """The last is held back unless the hash is right, so no reader takes them for whole."""
        sha256, size = hashlib.sha256(), self.digest.size
        for start in range(0, size, services.PART_BYTES):
            end = min(start + services.PART_BYTES, size)
            sha256.update(block := self._read(start, end))
            is_wrong = end == size and self.digest.sha256 not in ("", sha256.hexdigest())
            if is_wrong or len(block) != end - start:
                raise Changed(self.address)
            yield block

    def _read(self, start: int, end: int) -> bytes:
        key = self.address.key
        return bytes(
            self.session.ask("read", self.address, lambda s: s.cat_file(key, start=start, end=end))
        )


def _without_folders(names: Collection[str]) -> list[str]:
    return [name for name in names if not name.endswith("/")]

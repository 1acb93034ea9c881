"""Store the code once, however many checkpoints and working folders hold it.

Equal files are hard links to one another. Checkpoints link to earlier checkpoints, so this works
on whatever disk they lie, and the space comes back with the last of them. Idle working folders
link to a copy beside the snapshot. No file that a trial may write to is ever shared.

Sharing only saves space. Where a link cannot be made, the file stays a copy.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from undeterred.errors import StorageError
from undeterred.journal.records import FileDigest
from undeterred.storage import files, snapshot
from undeterred.system.disk import atomic_write, partial_beside, writing_to
from undeterred.system.home import Home

logger = logging.getLogger(__name__)

CODE_FOLDER = "code"

_CHECKPOINTS_TRIED = 8


class CheckpointCode:
    """The code in one process's checkpoints, which is unpacked and hashed only for the first."""

    def __init__(self, home: Home, code: str | None, staging: Path) -> None:
        self._home = home
        self._code = code
        self._staging = staging
        self._digests: dict[str, FileDigest] = {}
        self._latest: Path | None = None

    def unpack(self, target: Path) -> None:
        """Make a checkpoint's code folder. `unshare` it before anything may write there."""
        if self._code is None:
            return
        if not self._link_latest(target):
            shutil.rmtree(target, ignore_errors=True)
            snapshot.extract(self._home, self._code, target)
            self._digests = files.seal(target)
        self._latest = target

    def finish(self, checkpoint: Path) -> dict[str, FileDigest]:
        """Share a finished checkpoint's code, and describe the part that is durable already."""
        if self._code is None or (code := checkpoint / CODE_FOLDER) != self._latest:
            return {}
        if not code.is_relative_to(self._staging):
            share_checkpoint(self._home, self._code, checkpoint)
        elif (kept := self._staging / CODE_FOLDER).exists() or self._link_latest(kept):
            self._latest = kept  # The checkpoint's own folder goes once it is in its bucket.
        return {
            f"{CODE_FOLDER}/{name}": digest
            for name, digest in self._digests.items()
            if _is_untouched(code / name, digest.size)
        }

    def _link_latest(self, target: Path) -> bool:
        if self._latest is None:
            return False
        try:
            target.mkdir()
            for name, digest in self._digests.items():
                if name.endswith("/"):
                    (target / name).mkdir()
                elif _is_untouched(self._latest / name, digest.size):
                    (target / name).hardlink_to(self._latest / name)
                else:
                    return False
            for name in filter(lambda name: name.endswith("/"), self._digests):
                os.utime(target / name, (0, 0))
        except OSError:
            return False
        return True


def is_code(name: str) -> bool:
    """Whether a path in a checkpoint lies in its code."""
    return name.startswith(f"{CODE_FOLDER}/")


def is_shared(checkpoint: Path, name: str) -> bool:
    """Whether a checkpoint's file is code that other checkpoints hold too."""
    try:
        return is_code(name) and (checkpoint / name).lstat().st_nlink > 1
    except OSError:
        return False


def latest_checkpoint(home: Home, code: str) -> Path | None:
    """The latest checkpoint with this code that is still on a disk."""
    with contextlib.suppress(OSError):
        for location in reversed(_index(home, code).read_bytes().split(b"\0")[:-1]):
            if (folder := home.locate(os.fsdecode(location))).is_dir():
                return folder.parent
    return None


def share_checkpoint(home: Home, code: str, checkpoint: Path) -> None:
    """Link a checkpoint's code to that of earlier ones, and offer it to later ones."""
    own, index = checkpoint / CODE_FOLDER, _index(home, code)
    if not (names := [name for name in files.listing(own) if not name.endswith("/")]):
        return
    with contextlib.suppress(OSError):
        index.parent.mkdir(exist_ok=True)
        with index.open("a+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            earlier, living = file.read().split(b"\0")[:-1], list[bytes]()
            while earlier and names and len(living) < _CHECKPOINTS_TRIED:
                if (other := home.locate(os.fsdecode(location := earlier.pop()))).is_dir():
                    living.insert(0, location)
                    names = [name for name in names if not _link(own / name, other / name)]
            # Relative, so that a copy of the store never links to the original's files.
            inside = own.relative_to(home.root) if own.is_relative_to(home.root) else own
            file.truncate(sum(len(location) + 1 for location in earlier))
            file.writelines(location + b"\0" for location in (*living, os.fsencode(inside)))


def share_working_folder(home: Home, code: str, folder: Path, names: Iterable[str]) -> None:
    """Link those of a snapshot's files that a trial, which has now ended, left unchanged."""
    for name in names:
        own, shared = folder / name, _shared_work(home, code) / name
        with contextlib.suppress(OSError):
            is_own = own.parent.resolve().is_relative_to(folder.resolve())
            if is_own and _is_untouched(own):
                if not shared.exists():  # Never replaced, so that `undo_edits` reaches every link.
                    shared.parent.mkdir(parents=True, exist_ok=True)
                    _copy(own, shared)  # A process that the trial left may hold its file open.
                _link(own, shared)


def undo_edits(home: Home, code: str, names: Iterable[str]) -> None:
    """Restore the shared files that someone has edited through an idle working folder."""
    work = _shared_work(home, code)
    if edited := {n for n in names if (work / n).exists() and not _is_untouched(work / n)}:
        with writing_to(work), _index(home, code).open("ab") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            for name, content in snapshot.read(home, code, edited.__contains__):
                if restore(work / name, content, kept := home.lost_and_found / code / name):
                    logger.warning(
                        "An edit of code that trials share is undone, and kept as %s.", kept
                    )


def restore(path: Path, content: bytes, keep_at: Path) -> bool:
    """Rewrite a file in place, which mends all that share it. If it had changed, keep a copy."""
    if has_changed := path.read_bytes() != content:
        keep_at.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, keep_at)
        path.write_bytes(content)
    os.utime(path, (0, 0))
    return has_changed


@contextlib.contextmanager
def unshared(checkpoint: Path) -> Iterator[None]:
    """Give a checkpoint code of its own for a block, and link again what that left unchanged."""
    code = checkpoint / CODE_FOLDER
    listed = files.listing(code) if code.is_dir() and os.access(code, os.W_OK) else []
    shared = [n for n in listed if n[-1] != "/" and is_shared(checkpoint, f"{CODE_FOLDER}/{n}")]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, StorageError):  # Reading must work on a full disk.
            for number, name in enumerate(shared):
                if number == 0:
                    held = partial_beside(checkpoint)
                    held.mkdir()
                    stack.callback(shutil.rmtree, held, ignore_errors=True)
                (held / str(number)).hardlink_to(code / name)
                stack.callback(_link, code / name, held / str(number))
            unshare(code, shared)
        yield


def unshare(folder: Path, names: Iterable[str] | None = None) -> None:
    """Give a folder its own copy of these files, or of all, so that they may be written to."""
    with writing_to(folder):
        for path in (folder / name for name in (files.listing(folder) if names is None else names)):
            if path.is_file() and path.lstat().st_nlink > 1:
                _copy(path, path)


def _shared_work(home: Home, code: str) -> Path:
    return snapshot.copies(home, code) / "work"


def _index(home: Home, code: str) -> Path:
    """A file that lists checkpoints' code folders, oldest first. Some may have been deleted."""
    return snapshot.copies(home, code) / "checkpoints"


def _is_untouched(path: Path, size: int | None = None) -> bool:
    """A snapshot's files are dated 1970, and any write changes that."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_mtime == 0 and size in (None, status.st_size)


def _link(own: Path, other: Path) -> bool:
    """Make `own` a link to `other` if the two are equal. Return whether they are now one."""
    with contextlib.suppress(OSError):
        ours, theirs = own.lstat(), other.lstat()
        if os.path.samestat(ours, theirs):
            return True
        one, two = ((s.st_dev, s.st_mode, s.st_size, s.st_mtime == 0) for s in (ours, theirs))
        if one == two and stat.S_ISREG(ours.st_mode) and own.read_bytes() == other.read_bytes():
            with atomic_write(own) as partial:
                partial.hardlink_to(other)
            return True
    return False


def _copy(source: Path, target: Path) -> None:
    with atomic_write(target, sync=True) as partial:
        shutil.copy2(source, partial)

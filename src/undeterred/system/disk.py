"""Atomic writes, file locks, scratch folders, and clear errors when a disk refuses a write."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from undeterred.errors import StorageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class DiskFull(StorageError):
    def __init__(self, place: Path | str) -> None:
        super().__init__(
            f"The disk that holds {place} is full. Everything stored so far is intact; "
            "free some space and carry on."
        )


def means_disk_full(error: BaseException | None) -> bool:
    """Whether an error, or one in its chain, says that the disk is full.

    `torch.save` wraps a failed write in an error of its own.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, DiskFull) or (isinstance(error, OSError) and error.errno in _NO_ROOM):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


@contextlib.contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `StorageError` that names `place`."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise DiskFull(place) from error
        raise StorageError(f"Cannot write to {place}: {error.strerror or error}.") from error


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def partial_beside(path: Path) -> Path:
    """Return a free, hidden path in the same folder."""
    return path.with_name(f".partial-{os.urandom(8).hex()}")


@contextlib.contextmanager
def atomic_write(path: Path, *, sync: bool = False, sync_parent: bool = False) -> Iterator[Path]:
    """Make a file or a folder appear whole, or not at all.

    Yields a free, hidden path beside `path`. What the block makes there is renamed to `path`, or
    removed if anything fails. The rename replaces a file or a link, but no folder with contents.

    Args:
        path: Where the result goes. Its parent must exist.
        sync: Flush the new file to disk before the rename.
        sync_parent: Flush the rename to disk as well.
    """
    partial = partial_beside(path)
    try:
        yield partial
        if sync:
            sync_path(partial)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if sync_parent:
        sync_path(path.parent)


class ScratchFolder:
    """A private folder that goes with this object, but not with a forked child's copy of it."""

    def __init__(self, prefix: str) -> None:
        with writing_to(Path(tempfile.gettempdir())):
            self.path = Path(tempfile.mkdtemp(prefix=prefix)).resolve()
        weakref.finalize(self, _remove_if_in, os.getpid(), self.path)


def _remove_if_in(pid: int, folder: Path) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock `path`, and yield whether that succeeded. Forks do not inherit it, unlike `flock`.

    It is for work that would be wasteful, but harmless, for several processes to do.
    """
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("w")
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            is_ours = False
        else:
            is_ours = True
        yield is_ours

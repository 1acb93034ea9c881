"""Create a store's folder: private to its owner, or shared by the group that it was made for.

A folder is shared if it is setgid and its group may write to it. The umask belongs to the user's
script, so what is made in a shared store gets its mode from a default ACL instead.
"""

import contextlib
import logging
import os
import stat
import struct
from pathlib import Path
from typing import TYPE_CHECKING

from undeterred.errors import StorageError
from undeterred.system.disk import writing_to
from undeterred.system.home import Home, default_root

if TYPE_CHECKING:
    import filelock

logger = logging.getLogger(__name__)

_SHARED = stat.S_ISGID | stat.S_IWGRP
# Linux's form of an ACL: a version, then a tag, permissions and no id for owner, group and others.
_ACL = struct.Struct("<I" + "HHi" * 3)


def create(home: Home) -> None:
    """Make sure that a store or a spool has its folder. Call it before the first write there."""
    root = home.root.parents[1] if home.is_spool else home.root
    with writing_to(root):
        root.mkdir(0o700, parents=True, exist_ok=True)
        refuse_if_closed(root)
        status = root.stat()
        if not os.access(root, os.W_OK):
            return
        if status.st_mode & 0o077 and not is_shared(root) and _is_only_a_store(root, status):
            root.chmod(0o700)
        elif is_shared(root) or (status.st_mode & 0o077 and not Home(root).catalog.exists()):
            for name in [home.root.parent.name] if home.is_spool else Home.FOLDERS:
                make_folder(root / name)
        home.journals.mkdir(parents=True, exist_ok=True)


def refuse_if_closed(root: Path) -> None:
    """Raise if a store is another user's, since looking for any file in it would fail."""
    try:
        Home(root).catalog.stat()
    except PermissionError:
        raise StorageError(
            f"You have no permission to open the store {root}. Ask its owner to share it, or set "
            "UNDETERRED_HOME to a folder of your own."
        ) from None
    except OSError:
        pass


def is_shared(folder: Path) -> bool:
    return folder.stat().st_mode & _SHARED == _SHARED


def make_folder(path: Path) -> None:
    """Make a folder at the top of a store, unless it is there."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        if is_shared(path.parent):
            mode = stat.S_IMODE(path.parent.stat().st_mode) & ~(stat.S_ISVTX | stat.S_IWOTH)
            path.chmod(mode)
            acl = _ACL.pack(2, 0x01, 0o7, -1, 0x04, 0o7, -1, 0x20, mode & 0o7, -1)
            try:
                os.setxattr(path, "system.posix_acl_default", acl)
            except (AttributeError, OSError):  # As on macOS and NFSv4.
                if path == Home(path.parent).journals:
                    logger.warning(
                        "%s has no POSIX ACLs, so its users need umask 007.", path.parent
                    )


def make_file(path: Path) -> Path:
    """Make an empty file at the top of a store, unless it is there, and return its path."""
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        if is_shared(path.parent):
            path.chmod(path.parent.stat().st_mode & 0o664)
    return path


def lock(path: Path) -> "filelock.BaseFileLock":
    """A lock at the top of a store, which each of its users can take."""
    import filelock

    with writing_to(path.parent):
        return filelock.FileLock(make_file(path))


def _is_only_a_store(root: Path, status: os.stat_result) -> bool:
    """Whether it is ours to close, as opposed to `/tmp`, a home or a project's folder."""
    if status.st_uid != os.getuid() or status.st_mode & stat.S_ISVTX:
        return False
    is_home = root == Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111 (never raises)
    return not is_home and (root == default_root() or not any(root.iterdir()))


def import_lock(home: Home) -> "filelock.BaseFileLock":
    """Return the lock that imports and forks hold while they add files that no row names yet.

    Without it, two imports of one archive would both take its experiments for new.
    """
    return lock(home.catalog.with_suffix(".db.import-lock"))

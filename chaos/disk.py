"""A small disk of the command's own, which no other process can see."""

import contextlib
import errno
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_IN_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
_IS_INSIDE_VARIABLE = "CHAOS_NAMESPACE_OF"
_SIZE = "48m"


def can_be_made() -> bool:
    probe = [*_IN_NAMESPACE, "mount", "-t", "tmpfs", "tmpfs", str(Path(__file__).parent)]
    try:
        return subprocess.run(probe, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def enter_namespace() -> None:
    """Run this program again with mounts of its own, unless it has them."""
    if os.environ.get(_IS_INSIDE_VARIABLE) != str(os.getpid()):
        os.environ[_IS_INSIDE_VARIABLE] = str(os.getpid())
        os.execvp("unshare", [*_IN_NAMESPACE, sys.executable, *sys.orig_argv[1:]])


class Disk:
    """One comes only from `mounted`, so nothing else can ever be filled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ballast = folder / "ballast"

    @classmethod
    @contextlib.contextmanager
    def mounted(cls, folder: Path) -> Iterator["Disk"]:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_SIZE}", "tmpfs", folder], check=True)
        try:
            yield cls(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)

    def fill(self, spare_blocks: int) -> None:
        room = os.statvfs(self._folder)
        with self._ballast.open("ab", buffering=0) as ballast:
            try:
                ballast.write(bytes(max(room.f_bavail - spare_blocks, 0) * room.f_bsize))
            except OSError as error:
                if error.errno != errno.ENOSPC:  # Another writer took the last of it.
                    raise

    def free(self) -> None:
        self._ballast.unlink()

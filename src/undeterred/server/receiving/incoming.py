"""Files that a server has been sent for a trial, which wait by their hashes to be put in place.

No sender names a path while it uploads. Folders are made of hard links afterwards, in a moment.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from undeterred.journal.records import FileDigest
from undeterred.link.http import messages, validation
from undeterred.link.http.messages import BadDelivery, FolderChanges
from undeterred.storage import code_copies, files, private_files, snapshot
from undeterred.system.disk import DiskFull, sync_path, writing_to
from undeterred.system.home import Home


class Incoming:
    def __init__(self, home: Home, trial_id: int) -> None:
        self._home = home
        self._trial = home.trial(trial_id)
        self._folder = self._trial / "incoming"

    @contextlib.contextmanager
    def receiving(
        self, expected: FileDigest, executable: bool
    ) -> Iterator[Callable[[bytes], None]]:
        """Call what this gives with each block. The file is kept only if they all add up."""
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
        """A durable folder of these files, to `move` before the block ends.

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
        """Later experiments with the same code would run whatever is stored under its name."""
        path = self._folder / archive.sha256
        validation.require_snapshot(path, name)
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
        """A free path, at which nothing is left afterwards."""
        parent = near or self._folder
        with writing_to(near or self._trial):
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent, prefix=".incoming-") as folder:
                yield Path(folder, "new")


def move(assembled: Path, target: Path) -> None:
    """Make it a checkpoint's or an artifact's folder, durably, and whole or not at all."""
    with writing_to(target.parent):
        target.parent.mkdir(exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)  # Made before a crash, and never listed.
        assembled.replace(target)
        sync_path(target.parent)

"""The interface of a storage backend, and the folder in which its transfers are staged."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from undeterred.errors import StorageError
from undeterred.journal.records import FileDigest
from undeterred.system.disk import writing_to

_STAGING_NOTES = "begun"

Digests = Mapping[str, FileDigest]
# A path, a URL, or a config's `checkpoint_storage`.
Setting = str | os.PathLike[str] | Mapping[str, Any]


class FileFacts(msgspec.Struct, frozen=True):
    mode: int
    modified: int  # Nanoseconds.


class Content(NamedTuple):
    """An open file, whose `blocks` give `size` bytes or raise `StorageError` before the last."""

    size: int
    facts: FileFacts
    blocks: Iterator[bytes]


class StoredFile(Protocol):
    """A file of a checkpoint or an artifact, on a disk or in a bucket."""

    @property
    def path(self) -> Path | None:
        """The file's path on this machine, if it has one."""

    def facts(self) -> FileFacts: ...

    def opened(self) -> contextlib.AbstractContextManager[Content]: ...


def blocks_of(file: StoredFile) -> Iterator[bytes]:
    with file.opened() as content:
        yield from content.blocks


class Lost(Exception):
    """A listed file is missing. The error holds its path, for the caller's own message."""


class Vanished(StorageError):
    """All of the files are missing, which is also how a disk looks that is not mounted."""


class StorageBackend(Protocol):
    """One checkpoint's or artifact's files, or the storage that holds many.

    `staging` is a folder of the attempt's, for what is on its way to or from the backend.
    """

    @property
    def name(self) -> str: ...

    def shown(self) -> str:
        """Return the real path, or the URL as other tools take it."""

    def try_out(self) -> None:
        """Raise `StorageError` unless files can be stored under it."""

    def begin(self, staging: Path) -> Path:
        """Make the folder to write its files into, which has the same name."""

    def finish(self, folder: Path, known: Digests) -> dict[str, FileDigest]:
        """Make that folder's files durable in the backend, and describe them.

        `known` are those of the code, which are hashed already and the same in each checkpoint.
        """

    def readable(self, listed: Digests | None, staging: Path) -> Path:
        """Return a read-only folder with the files. With no list, it must be a checkpoint."""

    def require_present(self, listed: Digests) -> None: ...

    def flaw(self, listed: Digests) -> str | None:
        """Describe the first file that is lost or changed. `StorageError` means unknown."""

    def files(self, listed: Digests) -> dict[str, StoredFile]:
        """Return the listed files. Raise if one is missing, or is a link that leads out."""

    def is_known_gone(self) -> bool:
        """Whether the files are gone. It uses no network, so may run under the write lock."""

    def locations_of(self, names: Collection[str]) -> list[str]:
        """Return the locations of the named files that it may remove, using no network."""

    def is_worth_trying(self) -> bool:
        """Whether to attempt a removal, which is false for a while after one has failed."""

    def remove(self) -> None:
        """Remove the files. Raise `StorageError` if that is to be tried again later."""


def staging_in(attempt_folder: Path) -> Path:
    """Return the folder for files on their way to or from a bucket. It goes with the attempt."""
    return attempt_folder / "staging"


def stage(staging: Path, name: str, location: str) -> Path:
    """Make a folder, and a note of where it is going, so that half an upload can be found."""
    with writing_to(staging):
        (staging / name).mkdir(parents=True)
        with (staging / _STAGING_NOTES).open("ab") as notes:
            notes.write(os.fsencode(location) + b"\0")
    return staging / name


def staged_for(staging: Path) -> set[str]:
    """The location of everything that was begun, whether or not it was then recorded."""
    try:
        # A note that was cut short would name something else, so only whole ones count.
        *notes, _ = (staging / _STAGING_NOTES).read_bytes().split(b"\0")
    except OSError:
        return set()
    return set(map(os.fsdecode, notes))

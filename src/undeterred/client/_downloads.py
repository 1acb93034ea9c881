"""Copy a store's files to a folder of the user's. None appears until it is whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from undeterred.catalog.results.folders import Folder
from undeterred.errors import StorageError
from undeterred.journal.records import FileDigest
from undeterred.service.operations import FileOperations
from undeterred.storage import files
from undeterred.system.disk import writing_to


def is_within(stored: FileOperations, folder: Folder, target: Path) -> bool:
    return target.resolve().is_relative_to(stored.locate(folder))


def require_inside(names: Iterable[str]) -> None:
    """Names may come from a server, which gets no say in where this machine's files go."""
    for name in names:
        if not files.is_inside(name):
            raise StorageError(f"The store lists a file {name!r}, which leads out of its folder.")


def copy_sealed(
    stored: FileOperations, folder: Folder, digests: Mapping[str, FileDigest], target: Path
) -> None:
    """Check each file against its hash. None is put in place until all have passed."""
    facts = stored.describe(folder, list(digests))
    with _staging(target) as staging:
        staged = {}
        for index, name in enumerate(n for n in digests if not n.endswith("/")):
            staged[name] = staging / str(index)
            if files.write(staged[name], stored.read(folder, name)) != digests[name]:
                raise StorageError(
                    f"{stored.locate(folder)}/{name} has changed since it was stored."
                )
            staged[name].chmod(facts[name].mode & 0o777)
        for name in digests:
            if name in staged:
                staged[name].replace(target / name)
            else:
                (target / name).mkdir(exist_ok=True)


def copy_loose(stored: FileOperations, folder: Folder, names: list[str], target: Path) -> None:
    """For files that a trial may still change, and which therefore have no recorded hashes."""
    require_inside(names)
    facts = stored.describe(folder, names)
    for name in names:
        save(stored.read(folder, name), target / name)
        with writing_to(target / name):
            (target / name).chmod(facts[name].mode & 0o777)
            os.utime(target / name, ns=(facts[name].modified,) * 2)


def save(content: Iterable[bytes], path: Path) -> None:
    """What is there is replaced and not written to: it may be read-only, or a link to data."""
    with _staging(path.parent) as staging:
        files.write(staging / "file", content)
        (staging / "file").replace(path)


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    with writing_to(target):
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as staging:
            yield Path(staging)

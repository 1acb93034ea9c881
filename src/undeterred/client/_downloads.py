"""Copy a store's files to a folder of the user's. No file appears until it is whole."""

import contextlib
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pathspec

from undeterred.catalog.results.folders import (
    LATEST,
    MODEL_DIR,
    CheckpointFolder,
    Folder,
    ModelFolder,
    WorkingFolder,
)
from undeterred.catalog.rows import CheckpointRow, CheckpointState
from undeterred.errors import CheckpointNotFound, NotFoundException, StorageError
from undeterred.journal.records import FileDigest
from undeterred.service import arguments
from undeterred.service.arguments import InvalidRequest
from undeterred.service.operations import FileOperations
from undeterred.storage import files
from undeterred.system.disk import atomic_write, writing_to

_SPECIAL = re.compile(r"^\.|[/%\x00-\x1f\x7f]")
_MAX_NAME_BYTES = 200


def is_within(stored: FileOperations, folder: Folder, target: Path) -> bool:
    return target.resolve().is_relative_to(stored.locate(folder))


def require_inside(names: Iterable[str]) -> None:
    """Refuse names that lead out of their folder, since they may come from a server."""
    for name in names:
        if not files.is_inside(name):
            raise StorageError(f"The store lists a file {name!r}, which leads out of its folder.")


def copy_sealed(
    stored: FileOperations, folder: Folder, digests: Mapping[str, FileDigest], target: Path
) -> None:
    """Copy files that have recorded hashes. None is put in place until all have matched."""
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
    """Copy files that a trial may still change, and which therefore have no recorded hashes."""
    require_inside(names)
    facts = stored.describe(folder, names)
    for name in names:
        save(stored.read(folder, name), target / name)
        with writing_to(target / name):
            (target / name).chmod(facts[name].mode & 0o777)
            os.utime(target / name, ns=(facts[name].modified,) * 2)


def save(content: Iterable[bytes], path: Path) -> None:
    """Replace a file instead of writing to it, since it may be read-only or a link to data."""
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            files.write(partial, content)


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    with writing_to(target):
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as staging:
            yield Path(staging)


def download_checkpoint(stored: FileOperations, row: CheckpointRow, target: Path) -> None:
    """Copy a checkpoint, and never over or among another's files."""
    if row.state is CheckpointState.DELETED:
        raise CheckpointNotFound(f"Checkpoint {row.uuid} has been deleted.")
    require_inside(row.files)
    source = CheckpointFolder(row.uuid)
    if is_within(stored, source, target):
        raise StorageError(f"{target} is where checkpoint {row.uuid} is stored. Choose another.")
    # The catalog's metadata may be newer than the stored file, so that one is written, not copied.
    contents = {name: file for name, file in row.files.items() if name != files.METADATA_FILE}
    with writing_to(target):
        missing = {name: file for name, file in contents.items() if not (target / name).exists()}
        held = [name for name in contents if name not in missing]
        clash = next((name for name in held if not _is_copy(row, target, name)), None)
        if clash or _has_other_metadata(row, target, is_whole=bool(held) and not missing):
            raise StorageError(
                f"{target} holds another checkpoint or a changed copy: its "
                f"{clash or files.METADATA_FILE} is not that of checkpoint {row.uuid}. "
                "Choose another folder, or empty this one."
            )
        copy_sealed(stored, source, missing, target)
        files.write_metadata(target / files.METADATA_FILE, row.metadata)


def _is_copy(row: CheckpointRow, folder: Path, name: str) -> bool:
    if name.endswith("/"):
        return (folder / name).is_dir()
    return (folder / name).is_file() and files.digest(folder / name) == row.files[name]


def _has_other_metadata(row: CheckpointRow, folder: Path, *, is_whole: bool) -> bool:
    path = folder / files.METADATA_FILE
    if not path.exists():
        return False
    try:
        metadata = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return True
    if is_whole:
        # Every other file matches, and the metadata may have been edited since the last download.
        steps = (None, row.step, row.metadata.get("steps_completed"))
        return metadata.get("steps_completed") not in steps
    is_own = metadata == row.metadata or _is_copy(row, folder, files.METADATA_FILE)
    own_names = {Path(name).parts[0] for name in row.files}
    return not is_own or any(entry.name not in own_names for entry in folder.iterdir())


def download_files(
    stored: FileOperations,
    folder: WorkingFolder | ModelFolder,
    sizes: Mapping[str, int],
    patterns: Iterable[str] | None,
    target: Path,
) -> dict[str, int]:
    """Copy these files, or those of them that match a glob, and return their sizes."""
    names = list(sizes)
    if patterns is not None:
        names = _matching(folder.trial_id, names, arguments.names(patterns))
    if is_within(stored, folder, target):
        title = "working folder" if isinstance(folder, WorkingFolder) else MODEL_DIR
        raise StorageError(f"{target} is in trial {folder.trial_id}'s {title}. Choose another.")
    copy_loose(stored, folder, names, target)
    return {name: sizes[name] for name in names}


def link_latest(latest: Iterable[str], copied: Iterable[str], target: Path) -> None:
    """Put a `latest` link beside each of those folders that holds a file which was copied."""
    folders = {parent for name in copied for parent in Path(name).parents[:-1]}
    for folder in folders.intersection(map(Path, latest)):
        link = target / folder.with_name(LATEST)
        with writing_to(link):
            link.unlink(missing_ok=True)
            link.symlink_to(folder.name)


def _matching(trial_id: int, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            rule = pathspec.GitIgnoreSpec.from_lines([f"/{pattern.removeprefix('./')}"])
        except ValueError:
            raise InvalidRequest(f"{pattern!r} is not a valid glob.") from None
        if not (matched := set(filter(rule.match_file, names))):
            raise NotFoundException(f"None of trial {trial_id}'s listed files matches {pattern!r}.")
        chosen |= matched
    return sorted(chosen)


def file_name(text: str) -> str:
    """Turn a user's text into a file name of its own, which never leads out of its folder."""
    name = _SPECIAL.sub(lambda found: f"%{ord(found[0]):02X}", text).encode()
    if len(name) > _MAX_NAME_BYTES:
        return f"{name[:_MAX_NAME_BYTES].decode(errors='ignore')}%{zlib.crc32(name):08x}"
    return name.decode() or "%"

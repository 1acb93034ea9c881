"""The folders that hold checkpoints and artifacts: sealing them, and reading them as streams."""

import hashlib
import io
import itertools
import json
import logging
import os
import shutil
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from undeterred.errors import CheckpointNotFound, StorageError
from undeterred.journal.records import FileDigest
from undeterred.system import permissions
from undeterred.system.disk import sync_path, writing_to

logger = logging.getLogger(__name__)

DISPLACED_MARK = ".displaced-"
METADATA_FILE = "metadata.json"
BLOCK_BYTES = 2**20


def digest(path: Path) -> FileDigest:
    sha256, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            sha256.update(block)
            size += len(block)
    return FileDigest(size, sha256.hexdigest())


def blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from blocks_of(file)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None


def blocks_of(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(BLOCK_BYTES), b"")


def hash_of(content: Iterable[bytes]) -> str:
    sha256 = hashlib.sha256()
    for block in content:
        sha256.update(block)
    return sha256.hexdigest()


def write(path: Path, content: Iterable[bytes]) -> FileDigest:
    sha256 = hashlib.sha256()
    with path.open("wb") as file:
        for block in content:
            sha256.update(block)
            file.write(block)
        return FileDigest(file.tell(), sha256.hexdigest())


def is_inside(name: str) -> bool:
    """Whether a relative path stays in its folder. That of a folder may end with a slash."""
    return "\0" not in name and not {"", ".", ".."} & set(name.removesuffix("/").split("/"))


def unpack(tar: tarfile.TarFile, target: Path) -> None:
    """Extract a tar of plain files and folders, and refuse one that holds anything else.

    `extractall` has no safe filter before Python 3.10.12 and 3.11.4.
    """
    target.mkdir(parents=True, exist_ok=True)
    root = target.resolve()
    for member in tar:
        path = root / member.name
        is_plain = is_inside(member.name) and (member.isfile() or member.isdir())
        if not is_plain or not path.resolve().is_relative_to(root):
            raise tarfile.ReadError(f"it cannot hold {member.name!r}")
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if file := tar.extractfile(member):
            path.touch(0o777 if member.mode & 0o100 else 0o666)
            with path.open("wb") as copy:
                shutil.copyfileobj(file, copy)
            os.utime(path, (member.mtime, member.mtime))


def write_metadata(path: Path, metadata: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")


def listing(folder: Path) -> list[str]:
    """The relative path of everything in a folder. Those of folders end with a slash."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder)
        names += [f"{inside / name}/" for name in folders] + [str(inside / name) for name in files]
    return sorted(names)


def is_utf8(name: str) -> bool:
    """Python gives a file name's undecodable bytes as surrogates, which no record can hold."""
    return name.encode(errors="replace").decode() == name


def seal(
    folder: Path, known: Mapping[str, FileDigest] = {}, *, durably: bool = True
) -> dict[str, FileDigest]:
    """Describe what a finished folder holds, and flush it to disk if that is where it stays.

    The files that are `known` have been hashed and flushed already.
    """
    with writing_to(folder):
        _replace_outward_links(folder)
        names = listing(folder)
        for name in names:
            if not is_utf8(name):
                raise StorageError(f"Cannot store {name!r}: its name is not UTF-8. Rename it.")
        if permissions.is_shared(folder):  # Some libraries, such as safetensors, write with 0600.
            for path in (folder / name for name in names):
                if not (mode := path.stat().st_mode) & stat.S_IRGRP:
                    path.chmod(mode | (mode & stat.S_IRWXU) >> 3)
        if durably:
            for path in (
                *(folder / name for name in names if name not in known),
                folder,
                folder.parent,
            ):
                sync_path(path)
        return {
            name: FileDigest(0, "")
            if name.endswith("/")
            else known.get(name) or digest(folder / name)
            for name in names
        }


def _replace_outward_links(folder: Path) -> None:
    """What a link points to could change, or go, after the checkpoint is stored."""
    for link in [path for path in folder.rglob("*") if path.is_symlink()]:
        if not link.exists():
            raise StorageError(f"The checkpoint's {link.name} links to a file that does not exist.")
        target = link.resolve()
        if not target.is_relative_to(folder.resolve()):
            link.unlink()
            (shutil.copytree if target.is_dir() else shutil.copy)(target, link)


def require_present(folder: Path, files: Mapping[str, FileDigest]) -> None:
    for name in files:
        if not (folder / name).exists():
            raise CheckpointNotFound(f"Checkpoint {folder.name} has lost {folder / name}.")


def vacate(folder: Path) -> None:
    """Rename whatever is at this path. It stays beside it, where `doctor` finds it.

    Folders are named by ids, and a catalog that was restored or replaced gives ids out again.
    """
    if not os.path.lexists(folder):
        return
    names = (folder.with_name(f"{folder.name}{DISPLACED_MARK}{n}") for n in itertools.count(1))
    target = next(name for name in names if not os.path.lexists(name))
    with writing_to(folder.parent):
        folder.rename(target)
        sync_path(folder.parent)
    logger.warning(
        "%s held files that the catalog does not know, as happens after it is restored from a "
        "backup. They are now in %s.",
        folder,
        target,
    )

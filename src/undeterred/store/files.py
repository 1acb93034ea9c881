"""The folders that hold checkpoints and artifacts: sealing them, and copying them out whole."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undeterred.errors import CheckpointNotFound, StorageError
from undeterred.store.disk import sync_path, writing_to
from undeterred.store.records import FileDigest

METADATA_FILE = "metadata.json"
_BLOCK_BYTES = 2**20


def digest(path: Path) -> FileDigest:
    sha256, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            sha256.update(block)
            size += len(block)
    return FileDigest(size, sha256.hexdigest())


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


def seal(folder: Path) -> dict[str, FileDigest]:
    """Flush a finished folder to disk, and describe what it holds."""
    with writing_to(folder):
        _replace_outward_links(folder)
        names = listing(folder)
        for name in names:
            if not is_utf8(name):
                raise StorageError(f"Cannot store {name!r}: its name is not UTF-8. Rename it.")
        for path in (*(folder / name for name in names), folder, folder.parent):
            sync_path(path)
        return {n: FileDigest(0, "") if n.endswith("/") else digest(folder / n) for n in names}


def _replace_outward_links(folder: Path) -> None:
    """What a link points to could change, or go, after the checkpoint is stored."""
    for link in [path for path in folder.rglob("*") if path.is_symlink()]:
        if not link.exists():
            raise StorageError(f"The checkpoint's {link.name} links to a file that does not exist.")
        target = link.resolve()
        if not target.is_relative_to(folder.resolve()):
            link.unlink()
            (shutil.copytree if target.is_dir() else shutil.copy)(target, link)


def copy_out(source: Path, files: Mapping[str, FileDigest], target: Path) -> None:
    """Copy a sealed folder's files, checking each. None is put in place until all have passed."""
    require_present(source, files)
    with writing_to(target):
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as staging:
            staged = {}
            for index, name in enumerate(n for n in files if not n.endswith("/")):
                staged[name] = Path(shutil.copy(source / name, Path(staging, str(index))))
                if digest(staged[name]) != files[name]:
                    raise StorageError(f"{source / name} has changed since it was stored.")
            for name in files:
                if name in staged:
                    staged[name].replace(target / name)
                else:
                    (target / name).mkdir(exist_ok=True)


def require_present(folder: Path, files: Mapping[str, FileDigest]) -> None:
    for name in files:
        if not (folder / name).exists():
            raise CheckpointNotFound(f"Checkpoint {folder.name} has lost {folder / name}.")

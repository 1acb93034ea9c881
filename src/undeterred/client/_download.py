"""Copy a checkpoint to a folder of the user's, and never over or among another's files."""

import json
from pathlib import Path

from undeterred.catalog.results.folders import CheckpointFolder
from undeterred.catalog.rows import CheckpointRow, CheckpointState
from undeterred.client import _downloads
from undeterred.errors import CheckpointNotFound, StorageError
from undeterred.service.operations import FileOperations
from undeterred.storage import files
from undeterred.system.disk import writing_to


def download(stored: FileOperations, row: CheckpointRow, target: Path) -> None:
    if row.state is CheckpointState.DELETED:
        raise CheckpointNotFound(f"Checkpoint {row.uuid} has been deleted.")
    _downloads.require_inside(row.files)
    source = CheckpointFolder(row.uuid)
    if _downloads.is_within(stored, source, target):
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
        _downloads.copy_sealed(stored, source, missing, target)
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

"""Whether two trials saved the same weights. No checkpoint is loaded, so none can run code."""

import logging
import re
import tempfile
import zipfile
from pathlib import Path

import msgspec

from undeterred.catalog.results.folders import CheckpointFolder
from undeterred.catalog.rows import CheckpointRow, CheckpointState
from undeterred.catalog.store import Store
from undeterred.errors import NotFoundException, StorageError
from undeterred.storage import files
from undeterred.system.disk import writing_to

logger = logging.getLogger(__name__)

# Folders, and what Undeterred and the frameworks put beside the weights, with ids, paths and times.
_BOOKKEEPING = re.compile(
    r"/$|^(code/.*|metadata\.json|load_data\.json|trial_state\.pkl|found_state\..*)$"
    r"|(^|/)(trainer_state\.json|training_args\.bin)$"
)
_WEIGHTS = re.compile(r"\.(pth?|ckpt|safetensors|bin|keras|h5|np[yz]|onnx|data-\d+-of-\d+)$")
# In PyTorch's and Keras's zip files. The rest has dates, timings and the accidents of pickling.
_TENSORS = re.compile(r"^[^/]+/data/\d+$|^model\.weights\.h5$")


class WeightComparison(msgspec.Struct, frozen=True):
    """The `files` that were compared in each trial's checkpoint at `step`, and those that differ.

    Where some files are weights by their names, the others are `left_out`.
    """

    step: int
    checkpoints: dict[int, str]
    files: list[str]
    different: list[str]
    left_out: list[str]


def compare_weights(store: Store, one_id: int, other_id: int) -> WeightComparison | None:
    """Compare two trials' checkpoints at the last step for which both have a whole one."""
    ones, others = _by_step(store, one_id), _by_step(store, other_id)
    if (step := max(ones.keys() & others.keys(), default=None)) is None:
        return None
    one, other = ones[step], others[step]
    saved = sorted(name for name in one.files | other.files if not _BOOKKEEPING.search(name))
    if not (compared := list(filter(_WEIGHTS.search, saved)) or saved):
        return None
    try:
        different = [name for name in compared if not _is_same(store, name, one, other)]
    except (NotFoundException, StorageError) as error:
        logger.warning("The weights at step %d cannot be compared. %s", step, error)
        return None
    uuids = {one_id: one.uuid, other_id: other.uuid}
    return WeightComparison(step, uuids, compared, different, sorted({*saved} - {*compared}))


def _by_step(store: Store, trial_id: int) -> dict[int, CheckpointRow]:
    saved = store.checkpoints.of_trial(trial_id)
    return {row.step: row for row in saved if row.state is CheckpointState.COMPLETED}


def _is_same(store: Store, name: str, one: CheckpointRow, other: CheckpointRow) -> bool:
    if name not in one.files or name not in other.files:
        return False
    if one.files[name] == other.files[name]:
        return True
    tensors = _tensor_hashes(store, one, name)
    return bool(tensors) and tensors == _tensor_hashes(store, other, name)


def _tensor_hashes(store: Store, checkpoint: CheckpointRow, name: str) -> list[str]:
    """Empty for a file of any other format."""
    # A zip file is read from its end, and this one may be in a bucket.
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        digest = files.write(copy, store.files.read(CheckpointFolder(checkpoint.uuid), name))
        if digest != checkpoint.files[name]:
            raise StorageError(f"{name} has changed since it was stored in {checkpoint.uuid}.")
        try:
            with zipfile.ZipFile(copy) as archive:
                return [
                    _hash(archive, part) for part in filter(_TENSORS.search, archive.namelist())
                ]
        except zipfile.BadZipFile:
            return []


def _hash(archive: zipfile.ZipFile, part: str) -> str:
    with archive.open(part) as stream:
        return files.hash_of(files.blocks_of(stream))

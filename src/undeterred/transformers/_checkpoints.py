"""Move a trainer's `checkpoint-<step>` folders between its `output_dir` and the trial."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from undeterred.errors import CheckpointNotFound
from undeterred.harness import state_secrets
from undeterred.harness.bridge import Bridge

logger = logging.getLogger("undeterred.transformers")


class Fetched(str):
    """The path that the callback put in `args.resume_from_checkpoint`, and what was there."""

    __slots__ = ("replaces",)
    replaces: Any

    def __deepcopy__(self, memo: Any) -> "Fetched":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """The trainer pickles its arguments, for processes that may not have this class."""
        return str, (str(self),)


def keep_trials_apart(bridge: Bridge, args: TrainingArguments) -> None:
    """Keep trials from sharing an output folder, and so storing each other's checkpoints."""
    is_search = bridge.spec.managed and bridge.spec.config["searcher"]["name"] != "single"
    folder, own = Path(str(args.output_dir)), f"trial-{bridge.spec.trial_id}"
    if is_search and folder.name != own and not folder.resolve().is_relative_to(Path.cwd()):
        args.output_dir = str(folder / own)
        logger.warning("Other trials may use %s too, so output_dir is %s.", folder, folder / own)


def trainers_folder(stored: Path) -> Path:
    """The `checkpoint-<step>` folder within one of the trial's checkpoints."""
    state = next(stored.glob("checkpoint-*/trainer_state.json"), None)
    if state is None:
        raise CheckpointNotFound(
            f"Checkpoint {stored.name} was not saved by a Transformers Trainer."
        )
    return state.parent


def fetch(bridge: Bridge, uuid: str, output_dir: str) -> str:
    """Copy a checkpoint into `output_dir`, and return the trainer's folder there."""
    with bridge.core.checkpoint.restore_path(uuid) as stored:
        name = trainers_folder(stored).name
    bridge.core.checkpoint.download(uuid, output_dir)
    return str(Path(output_dir, name))


def mask_arguments(folder: Path, args: TrainingArguments) -> None:
    """Write the trainer's arguments again if they hold a secret, such as `hub_token`."""
    file = folder / "training_args.bin"
    if file.exists() and (masked := state_secrets.masked(args)) is not args:
        torch.save(masked, file)


def store(bridge: Bridge, folder: Path, metadata: dict[str, Any]) -> str:
    ranks = bridge.core.distributed
    # A machine's ranks write into one folder. Once they all have, one of them stores it.
    ranks.gather_local(None)
    return bridge.core.checkpoint.upload(
        folder.parent if ranks.local_rank == 0 else None,
        metadata,
        shard=True,
        selector=lambda path: path.startswith((f"{folder.name}/", "runs/")),
        _by_script=False,
    )

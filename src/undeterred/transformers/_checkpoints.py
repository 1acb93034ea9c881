"""Move a trainer's `checkpoint-<step>` folders between its `output_dir` and the trial."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from undeterred.core._bridge import Bridge
from undeterred.errors import CheckpointNotFound

logger = logging.getLogger("undeterred.transformers")


def keep_trials_apart(bridge: Bridge, args: TrainingArguments) -> None:
    """With no containers, trials that share a folder would store each other's checkpoints."""
    is_search = bridge.spec.managed and bridge.spec.config["searcher"]["name"] != "single"
    folder, own = Path(str(args.output_dir)), f"trial-{bridge.spec.trial_id}"
    if is_search and folder.name != own and not folder.resolve().is_relative_to(Path.cwd()):
        args.output_dir = str(folder / own)
        logger.warning("Other trials may use %s too, so output_dir is %s.", folder, folder / own)


def fetch(bridge: Bridge, args: TrainingArguments) -> str | None:
    """Copy the trial's latest checkpoint into `output_dir`, and return the folder to resume."""
    uuid = bridge.spec.latest_checkpoint
    if uuid is None:
        return None
    if getattr(args, "overwrite_output_dir", False):  # Transformers 5 has dropped it.
        logger.warning("overwrite_output_dir is set, so checkpoint %s is not resumed.", uuid)
        return None
    # Not the last in `output_dir`, where a crash may have left a later one half written.
    with bridge.core.checkpoint.restore_path(uuid) as stored:
        state = next(stored.glob("checkpoint-*/trainer_state.json"), None)
    if state is None:
        raise CheckpointNotFound(f"Checkpoint {uuid} was not saved by a Transformers Trainer.")
    bridge.core.checkpoint.download(uuid, str(args.output_dir))
    return str(Path(str(args.output_dir), state.parent.name))


def fetched_rate(bridge: Bridge) -> float | None:
    """What the optimizer in the trial's latest checkpoint was built with."""
    metadata = bridge.core.checkpoint.get_metadata(str(bridge.spec.latest_checkpoint))
    rate: float | None = metadata.get("learning_rate")
    return rate


def store(
    bridge: Bridge,
    args: TrainingArguments,
    step: int,
    user_data: Mapping[str, Any] | None,
    learning_rate: float | None,
) -> None:
    name, ranks = f"checkpoint-{step}", bridge.core.distributed
    if bridge.is_chief and user_data is not None:
        Path(str(args.output_dir), name, "my_data.json").write_text(json.dumps(user_data))
    # A machine's ranks write into one folder. Once they all have, one of them stores it.
    ranks.gather_local(None)
    bridge.core.checkpoint.upload(
        args.output_dir if ranks.local_rank == 0 else None,
        {**bridge.checkpoint_metadata(step), "learning_rate": learning_rate},
        shard=True,
        selector=lambda path: path.startswith((f"{name}/", "runs/")),
    )

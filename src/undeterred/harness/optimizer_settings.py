"""Record how a script's optimizers were built, so that forks and warm starts keep new settings."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from undeterred.harness.retuning import Tuning, with_own_settings
from undeterred.harness.torch_state import group_names

logger = logging.getLogger("undeterred.harness")

SETTINGS_FILE = "optimizer_settings.json"

_States = list[dict[str, Any]]


def write(folder: Path, tuning: Tuning, model: Any, optimizers: Sequence[Any]) -> None:
    settings = {**tuning.settings, "parameters": group_names(model, optimizers)}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings))


def read(folder: Path) -> dict[str, Any] | None:
    path = folder / SETTINGS_FILE
    return json.loads(path.read_text()) if path.exists() else None


def take_moments(folder: Path, states: _States, model: Any, optimizers: Sequence[Any]) -> None:
    """Warm-start each optimizer that is of the same kind, and has the same parameters."""
    now = group_names(model, optimizers)
    then = (read(folder) or {}).get("parameters", now)
    for optimizer, saved, own, theirs in zip(optimizers, states, now, then, strict=False):
        if own == theirs and (state := with_own_settings(optimizer, saved)) is not None:
            optimizer.load_state_dict(state)


def retuned(
    tuning: Tuning,
    optimizers: _States,
    schedulers: _States,
    folder: Path,
    *,
    can_apply: bool,
    is_chief: bool,
) -> tuple[_States, _States]:
    """A checkpoint's states, with a fork's changes in them. Those that cannot be made are named.

    `can_apply` is false where DeepSpeed or FSDP loads the optimizers.
    """
    then = read(folder)
    if not (changed := ", ".join(tuning.changes(optimizers, then))):
        return optimizers, schedulers
    counts = [len(groups) for groups in then["optimizers"]] if then else []
    built = [
        {**saved, "param_groups": saved["param_groups"][:count]}
        for saved, count in zip(optimizers, counts, strict=False)
    ]
    if not (then and can_apply and tuning.has_same_groups(built, then)):
        if is_chief:
            logger.warning("The checkpoint's %s replaces what the trial was built with.", changed)
        return optimizers, schedulers
    built, schedulers = tuning.retuned(built, schedulers, then)
    added = [saved["param_groups"][count:] for saved, count in zip(optimizers, counts, strict=True)]
    if is_chief:
        logger.info("The trial's new %s replaces the checkpoint's.", changed)
        if any(added):
            logger.warning("Groups that were added in training keep the checkpoint's %s.", changed)
    whole = zip(built, added, strict=True)
    return [{**new, "param_groups": new["param_groups"] + rest} for new, rest in whole], schedulers

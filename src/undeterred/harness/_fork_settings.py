"""Put a fork's changed optimizer settings into the states that its script's trainer will load."""

import json
import logging
from pathlib import Path
from typing import Any

from undeterred.core._retuning import Tuning

logger = logging.getLogger("undeterred.harness")

_States = list[dict[str, Any]]


def retuned(
    tuning: Tuning,
    optimizers: _States,
    schedulers: _States,
    settings: Path,
    *,
    can_apply: bool,
    is_chief: bool,
) -> tuple[_States, _States]:
    """The saved states, with the changes in them. Those that cannot be made are named.

    `settings` is the file in which the checkpoint may say how they were built. `can_apply` is false
    where DeepSpeed or FSDP loads the optimizers.
    """
    then = json.loads(settings.read_text()) if settings.exists() else None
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

"""Keep a checkpoint from undoing a learning rate that the user has changed since.

A callback first sees the optimizer after the checkpoint has been loaded into it. Only its
`defaults` then say how it was built.
"""

import logging
from typing import Any

logger = logging.getLogger("undeterred.transformers")


def rate_of(optimizer: Any) -> float | None:
    rate = getattr(optimizer, "defaults", {}).get("lr")
    return None if rate is None else float(rate)


def retune(optimizer: Any, scheduler: Any, then: float | None) -> None:
    """`then` is the rate that the checkpoint's optimizer was built with, if it says."""
    now, groups = rate_of(optimizer), optimizer.param_groups
    if not then or now is None:
        return
    if any(group.get("initial_lr", then) != then for group in groups):
        logger.warning("The optimizer's groups have rates of their own, and keep the checkpoint's.")
    elif then != now:
        for group in groups:
            for key in group.keys() & {"lr", "initial_lr"}:
                group[key] = now * (group[key] / then)
        state = scheduler.state_dict()
        for key in state.keys() & {"base_lrs", "_last_lr"}:
            state[key] = [now * (rate / then) for rate in state[key]]
        scheduler.load_state_dict(state)
        logger.info("The trial's new learning rate replaces the checkpoint's.")

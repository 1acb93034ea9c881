"""Keep a checkpoint from undoing the settings of a fork, a continued trial or a warm start.

A checkpoint says how its optimizers, schedulers and buffers were built, so whatever the trial now
builds differently is a setting that has been changed.
"""

import copy
import hashlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from undeterred.harness.arrays import checksum
from undeterred.harness.context import state_of
from undeterred.harness.torch.optimizers import OptimizerSettings, with_own_settings
from undeterred.pytorch import _state
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._parallel import unwrapped
from undeterred.pytorch._schedulers import scheduler_in

logger = logging.getLogger("undeterred.pytorch")


class Settings:
    """Notes how optimizers, schedulers and buffers were built, and loads state that respects it.

    Make one before anything is loaded or trained. `described` goes into each checkpoint.
    """

    def __init__(self, context: PyTorchTrialContext) -> None:
        self._context = context
        self._is_chief = context.distributed.rank == 0
        self._optimizer_settings = OptimizerSettings(
            context.optimizers,
            list(map(scheduler_in, context.lr_schedulers)),
            [wrapped.state_dict() for wrapped in context.lr_schedulers],
        )
        self._built = {f"{place}.{name}": checksum(b).hex() for place, name, b in self._buffers()}
        self.described = {
            "built_with": self._optimizer_settings.settings,
            "built_buffers": self._built,
            "hparams": hashlib.sha256(repr(state_of(context).hparams).encode()).hexdigest(),
        }

    def start_warm(self, state: dict[str, Any]) -> None:
        """Load the weights and the optimizers' moments. Schedules begin at step 0."""
        context = self._context
        _state.load_models(context, self._with_own_constants(state))
        saved = state.get("optimizers_state_dict") or []
        for place, optimizer in enumerate(context.optimizers):
            fits = len(saved) == len(context.optimizers)
            if fits and (warm := with_own_settings(optimizer, saved[place])) is not None:
                _state.load_in_place(optimizer, warm)
            elif self._is_chief:
                logger.info(
                    "The checkpoint has no state that fits this %s, so it starts afresh.",
                    type(optimizer).__name__,
                )

    def retuned(self, state: dict[str, Any]) -> dict[str, Any]:
        """A fork's or a continued trial's state, with its changed settings in it."""
        state = self._with_own_constants(state)
        then = state.get(_state.EXACT_KEY, {}).get("built_with")
        optimizers = state.get("optimizers_state_dict") or []
        if not (changed := ", ".join(self._optimizer_settings.changes(optimizers, then))):
            return state
        if then is not None:
            keys = ("optimizers_state_dict", "lr_schedulers_state_dict")
            retuned = self._optimizer_settings.retuned(optimizers, state[keys[1]], then)
            state = {**state, **dict(zip(keys, retuned, strict=True))}
            if self._is_chief:
                logger.info("The trial's new %s replaces the checkpoint's.", changed)
        elif self._is_chief:
            logger.warning("The checkpoint's %s replaces what the trial was built with.", changed)
        return state

    def _with_own_constants(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the state, with the trial's own values for buffers that are settings.

        A buffer that training never changed, such as a temperature, may be a setting too.

        Or the weights depend on it, as on a random projection or pretrained statistics. It is taken
        for a setting if it is one real number, and the hyperparameters have changed.
        """
        then: Mapping[str, Any] = state.get(_state.EXACT_KEY, {})
        has_others = then.get("hparams") not in (None, self.described["hparams"])
        if not has_others or len(state["models_state_dict"]) != len(self._context.models):
            return state
        models = list(map(copy.copy, state["models_state_dict"]))
        taken = []
        for place, name, buffer in self._buffers():
            built = then["built_buffers"].get(f"{place}.{name}")
            if built in (None, self._built.get(f"{place}.{name}")) or name not in models[place]:
                continue
            if checksum(models[place][name]).hex() != built:
                continue
            if buffer.numel() == 1 and buffer.is_floating_point():
                models[place][name] = buffer
            else:
                taken.append(name)
        if taken and self._is_chief:
            logger.warning(
                "The buffer %s%s is taken from the checkpoint, though the trial builds another. "
                "If it comes from a hyperparameter, register it with persistent=False.",
                taken[0],
                f", like {len(taken) - 1} more," if taken[1:] else "",
            )
        return {**state, "models_state_dict": models}

    def _buffers(self) -> Iterator[tuple[int, str, torch.Tensor]]:
        for place, model in enumerate(self._context.models):
            yield from ((place, name, buffer) for name, buffer in unwrapped(model).named_buffers())

"""Call a trial's callbacks, and keep their state."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

from undeterred.harness import state_secrets
from undeterred.harness.context import state_of

logger = logging.getLogger("undeterred.harness")


_NOT_FIRED = ("state_dict", "load_state_dict", "finalize")


class Hooks:
    """Fires the hooks of a trial's callbacks, and saves and loads their state.

    `active` has the hooks that some callback overrides, so that a loop can skip the others.
    """

    def __init__(
        self,
        trainer: Any,
        callbacks: Mapping[str, Any],
        overridden: Mapping[str, Collection[str]],
    ) -> None:
        self._trainer = trainer
        self.callbacks = callbacks
        self._overridden = overridden
        self.active: dict[str, list[tuple[str, Callable[..., None]]]] = {}
        for name, callback in callbacks.items():
            for hook in overridden[name]:
                if hook not in _NOT_FIRED:
                    self.active.setdefault(hook, []).append((name, getattr(callback, hook)))

    def __bool__(self) -> bool:
        return bool(self.callbacks)

    @property
    def need_finished_checkpoints(self) -> bool:
        return "on_after_save_checkpoint" in self.active or "on_checkpoint_stored" in self.active

    def fire(self, hook: str, *args: Any) -> None:
        for name, method in self.active.get(hook, ()):
            try:
                method(self._trainer, *args)
            except Exception as error:
                blame(error, name, hook)
                raise

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        frameworks = set(checkpoint)
        checkpoint["callbacks"] = {name: self._call(name, "state_dict") for name in self.callbacks}
        if "on_save_trainer_state" in self.active:
            self.fire("on_save_trainer_state", checkpoint.setdefault("trainer_state", {}))
        self.fire("on_save_checkpoint", checkpoint)
        self.fire("postprocess_checkpoint", checkpoint)
        for key in checkpoint.keys() - frameworks:
            checkpoint[key] = state_secrets.hidden(checkpoint[key])

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        is_resuming = state_of(self._trainer.context).is_resuming
        for key, state in checkpoint.items():
            checkpoint[key] = state_secrets.revealed(state, is_needed=is_resuming)
        saved = checkpoint.get("callbacks", {})
        for name in self.callbacks:
            if name in saved:
                self._call(name, "load_state_dict", saved[name])
            elif "load_state_dict" in self._overridden[name]:
                logger.warning("The checkpoint holds no state for the callback %r.", name)
        self.fire("on_load_checkpoint", checkpoint)
        if "trainer_state" in checkpoint and is_resuming:
            self.fire("on_load_trainer_state", checkpoint["trainer_state"])

    def finalize_with(self, stack: ExitStack) -> None:
        for name in self.callbacks:
            stack.callback(self._call, name, "finalize")

    def _call(self, name: str, method: str, *args: Any) -> Any:
        try:
            return getattr(self.callbacks[name], method)(*args)
        except Exception as error:
            blame(error, name, method)
            raise


def blame(error: Exception, callback_name: str, hook: str) -> None:
    """Add a note that names the callback. A wrapper would change how the trial ends."""
    note = f"Raised in {hook} of the callback {callback_name!r}."
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        logger.error("%s: %s", type(error).__name__, note)

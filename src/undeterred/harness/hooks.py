"""Call a trial's callbacks, and keep their state."""

import logging
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.harness import state_secrets
from undeterred.harness.callback import Callback
from undeterred.harness.hook_mistakes import is_helper, misfit, misspelt_hooks

logger = logging.getLogger("undeterred.harness")

_METHODS = [name for name in vars(Callback) if name[0] != "_"]
_NOT_FIRED = ("state_dict", "load_state_dict", "finalize")
# Only a controller can fire these two kinds. All other hooks are fired for it.
AROUND_BATCHES = frozenset(
    filter(re.compile("on_(train|validate)_(epoch|batch|step)").match, _METHODS)
)
INSIDE_STEPS = frozenset(
    filter(re.compile("forward|backward|optimizer|scheduler").search, _METHODS)
)


class Hooks:
    """`active` names the hooks that some callback overrides, so a loop can skip the others."""

    def __init__(self, trainer: Any, callbacks: Mapping[str, Callback]) -> None:
        self._trainer = trainer
        self._callbacks = dict(callbacks)
        self.active: dict[str, list[tuple[str, Callable[..., None]]]] = {}
        for name, callback in self._callbacks.items():
            for hook in _checked_overrides(callback):
                if hook not in _NOT_FIRED:
                    self.active.setdefault(hook, []).append((name, getattr(callback, hook)))

    def __bool__(self) -> bool:
        return bool(self._callbacks)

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

    def warn_of_idle(self, unfired: Collection[str], controller_name: str) -> None:
        for name, callback in self._callbacks.items():
            needed = (h for h in self.active if h in unfired and h not in callback._optional_hooks)
            if idle := [hook for hook in needed if overrides(callback, Callback, hook)]:
                logger.warning(
                    "%s never calls these hooks of the callback %r: %s.",
                    controller_name,
                    name,
                    ", ".join(idle),
                )

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        frameworks = set(checkpoint)
        checkpoint["callbacks"] = {name: self._call(name, "state_dict") for name in self._callbacks}
        if "on_save_trainer_state" in self.active:
            self.fire("on_save_trainer_state", checkpoint.setdefault("trainer_state", {}))
        self.fire("on_save_checkpoint", checkpoint)
        self.fire("postprocess_checkpoint", checkpoint)
        for key in checkpoint.keys() - frameworks:
            checkpoint[key] = state_secrets.hidden(checkpoint[key])

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        for key, state in checkpoint.items():
            checkpoint[key] = state_secrets.revealed(state, is_needed=self._trainer._is_resuming)
        saved = checkpoint.get("callbacks", {})
        for name, callback in self._callbacks.items():
            if name in saved:
                self._call(name, "load_state_dict", saved[name])
            elif overrides(callback, Callback, "load_state_dict"):
                logger.warning("The checkpoint holds no state for the callback %r.", name)
        self.fire("on_load_checkpoint", checkpoint)
        if "trainer_state" in checkpoint and self._trainer._is_resuming:
            self.fire("on_load_trainer_state", checkpoint["trainer_state"])

    def finalize_with(self, stack: ExitStack) -> None:
        for name in self._callbacks:
            stack.callback(self._call, name, "finalize")

    def _call(self, name: str, method: str, *args: Any) -> Any:
        try:
            return getattr(self._callbacks[name], method)(*args)
        except Exception as error:
            blame(error, name, method)
            raise


def blame(error: Exception, callback_name: str, hook: str) -> None:
    """A note and not a wrapper, since an error's type decides how its trial ends."""
    note = f"Raised in {hook} of the callback {callback_name!r}."
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        logger.error("%s: %s", type(error).__name__, note)


def overrides(instance: object, base: type, name: str) -> bool:
    method = getattr(instance, name)
    return getattr(method, "__func__", method) is not getattr(base, name)


def _checked_overrides(callback: Callback) -> Iterator[str]:
    for complaint in misspelt_hooks(callback, _METHODS):
        raise InvalidExperimentException(complaint)
    for hook in _METHODS:
        if not overrides(callback, Callback, hook):
            continue
        # A callback may have had a helper of this name before there was such a hook.
        if hook == "run_validation" and is_helper(callback, hook):
            continue
        if mistake := misfit(callback, hook):
            raise InvalidExperimentException(mistake)
        yield hook

"""Call a trial's callbacks, and keep their state."""

import difflib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.harness._callback import Callback

logger = logging.getLogger("undeterred.harness")

_NOT_FIRED = ("state_dict", "load_state_dict", "finalize")
HOOK_NAMES = [name for name in vars(Callback) if name[0] != "_" and name not in _NOT_FIRED]


class Hooks:
    """`active` names the hooks that some callback overrides, so a loop can skip the others."""

    def __init__(self, trainer: Any, callbacks: Mapping[str, Callback]) -> None:
        self._trainer = trainer
        self._callbacks = dict(callbacks)
        self.active: dict[str, list[Callable[..., None]]] = {}
        for callback in self._callbacks.values():
            for complaint in misspelt_hooks(callback, HOOK_NAMES):
                raise InvalidExperimentException(complaint)
            for name in HOOK_NAMES:
                if overrides(callback, Callback, name):
                    self.active.setdefault(name, []).append(getattr(callback, name))

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    @property
    def need_finished_checkpoints(self) -> bool:
        return "on_after_save_checkpoint" in self.active or "on_checkpoint_stored" in self.active

    def fire(self, name: str, *args: Any) -> None:
        for hook in self.active.get(name, ()):
            hook(self._trainer, *args)

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"] = {name: c.state_dict() for name, c in self._callbacks.items()}
        self.fire("on_save_checkpoint", checkpoint)
        self.fire("postprocess_checkpoint", checkpoint)

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("callbacks", {})
        for name, callback in self._callbacks.items():
            if name in saved:
                callback.load_state_dict(saved[name])
            elif overrides(callback, Callback, "load_state_dict"):
                logger.warning("The checkpoint holds no state for the callback %r.", name)
        self.fire("on_load_checkpoint", checkpoint)

    def finalize_with(self, stack: ExitStack) -> None:
        for callback in self._callbacks.values():
            stack.callback(callback.finalize)


def overrides(instance: object, base: type, name: str) -> bool:
    method = getattr(instance, name)
    return getattr(method, "__func__", method) is not getattr(base, name)


def misspelt_hooks(callback: object, hooks: Collection[str]) -> Iterator[str]:
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in hooks and callable(getattr(type(callback), name)):
            nearest = difflib.get_close_matches(name, hooks, n=1, cutoff=0)[0]
            yield (
                f"{type(callback).__name__}.{name} is not a hook and would never be called. "
                f"Did you mean {nearest}?"
            )

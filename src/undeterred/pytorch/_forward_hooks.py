"""Fire the forward hooks, although it is the trial and not the loop that calls the model."""

from typing import Any

import torch

from undeterred.harness.hooks import Hooks


class ForwardHooks:
    """Attached for one batch at a time, so that a model is never copied or saved with them."""

    def __init__(self, hooks: Hooks, model: torch.nn.Module) -> None:
        self._hooks = hooks
        self._model = model
        self._handles: list[Any] = []

    def __bool__(self) -> bool:
        return "on_before_forward" in self._hooks.active or "on_after_forward" in self._hooks.active

    def begin(self, batch: Any) -> None:
        if not self:
            return

        def before(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            editable = list(args)
            self._hooks.fire("on_before_forward", model, batch, editable, kwargs)
            return tuple(editable), kwargs

        def after(model: Any, _: Any, outputs: Any) -> None:
            self._hooks.fire("on_after_forward", model, outputs, batch)

        self._handles = [
            self._model.register_forward_pre_hook(before, with_kwargs=True),
            self._model.register_forward_hook(after),
        ]

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()

"""Watch the hooks that training adds to a PyTorch module or tensor, as pruning does."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from undeterred.harness.found.watchers import Watcher

# Where hooks are kept, and the method that adds one there.
_OF_A_MODULE = {
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_forward_hooks": "register_forward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
}
_OF_A_TENSOR = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
_OPTIONS = {"with_kwargs": "_with_kwargs", "always_call": "_always_called"}


class Hooks(Watcher):
    """Watches the hooks of a PyTorch module or tensor.

    A hook's key is a number that differs between processes, so new ones are registered anew.
    """

    suffix = " hooks"

    def __init__(self, path: str, target: Any, *, is_tensor: bool) -> None:
        super().__init__(path, target)
        self._methods = _OF_A_TENSOR if is_tensor else _OF_A_MODULE
        self._get_hooks = operator.attrgetter(*self._methods)
        self._handles: list[Any] = []
        self._own: set[int] = set()
        self.settle()

    def settle(self) -> None:
        """Take the present hooks for ones that every process adds by itself."""
        restored = {handle.id for handle in self._handles}
        self._own = {key for name in self._methods for key in self._hooks(name)} - restored

    def changes(self) -> dict[Any, Any]:
        if not self.changed and not any(self._get_hooks(self.target)):
            return {}
        found = {}
        for name in self._methods:
            added = list(self._added(name)) if getattr(self.target, name, None) else []
            if added or name in self.changed:
                found[name], self.changed[name] = added, None
        return found

    def apply(self, changes: Mapping[Any, Any]) -> None:
        while self._handles:
            self._handles.pop().remove()
        for name, added in changes.items():
            register = getattr(self.target, self._methods[name])
            if getattr(self.target, "requires_grad", True):
                self._handles += [register(hook, **options) for hook, options in added]

    def label(self, key: Any) -> str:
        return f"A hook on {self.path}"

    def _hooks(self, name: str) -> dict[int, Any]:
        return dict(getattr(self.target, name, None) or {})

    def _added(self, name: str) -> Iterator[tuple[Any, dict[str, bool]]]:
        for key, hook in self._hooks(name).items():
            if key not in self._own:
                marked = (o for o, end in _OPTIONS.items() if key in self._hooks(name + end))
                yield hook, dict.fromkeys(marked, True)

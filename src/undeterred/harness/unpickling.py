"""Unpickle a callback's state, which may hold a `Schedule`, a length or a loop.

A pickle names each class's module, and checkpoints exist that name the modules below. This module
is also what `torch.load` takes as its `pickle_module`.
"""

import pickle
from typing import IO, Any

_MOVED = {
    "undeterred.harness._loops": "undeterred.harness.plan",
    "undeterred.harness._plan": "undeterred.harness.plan",
    "undeterred.harness._schedule": "undeterred.harness.schedule",
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()

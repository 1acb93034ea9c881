"""Unpickle a checkpoint's state, in which a user may keep a `Schedule`, a `Run` or a `Task`.

A pickle names each class's module, and checkpoints exist that name the modules below. This module
is also what `torch.load` takes as its `pickle_module`.
"""

import pickle
from typing import IO, Any

_MOVED = {
    "undeterred.clearml._options": "undeterred.tracking.tasks.options",
    "undeterred.core._tensorboard": "undeterred.runtime.tensorboard",
    "undeterred.harness._folders": "undeterred.harness.folders",
    "undeterred.harness._loops": "undeterred.harness.plan",
    "undeterred.harness._plan": "undeterred.harness.plan",
    "undeterred.harness._schedule": "undeterred.harness.schedule",
    "undeterred.store.spec": "undeterred.journal.spec",
    "undeterred.tracking._run": "undeterred.tracking.run",
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()

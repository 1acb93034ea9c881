"""The steps of an attempt that no workload covers, such as joining ranks and restoring state."""

import contextlib
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from undeterred import core
from undeterred.harness import unpickling
from undeterred.harness.controller import CallbackTrialController
from undeterred.harness.overrides import AROUND_BATCHES, INSIDE_STEPS
from undeterred.harness.position import Position
from undeterred.harness.trainer import Trainer

_CALLBACKS_FILE = "callbacks.pkl"
# The `optimizations` that only a PyTorch trial carries out, with the values that ask for nothing.
_ONLY_FOR_PYTORCH = {
    "aggregation_frequency": 1,
    "precision": "fp32",
    "mixed_precision": "O0",
    "compile": False,
}


class Lifecycle:
    """The default for each step. A built-in controller inherits this class to change some.

    `TrialController` has none of these methods, so a user's controller cannot override one by
    accident.
    """

    unfired_hooks: ClassVar[frozenset[str]] = AROUND_BATCHES | INSIDE_STEPS

    @classmethod
    @contextlib.contextmanager
    def process_group(cls) -> Iterator[core.DistributedContext]:
        """Join the trial's other ranks, for as long as the trial runs."""
        is_launched = "WORLD_SIZE" in os.environ
        ranks = core.DistributedContext
        yield ranks.from_torch_distributed() if is_launched else ranks.alone()

    @classmethod
    def stock_callbacks(cls) -> Mapping[str, type]:
        """Return the framework's own callbacks that a config may name."""
        return {}

    @classmethod
    def read_position(cls, load_path: Path) -> Position | None:
        return Position.read(load_path)

    def restore(self, trainer: Trainer, load_path: Path) -> None:
        """Load a checkpoint, before the first workload."""
        if isinstance(trainer.controller, CallbackTrialController):
            trainer.controller.load(load_path)
        if (load_path / _CALLBACKS_FILE).exists():
            with (load_path / _CALLBACKS_FILE).open("rb") as file:
                state = unpickling.load(file)
            trainer.hooks.fire("preprocess_checkpoint", state)
            trainer.hooks.load_from(state)

    def after_fit_start(self) -> None:
        """Finish setting up, once the hooks that every attempt begins with have run."""

    def validating(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager to hold around a validation and its hooks."""
        return contextlib.nullcontext()

    def save_callbacks(self, trainer: Trainer, path: Path) -> None:
        if trainer.hooks:
            state: dict[str, Any] = {}
            trainer.hooks.save_into(state)
            (path / _CALLBACKS_FILE).write_bytes(pickle.dumps(state))


def pytorch_only_settings(config: Mapping[str, Any]) -> list[str]:
    """Return the config's settings that only PyTorch obeys, for other frameworks to warn of."""
    given = config.get("optimizations") or {}
    return [
        f"optimizations.{name}"
        for name, neutral in _ONLY_FOR_PYTORCH.items()
        if given.get(name, neutral) != neutral
    ]

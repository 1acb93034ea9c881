"""Log the settings of optimizers' parameter groups."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from undeterred.errors import InvalidExperimentException, suggestion
from undeterred.harness import Trainer, arguments
from undeterred.pytorch.callbacks._trial import TorchCallback


class LearningRates(TorchCallback):
    """Log the settings of optimizers' parameter groups, as they stand when a batch begins.

    A series is named after its key, and where there are several, its optimizer and its group.

    Args:
        keys: The setting to log, or a list of them.
        every: The batches between two points.
    """

    def __init__(self, keys: str | Sequence[str] = "lr", *, every: int = 10) -> None:
        self._keys = arguments.names("keys", keys)
        self._every = arguments.whole_number("every", every, least=1)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        known = {key for _, group in self._groups() for key in group if _is_numeric(group[key])}
        for key in self._keys:
            if key not in known:
                raise InvalidExperimentException(
                    f"LearningRates finds no number named {key!r} in any parameter group. "
                    + suggestion(key, known)
                )

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        step = trainer.global_step + 1
        if step % self._every == 0:
            trainer.run.log(dict(self._values()), step=step)

    def _values(self) -> Iterator[tuple[str, Any]]:
        for place, group in self._groups():
            for key in self._keys:
                if not _is_numeric(value := group.get(key)):
                    continue  # Another optimizer has it.
                if isinstance(value, tuple | list):  # Such as Adam's betas.
                    yield from ((f"{key}_{i}{place}", item) for i, item in enumerate(value))
                else:
                    yield f"{key}{place}", value

    def _groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each group, after the end of its series' names."""
        optimizers = self._context.optimizers
        for index, optimizer in enumerate(optimizers):
            owner = f"/optimizer_{index}" if len(optimizers) > 1 else ""
            groups = optimizer.param_groups
            labels = [group.get("name") for group in groups]
            for position, (label, group) in enumerate(zip(labels, groups, strict=True)):
                if label is not None and labels.count(label) == 1:
                    yield f"{owner}/{label}", group
                else:
                    yield f"{owner}/group_{position}" if len(groups) > 1 else owner, group


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(map(_is_one_number, value))
    return _is_one_number(value)


def _is_one_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (type(value) is torch.Tensor and value.numel() == 1)

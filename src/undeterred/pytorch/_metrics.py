"""Compute batches' metrics, and collect them without making the host wait for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from undeterred import check, util
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch._batches import map_leaves
from undeterred.system.missing import is_missing


class BatchMetrics:
    """Collects the metrics of a workload's batches.

    Values on a GPU stay there until `fetch`, which brings each metric's over in one copy.
    """

    def __init__(self, method: str) -> None:
        self._method = method
        self._batches: list[dict[str, Any]] = []
        self._on_device = False

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, outputs: Any) -> None:
        if not isinstance(outputs, (dict, Mapping)):
            raise InvalidExperimentException(
                f"{self._method} must return a dict of metrics, not {type(outputs).__name__}."
            )
        self._batches.append({name: self._kept(value) for name, value in outputs.items()})

    def fetch(self) -> list[dict[str, Any]]:
        batches = self._batches
        names = batches[0].keys() if batches else {}.keys()
        for batch in batches:
            if batch.keys() != names:
                raise InvalidExperimentException(
                    f"{self._method} must return the same metrics for every batch, but gave "
                    f"{list(names)} and then {list(batch)}."
                )
        for name in names if self._on_device else ():
            values = [batch[name] for batch in batches]
            for batch, value in zip(batches, _all_on_host(values), strict=True):
                batch[name] = value
        return batches

    def _kept(self, value: Any) -> Any:
        """A copy, since the trial may return a tensor that it goes on to change."""
        if not isinstance(value, torch.Tensor):
            if isinstance(value, (dict, list, tuple)):
                return map_leaves(on_host, value)
            if type(value) is not float and is_missing(value):
                return None
            return value.copy() if isinstance(value, np.ndarray) else value
        if value.is_cpu:
            return on_host(value)
        self._on_device = True
        return value.detach().clone()


def on_host(value: Any) -> Any:
    """A tensor as a number or an array of its own, and anything else as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    if not value.ndim:
        return value.item()
    dtype = torch.float32 if value.dtype is torch.bfloat16 else value.dtype  # NumPy has no bf16.
    return value.detach().to("cpu", dtype, copy=True).numpy()


def _all_on_host(values: list[Any]) -> list[Any]:
    are_tensors = all(isinstance(value, torch.Tensor) for value in values)
    if are_tensors and len({(value.shape, value.device) for value in values}) == 1:
        values = list(torch.stack(values).cpu())
    return [on_host(value) for value in values]


def average_over_ranks(per_rank: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    if len(per_rank) == 1:
        return per_rank[0]
    return [
        {name: util.average([batch.get(name) for batch in batches]) for name in batches[0]}
        for batches in zip(*per_rank, strict=True)
    ]


def error_rate(predictions: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the share of a batch that a classifier gets wrong.

    Args:
        predictions: One score for each class, shaped (samples, classes).
        labels: One class index for each sample.
    """
    return _share_wrong(predictions.argmax(dim=1), labels)


def binary_error_rate(predictions: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the share of a batch that a binary classifier gets wrong.

    Args:
        predictions: Probabilities, shaped (samples,) or (samples, 1).
        labels: 0 or 1 for each sample.
    """
    check.is_in(tuple(predictions.shape[1:]), [(), (1,)], "There must be one probability a sample")
    return _share_wrong(predictions.flatten().round(), labels)


def _share_wrong(chosen: torch.Tensor, labels: torch.Tensor) -> float:
    check.eq(labels.ndim, 1, "The labels must have one dimension")
    check.equal_lengths(chosen, labels, "There must be one label for each prediction")
    return int(torch.count_nonzero(chosen.long() != labels.long())) / len(labels)

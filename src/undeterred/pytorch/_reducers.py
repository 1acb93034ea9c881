"""Combine per-batch values into one for a whole validation or training workload."""

import abc
import enum
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from undeterred import core
from undeterred.pytorch._batches import map_leaves
from undeterred.system.missing import is_masked_array


class Reducer(enum.Enum):
    """How the values that `evaluate_batch` returns are combined. AVG weights by batch length."""

    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


def reduce_batches(reducer: Reducer, values: Sequence[Any], lengths: Sequence[int]) -> Any:
    """Arrays of one shape are reduced element by element.

    Others are taken to hold a value for each sample, and are reduced over all their elements.
    """
    arrays = [np.asanyarray(value) for value in values]
    has_gaps = any(is_masked_array(array) and np.ma.is_masked(array) for array in arrays)
    xp: Any = np.ma if has_gaps else np  # Which leaves those out.
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise TypeError("its values are not numbers")
    weights = None
    if len({array.shape for array in arrays}) == 1:
        stacked, weights = xp.stack(arrays).astype(np.float64), lengths
    else:
        stacked = xp.concatenate([array.ravel() for array in arrays]).astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        if reducer is Reducer.AVG:
            result = xp.average(stacked, axis=0, weights=weights)
        else:
            result = getattr(stacked, reducer.name.lower())(axis=0)
    return result.reshape(())[()] if result.size == 1 else result


class MetricReducer(abc.ABC):
    """A metric that is not a mean of batches, such as F1. Feed it from the trial's methods."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Called before every training workload and every validation."""

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any:
        """Return this rank's contribution, which must pickle. A rank with no batch is not asked."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """Return the metric, or a dict of them, from the ranks' `per_slot_metrics`."""


class FunctionReducer(MetricReducer):
    """Hands a function every value that any rank passed to `update`, in the batches' order."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.values: list[Any] = []

    def update(self, value: Any) -> None:
        self.values.append(value)

    def reset(self) -> None:
        self.values = []

    def per_slot_reduce(self) -> list[Any]:
        return self.values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        return self._function(interleave(per_slot_metrics))


def interleave(lists: Sequence[Sequence[Any]]) -> list[Any]:
    gap = object()
    rounds = itertools.zip_longest(*lists, fillvalue=gap)
    return [item for item in itertools.chain.from_iterable(rounds) if item is not gap]


@dataclass(frozen=True)
class _Wrapped:
    source: Any
    reducer: MetricReducer
    name: str | None
    for_training: bool
    for_validation: bool


class WrappedReducers:
    """The reducers that a trial has wrapped."""

    def __init__(self, ranks: core.DistributedContext) -> None:
        self._ranks = ranks
        self._wrapped: list[_Wrapped] = []

    def add(self, source: Any, name: str | None, for_training: bool, for_validation: bool) -> Any:
        is_instance = isinstance(source, MetricReducer)
        if not is_instance and (isinstance(source, type) or not callable(source)):
            raise AssertionError("wrap_reducer takes a MetricReducer instance or a function.")
        if is_instance and any(wrapped.source is source for wrapped in self._wrapped):
            raise AssertionError("This reducer has been wrapped already.")
        reducer = source if is_instance else FunctionReducer(source)
        self._wrapped.append(_Wrapped(source, reducer, name, for_training, for_validation))
        return reducer

    def reset(self) -> None:
        for wrapped in self._wrapped:
            wrapped.reducer.reset()

    def reduce(self, for_training: bool, had_batches: bool = True) -> dict[str, Any]:
        """Return the reducers' results. Every rank calls this, and gets them."""
        chosen = [
            w for w in self._wrapped if (w.for_training if for_training else w.for_validation)
        ]
        if not chosen:
            return {}
        own = [wrapped.reducer.per_slot_reduce() for wrapped in chosen] if had_batches else None
        if self._ranks.size > 1:  # A GPU's tensor would be unpickled onto its sender's GPU.
            own = map_leaves(_off_the_gpu, own)
        contributions = [each for each in self._ranks.allgather(own) if each is not None]
        metrics = {}
        for wrapped, parts in zip(chosen, zip(*contributions, strict=True), strict=False):
            if isinstance(wrapped.reducer, FunctionReducer) and not any(parts):
                metrics.update(_without_values(wrapped))
            else:
                metrics.update(_named(wrapped, wrapped.reducer.cross_slot_reduce(list(parts))))
        return metrics


def _without_values(wrapped: _Wrapped) -> dict[str, Any]:
    """A function that was given no values may read the trial's own state, or count to zero.

    One that has no answer for an empty list, as `max` and `mean` have none, reports nothing.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            result = wrapped.reducer.cross_slot_reduce([])
    except (ValueError, TypeError, IndexError, ArithmeticError, RuntimeError):
        return {}
    named = _named(wrapped, result).items()
    return {name: value for name, value in named if not _is_nan(value)}


def _is_nan(value: Any) -> bool:
    is_number = isinstance(value, float | np.floating) or torch.is_tensor(value)
    return is_number and not getattr(value, "ndim", 0) and math.isnan(value)


def _off_the_gpu(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf


def _named(wrapped: _Wrapped, result: Any) -> dict[str, Any]:
    if wrapped.name is None and isinstance(result, dict):
        return result
    if wrapped.name is not None and not isinstance(result, dict):
        return {wrapped.name: result}
    raise AssertionError(
        f"The reducer {wrapped.source!r} must return a dict if it was wrapped with no name, and "
        f"one value if with a name; it has name={wrapped.name!r} and gave {type(result).__name__}."
    )

"""One validation: each sample counts once, whatever the batch size or the number of ranks."""

import contextlib
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.harness import Trainer
from undeterred.pytorch._context import PyTorchTrialContext, torch_state_of
from undeterred.pytorch._metrics import BatchMetrics, on_host
from undeterred.pytorch._parallel import ParallelModel
from undeterred.pytorch._reducers import Reducer, interleave, reduce_batches

logger = logging.getLogger("undeterred.pytorch")

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Batches = Callable[[], Iterator[tuple[Any, int | None]]]
_FirstCall = Callable[..., contextlib.AbstractContextManager[None]]


def _unwatched(*, may_cache: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def optional(method: _Method) -> _Method:
    """Mark a method of the base class, so that a trial's own can be told from it."""
    vars(method)["is_default"] = True
    return method


def defines(trial: Any, name: str) -> bool:
    return not hasattr(getattr(trial, name), "is_default")


def no_validation_batches() -> InvalidExperimentException:
    return InvalidExperimentException("The validation data loader yields no batch.")


class Validation:
    """Runs a trial's validations, and reduces their metrics."""

    def __init__(
        self, trial: Any, context: PyTorchTrialContext, trainer: Trainer, loader: Any
    ) -> None:
        self.by_batch = defines(trial, "evaluate_batch")
        if self.by_batch == defines(trial, "evaluate_full_dataset"):
            raise InvalidExperimentException(
                f"{type(trial).__name__} must define exactly one of evaluate_batch and "
                "evaluate_full_dataset."
            )
        self._trial = trial
        self._context = context
        self._state = torch_state_of(context)
        self._trainer = trainer
        self._loader = loader
        self._passes_index = "batch_idx" in inspect.signature(trial.evaluate_batch).parameters
        self._warned_of_length = False
        self._left_out: set[str] = set()
        self._has_run = False

    @contextlib.contextmanager
    def mode(self) -> Iterator[None]:
        """Hooks run inside it too, so that they may swap weights or run the model on one rank."""
        context = self._context
        context.reset_reducers()
        self._state.phase.is_validating = True
        try:
            with torch.no_grad():
                for model in context.models:
                    model.eval()
                    if isinstance(model, ParallelModel):
                        model.adopt_chiefs_buffers()
                yield
        finally:
            self._state.phase.is_validating = False

    def run(self, batches: _Batches, first_call: _FirstCall) -> dict[str, Any]:
        """Validate, on every rank. The chief's result is the one that counts.

        `first_call` is held around the loading and the evaluation of the very first batch.
        """
        watched = _unwatched if self._has_run else first_call
        self._has_run = True
        if self.by_batch:
            metrics, took_part = self._batch_by_batch(batches, watched)
        else:
            with watched(may_cache=False):
                metrics, took_part = self._whole()
        metrics |= self._state.reducers.reduce(for_training=False, had_batches=took_part)
        return {name: on_host(value) for name, value in metrics.items()}

    def repeat_first_batch(self, batches: _Batches, watched: _FirstCall) -> None:
        """Evaluate one batch for what that sets up. The caller undoes the rest."""
        self._has_run = True
        with self.mode():
            if not self.by_batch:
                with watched(may_cache=False):
                    self._whole()
                return
            with watched(may_cache=True):
                first = list(itertools.islice(batches(), 1))
            for batch, _ in first:
                with watched(may_cache=False):
                    self._evaluate(batch, 0)

    def _evaluate(self, batch: Any, index: int) -> Any:
        extra = {"batch_idx": index} if self._passes_index else {}
        return self._trial.evaluate_batch(batch=batch, **extra)

    def _whole(self) -> tuple[dict[str, Any], bool]:
        if self._context.distributed.rank != 0:
            return {}, False
        metrics = BatchMetrics("evaluate_full_dataset")
        metrics.add(self._trial.evaluate_full_dataset(data_loader=self._loader))
        return metrics.fetch()[0], True

    def _batch_by_batch(
        self, batches: _Batches, watched: _FirstCall
    ) -> tuple[dict[str, Any], bool]:
        fire, model = self._trainer.hooks.fire, self._context.models[0]
        metrics, lengths = BatchMetrics("evaluate_batch"), []
        fire("on_validate_epoch_start", model)
        limited = itertools.islice(batches(), self._trainer.validation_loop.eval_steps)
        with watched(may_cache=True):
            first = list(itertools.islice(limited, 1))
        for index, (batch, sampled) in enumerate(itertools.chain(first, limited)):
            lengths.append(self._length_of(batch, sampled))
            fire("on_validate_batch_start", model, batch, index)
            fire("on_validate_step_start", model, batch)
            with (_unwatched if index else watched)(may_cache=False):
                outputs = self._evaluate(batch, index)
            metrics.add(outputs)
            fire("on_validate_step_end", model, outputs, batch)
            fire("on_validate_batch_end", model, outputs, batch, index)
        own = metrics.fetch()
        fire("on_validate_epoch_end", model, own)
        per_rank = self._context.distributed.allgather(list(zip(own, lengths, strict=True)))
        return self._reduce(interleave(per_rank)), bool(own)

    def _length_of(self, batch: Any, sampled: int | None) -> int:
        if defines(self._trial, "get_batch_length"):
            return int(self._trial.get_batch_length(batch))
        if sampled is not None:
            return sampled
        try:
            return int(self._trial.get_batch_length(batch))
        except TypeError as error:
            if not self._warned_of_length:
                self._warned_of_length = True
                logger.warning("%s Batches count equally; define get_batch_length.", error)
            return 1

    def _reduce(self, batches: list[tuple[dict[str, Any], int]]) -> dict[str, Any]:
        if not batches:
            raise no_validation_batches()
        names = list(batches[0][0])
        reducers = self._trial.evaluation_reducer()
        if isinstance(reducers, Reducer):
            reducers = dict.fromkeys(names, reducers)
        if not isinstance(reducers, Mapping) or set(reducers) != set(names):
            raise InvalidExperimentException(
                f"evaluation_reducer must return a Reducer, or a dict with one for each of {names}."
            )
        reduced = {}
        for name in names:
            given = [(batch[name], n) for batch, n in batches if batch.get(name) is not None and n]
            try:
                if given:
                    reduced[name] = reduce_batches(
                        Reducer(reducers[name]), *zip(*given, strict=True)
                    )
            except TypeError as error:
                if name not in self._left_out:
                    self._left_out.add(name)
                    logger.warning("The validation metric %r is left out, as %s.", name, error)
        return reduced

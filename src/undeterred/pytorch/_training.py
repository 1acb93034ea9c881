"""The training loop: batches, and the epochs that they fall into."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from undeterred.harness import Trainer
from undeterred.harness.hooks import Hooks
from undeterred.pytorch import _updates
from undeterred.pytorch._context import PyTorchTrialContext, torch_state_of
from undeterred.pytorch._feed import Feed
from undeterred.pytorch._found import FoundState
from undeterred.pytorch._metrics import BatchMetrics
from undeterred.pytorch._parallel import unwrapped

_BATCH_HOOKS = frozenset(
    f"on_train_{unit}_{end}" for unit in ("batch", "step") for end in ("start", "end")
)


class Training:
    """Trains batches, and fires the hooks around them and their epochs.

    An epoch's length is read after its start hooks, and kept on the trainer's controller.
    """

    def __init__(
        self,
        trial: Any,
        context: PyTorchTrialContext,
        trainer: Trainer,
        feed: Feed,
        found: FoundState,
    ) -> None:
        self._trial = trial
        self._context = context
        self._state = torch_state_of(context)
        self._trainer = trainer
        self._feed = feed
        self._found = found
        self._model = context.models[0]
        self._has_trained = False
        self.stream = feed.training_stream(found.data)
        # The layers that an epoch's start hook has put in eval mode, such as frozen batch norms.
        self.eval_layers: set[tuple[int, str]] = set()
        hooks = trainer.hooks
        self._forward_hooks = ForwardHooks(hooks, self._model)
        if not _updates.HOOKS.isdisjoint(hooks.active):
            self._state.updates.fire = lambda name, *args: hooks.fire(name, self._model, *args)
        self._is_watched = bool(
            _BATCH_HOOKS & hooks.active.keys() or self._forward_hooks or context.profiler
        )

    def run(self, count: int) -> tuple[BatchMetrics, list[float]]:
        """Train this many batches, or up to the first of an epoch whose length is a new one."""
        context, trainer = self._context, self._trainer
        metrics, end = BatchMetrics("train_batch"), trainer.global_step + count
        times: list[float] = []
        self._enter_training_mode()
        while (step := trainer.global_step) < end:
            self.stand_at(step)
            if context.is_epoch_start() and self._begin_epoch(step):
                end = step + 1
            self._train_batches(min(end, self.epoch_end(step)), metrics, times)
            if context.is_epoch_end():
                self.stream.end_epoch()
                trainer.hooks.fire("on_train_epoch_end", self._model, context.current_train_epoch())
        return metrics, times

    def stand_at(self, batch_idx: int) -> None:
        """Make the context answer for this batch."""
        controller = self._trainer.controller
        self._state.phase.batch_idx = batch_idx
        self._state.epoch_length = controller.epoch_length or sys.maxsize
        self._state.epoch_offset = controller.epoch_offset

    def epoch_end(self, batch_idx: int) -> int:
        """The step at which a batch's epoch ends."""
        controller = self._trainer.controller
        if (length := controller.epoch_length) is None:
            return sys.maxsize
        return batch_idx + length - (batch_idx - controller.epoch_offset) % length

    def repeat_first_batch(self, sample: Any) -> None:
        """Run step 0 for what it sets up. The caller undoes the rest."""
        self.stand_at(0)
        self._state.epoch_offset = 0
        self._enter_training_mode()
        fire, self._state.updates.fire = self._state.updates.fire, None
        self._trainer.hooks.fire("on_train_epoch_start", self._model, 0)
        self._first_train_batch(batch=self.stream.load_sample(sample), epoch_idx=0, batch_idx=0)
        self._state.updates.finish_batch(1, (), self._state.epoch_length, 0)
        self._state.updates.fire = fire

    def _enter_training_mode(self) -> None:
        for model in self._context.models:
            model.train()
        for key, layer in self._layers() if self.eval_layers else ():
            layer.training &= key not in self.eval_layers

    def _layers(self) -> Iterator[tuple[tuple[int, str], torch.nn.Module]]:
        for place, model in enumerate(self._context.models):
            yield from (((place, name), layer) for name, layer in unwrapped(model).named_modules())

    def _begin_epoch(self, step: int) -> bool:
        """Fire the epoch's hooks, then measure it. Return whether its length is a new one."""
        controller, epoch = self._trainer.controller, self._context.current_train_epoch()
        if "on_train_epoch_start" in self._trainer.hooks.active:
            others = {key for key, layer in self._layers() if not layer.training} - self.eval_layers
            self._trainer.hooks.fire("on_train_epoch_start", self._model, epoch)
            self.eval_layers = {key for key, layer in self._layers() if not layer.training} - others
        length, is_changed = self._feed.measure(self.stream.change.stop())
        is_resized = length is not None and length != controller.epoch_length
        if length is not None and is_resized:
            controller.epoch_length, controller.epoch_offset = length, step - epoch * length
            self.stand_at(step)
        self.stream.begin_epoch(step, self.epoch_end(step), is_changed or is_resized)
        return is_resized

    def _train_batches(self, end: int, metrics: BatchMetrics, times: list[float]) -> None:
        """The hot loop, within one epoch: whatever it needs is looked up once, before it."""
        context, trainer, phase = self._context, self._trainer, self._state.phase
        length, offset = self._state.epoch_length, self._state.epoch_offset
        batches, epoch_idx = self.stream.batches, context.current_train_epoch()
        train_batch = self._trial.train_batch if self._has_trained else self._first_train_batch
        schedulers, finish_batch = context.lr_schedulers, self._state.updates.finish_batch
        is_watched, now = self._is_watched, time.time
        for batch_idx in range(trainer.global_step, end):
            phase.batch_idx = batch_idx
            batch = self._watched_start(batches) if is_watched else next(batches)
            outputs = train_batch(batch=batch, epoch_idx=epoch_idx, batch_idx=batch_idx)
            if isinstance(outputs, torch.Tensor):
                outputs = {"loss": outputs}
            metrics.add(outputs)
            finish_batch(batch_idx + 1, schedulers, length, offset)
            trainer.global_step = batch_idx + 1
            times.append(now())
            if is_watched:
                self._watched_end(batch, outputs)

    def _first_train_batch(self, **arguments: Any) -> Any:
        if self._has_trained:
            return self._trial.train_batch(**arguments)
        self._has_trained = True
        with self._found.finder.first_training_batch():
            return self._trial.train_batch(**arguments)

    def _watched_start(self, batches: Iterator[Any]) -> Any:
        batch, fire = next(batches), self._trainer.hooks.fire
        fire("on_train_batch_start", self._model, batch, self._index_in_segment())
        fire("on_train_step_start", self._model, batch)
        self._forward_hooks.begin(batch)
        return batch

    def _watched_end(self, batch: Any, outputs: Any) -> None:
        fire = self._trainer.hooks.fire
        self._forward_hooks.end()
        fire("on_train_step_end", self._model, outputs, batch)
        fire("on_train_batch_end", self._model, outputs, batch, self._index_in_segment())
        if self._context.profiler is not None:
            self._context.profiler.step()

    def _index_in_segment(self) -> int:
        return self._context.current_train_batch() - self._trainer.loop.start_step


class ForwardHooks:
    """Fires the forward hooks, although the trial and not the loop calls the model.

    They are attached for one batch at a time, so that a model is never copied or saved with them.
    """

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

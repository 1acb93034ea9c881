"""Carry out workloads for a `PyTorchTrial`."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from undeterred import core, util, workload
from undeterred.core._retuning import Tuning
from undeterred.errors import InvalidExperimentException
from undeterred.harness import CallbackTrialController, EnvContext, Trainer, _load_data
from undeterred.harness._position import Position
from undeterred.pytorch import _legacy, _rng, _state, _updates
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._feed import Feed
from undeterred.pytorch._forward_hooks import ForwardHooks
from undeterred.pytorch._host_buffers import HostBuffers, tensors_in
from undeterred.pytorch._metrics import BatchMetrics, average_over_ranks, on_host
from undeterred.pytorch._parallel import launched_ranks
from undeterred.pytorch._validation import Validation

logger = logging.getLogger("undeterred.pytorch")

# A smaller checkpoint is written at once: that takes about as long as setting it aside would.
BACKGROUND_BYTES = 4 * 2**20

_BATCH_HOOKS = frozenset(
    f"on_train_{unit}_{end}" for unit in ("epoch", "batch", "step") for end in ("start", "end")
)


class PyTorchTrialController(CallbackTrialController):
    """Every workload starts from the random state that the last training batch left, so nothing
    that happens between two batches can change what the next one draws."""

    context: PyTorchTrialContext

    _unfired_hooks = frozenset()

    def __init__(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        context = self.context
        assert self.env.trainer is not None
        self._trainer = self.env.trainer
        self.trial = trial = _legacy.modernised(trial, context)
        if not context.models or not context.optimizers:
            raise InvalidExperimentException(
                f"{type(self._trainer.trial).__name__}.__init__ must call context.wrap_model and "
                "context.wrap_optimizer at least once each."
            )
        self.model = context.models[0]
        self.train_dataloader = trial.build_training_data_loader()
        self.val_dataloader = trial.build_validation_data_loader()
        self._validation = Validation(trial, context, self._trainer, self.val_dataloader)
        self._feed = Feed(
            context, self._trainer, self.train_dataloader, self.val_dataloader, self.load_path
        )
        if self._validation.by_batch:
            self._feed.require_validation_batches()
        self.epoch_length = self._feed.epoch_length
        self._rng: dict[str, Any] | None = None
        self._buffers = HostBuffers()
        self._tuning = Tuning(
            context.optimizers,
            [wrapped._scheduler for wrapped in context.lr_schedulers],
            [wrapped.state_dict() for wrapped in context.lr_schedulers],
        )

        hooks = self._trainer.hooks
        self._forward_hooks = ForwardHooks(hooks, self.model)
        if not _updates.HOOKS.isdisjoint(hooks.active):
            context._updates.fire = lambda name, *args: hooks.fire(name, self.model, *args)
        self._is_watched = bool(
            _BATCH_HOOKS & hooks.active.keys() or self._forward_hooks or context.profiler
        )

    @staticmethod
    def pre_execute_hook(env: EnvContext, hvd_config: Any) -> None:
        _rng.seed_with_devices(env.trial_seed)

    @classmethod
    def from_trial(cls, trial_inst: Any, *args: Any, **kwargs: Any) -> "PyTorchTrialController":
        return cls(trial_inst, *args, **kwargs)

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            if self.context.profiler is not None:
                stack.enter_context(self.context.profiler)
            super().run()

    def train_for_step(self, step_id: int, num_batches: int) -> workload.Response:
        context = self.context
        self._rewind_rng()
        context.reset_reducers()
        for model in context.models:
            model.train()
        metrics, times = self._train_batches(num_batches)
        self._rng = _rng.capture(context.device)

        per_rank = context.distributed.gather(metrics.fetch())
        reduced = context.reduce_metrics(for_training=True)
        if per_rank is None:
            return workload.Skipped()
        counted = per_rank if context._averages_training_metrics else per_rank[:1]
        answer = util.make_metrics(None, average_over_ranks(counted))
        answer["avg_metrics"] |= {name: on_host(value) for name, value in reduced.items()}
        return util.wrap_metrics({**answer, "batch_times": times}, context.get_stop_requested())

    def _train_batches(self, count: int) -> tuple[BatchMetrics, list[float]]:
        """The hot loop: whatever it needs is looked up once, before it."""
        context, trainer, phase = self.context, self._trainer, self.context._phase
        epoch_length = context._epoch_len = self.epoch_length or sys.maxsize
        batches, train_batch = self._feed.training_batches(), self.trial.train_batch
        schedulers, finish_batch = context.lr_schedulers, context._updates.finish_batch
        is_watched, now = self._is_watched, time.time
        metrics, times = BatchMetrics("train_batch"), []
        for batch_idx in range(trainer.global_step, trainer.global_step + count):
            phase.batch_idx = batch_idx
            batch = self._watched_start(batches) if is_watched else next(batches)
            outputs = train_batch(
                batch=batch, epoch_idx=batch_idx // epoch_length, batch_idx=batch_idx
            )
            if isinstance(outputs, torch.Tensor):
                outputs = {"loss": outputs}
            metrics.add(outputs)
            finish_batch(batch_idx + 1, schedulers, epoch_length)
            trainer.global_step = batch_idx + 1
            times.append(now())
            if is_watched:
                self._watched_end(batch, outputs)
        return metrics, times

    def _watched_start(self, batches: Iterator[Any]) -> Any:
        context, fire = self.context, self._trainer.hooks.fire
        if context.is_epoch_start():
            fire("on_train_epoch_start", self.model, context.current_train_epoch())
        batch = next(batches)
        fire("on_train_batch_start", self.model, batch, self._index_in_segment())
        fire("on_train_step_start", self.model, batch)
        self._forward_hooks.begin(batch)
        return batch

    def _watched_end(self, batch: Any, outputs: Any) -> None:
        context, fire = self.context, self._trainer.hooks.fire
        self._forward_hooks.end()
        fire("on_train_step_end", self.model, outputs, batch)
        fire("on_train_batch_end", self.model, outputs, batch, self._index_in_segment())
        if context.is_epoch_end():
            fire("on_train_epoch_end", self.model, context.current_train_epoch())
        if context.profiler is not None:
            context.profiler.step()

    def _index_in_segment(self) -> int:
        return self.context.current_train_batch() - self._trainer.loop.start_step

    def compute_validation_metrics(self, step_id: int) -> workload.Response:
        self._rewind_rng()
        metrics = self._validation.run(self._feed.validation_batches)
        if not self.is_chief:
            return workload.Skipped()
        return util.wrap_metrics({"validation_metrics": metrics}, self.context.get_stop_requested())

    def save(self, path: Path) -> workload.Response:
        context = self.context
        own = {
            "rng_state": _rng.storable(self._rewind_rng()),
            "gradients": _state.gradients(context),
            "data": self._feed.state(),
        }
        if not self.is_chief:
            context.distributed.gather(self._buffers.copy(own))
            return workload.Skipped()
        ranks = context.distributed.gather(own)
        state = _state.shared_state(context)
        state["rng_state"] = own["rng_state"]
        state[_state.EXACT_KEY] = {
            "data_seed": self._feed.seed,
            "ranks": ranks,
            "epoch_length": self._feed.epoch_length,
            "built_with": self._tuning.settings,
        }
        self._trainer.hooks.save_into(state)

        answer: dict[str, Any] = {"framework": f"torch-{torch.__version__}", "format": "pickle"}
        is_large = sum(tensor.nbytes for tensor in tensors_in(state)) >= BACKGROUND_BYTES
        if is_large and not self._trainer.hooks.need_finished_checkpoints:
            aside = self._buffers.copy(state)
            return {**answer, "write": lambda: self._write(aside, path)}
        self._write(state, path)
        return answer

    def _write(self, state: dict[str, Any], path: Path) -> None:
        # Through a file object, a full disk is reported as that and not as a stream error.
        with (path / _state.STATE_FILE).open("wb") as file:
            torch.save(state, file)
        more = {"is_trainer": True} if self.context._is_trainer else {}
        trial_class = type(self._trainer.trial)
        _load_data.write(path, self.context, trial_class, trial_type="PyTorchTrial", **more)

    def load(self, path: Path) -> None:
        context, trainer = self.context, self._trainer
        state = _legacy.read_state(path)
        trainer.hooks.fire("preprocess_checkpoint", state)
        _state.load_shared_state(context, self._retuned(_legacy.upgraded(state, context.models)))
        if trainer._is_resuming:
            self._resume(state)
        trainer.hooks.load_from(state)

    def _retuned(self, state: dict[str, Any]) -> dict[str, Any]:
        """Only a fork, a continued trial or a warm start can have been given other settings."""
        is_continued = self.context._core._link.spec.is_continued
        if self._trainer._is_resuming and not is_continued:
            return state
        then = state.get(_state.EXACT_KEY, {}).get("built_with")
        optimizers = state.get("optimizers_state_dict") or []
        if not (changed := ", ".join(self._tuning.changes(optimizers, then))):
            return state
        if is_continued and then is not None:
            keys = ("optimizers_state_dict", "lr_schedulers_state_dict")
            retuned = self._tuning.retuned(optimizers, state[keys[1]], then)
            state = {**state, **dict(zip(keys, retuned, strict=True))}
            if self.is_chief:
                logger.info("The trial's new %s replaces the checkpoint's.", changed)
        elif self.is_chief:
            logger.warning("The checkpoint's %s replaces what the trial was built with.", changed)
        return state

    def _resume(self, state: dict[str, Any]) -> None:
        context, ranks = self.context, self.context.distributed
        if self._trainer.global_step:
            context._phase.batch_idx = self._trainer.global_step - 1
            context._epoch_len = self.epoch_length or sys.maxsize
        exact = state.get(_state.EXACT_KEY)
        if exact is None:
            self._rng = state.get("rng_state")
            self._warn_inexact("The checkpoint does not say where in its data the trial was")
            return
        saved = exact["ranks"]
        own = saved[ranks.rank % len(saved)]
        self._rng = own["rng_state"]
        if len(saved) == ranks.size:
            _state.load_gradients(context, own["gradients"])
            self._feed.resume(exact["data_seed"], own["data"])
            length = self._feed.epoch_length
            if (was := exact.get("epoch_length", length)) != length:
                self._warn_inexact(f"An epoch had {was} batches, and now it has {length}")
        else:
            _state.load_gradients(context, _state.mean_gradients(saved))
            self._feed.resume(exact["data_seed"], None)
            self._warn_inexact(
                f"The checkpoint is from {len(saved)} ranks, and now there are {ranks.size}"
            )

    def _warn_inexact(self, reason: str) -> None:
        if self.is_chief:
            logger.warning("%s, so this resume is not exact.", reason)

    def _rewind_rng(self) -> dict[str, Any]:
        if self._rng is None:
            self._rng = _rng.capture(self.context.device)
        _rng.restore(self._rng, self.context.device)
        return self._rng

    def _close(self) -> None:
        self._feed.close()
        if self.context._writer is not None:
            self.context._writer.close()

    @classmethod
    @contextlib.contextmanager
    def _process_group(cls) -> Iterator[core.DistributedContext]:
        with launched_ranks() as ranks:
            yield ranks or core.DistributedContext.alone()

    def _validating(self) -> contextlib.AbstractContextManager[None]:
        return self._validation.mode()

    @classmethod
    def _read_position(cls, load_path: Path) -> Position | None:
        return Position.read(load_path) or _legacy.read_position(load_path)

    def _restore(self, trainer: Trainer, load_path: Path) -> None:
        self.load(load_path)

    def _save_callbacks(self, trainer: Trainer, path: Path) -> None:
        """They are in the state file, where Determined keeps them."""

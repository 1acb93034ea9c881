"""Carry out workloads for a `PyTorchTrial`."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from undeterred import core, util, workload
from undeterred.core._retuning import Tuning, with_own_settings
from undeterred.errors import InvalidExperimentException
from undeterred.harness import CallbackTrialController, EnvContext, Trainer, _load_data
from undeterred.harness._found_arrays import size_of
from undeterred.harness._found_state import Restored
from undeterred.harness._position import Position
from undeterred.pytorch import _found, _legacy, _rng, _state, _updates
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._data import is_indexed
from undeterred.pytorch._feed import Feed
from undeterred.pytorch._forward_hooks import ForwardHooks
from undeterred.pytorch._host_buffers import HostBuffers, tensors_in
from undeterred.pytorch._metrics import BatchMetrics, average_over_ranks, on_host
from undeterred.pytorch._parallel import launched_ranks, refuse_sharded
from undeterred.pytorch._streams import TrainingStream
from undeterred.pytorch._validation import Validation
from undeterred.tracking import Run

logger = logging.getLogger("undeterred.pytorch")

# A smaller checkpoint is written at once: that takes about as long as setting it aside would.
BACKGROUND_BYTES = 4 * 2**20

_BATCH_HOOKS = frozenset(
    f"on_train_{unit}_{end}" for unit in ("batch", "step") for end in ("start", "end")
)


@dataclass(frozen=True)
class _Resumed:
    """A rank's entry in the file of found state, or as much of one as an older checkpoint has."""

    saved: dict[str, Any]
    changes: Restored | None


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
        refuse_sharded(context.models)
        self.model = context.models[0]
        self.train_dataloader = trial.build_training_data_loader()
        self.val_dataloader = trial.build_validation_data_loader()
        self._validation = Validation(trial, context, self._trainer, self.val_dataloader)
        loaders = self.train_dataloader, self.val_dataloader
        self._feed = Feed(context, self._trainer, *loaders)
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
        self._found = _found.FoundState(
            context, self._trainer, *loaders, user_skips=self._feed.user_skips
        )
        # What a resume has yet to restore, once the start-up hooks have run.
        self._resumed: _Resumed | None = None
        self._has_trained = False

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
        metrics = BatchMetrics("train_batch")
        times: list[float] = []
        self._train_until(self._trainer.global_step + num_batches, metrics, times)
        self._rng = _rng.capture(context.device)

        per_rank = context.distributed.gather(metrics.fetch())
        reduced = context.reduce_metrics(for_training=True)
        if per_rank is None:
            return {"batches": len(times)}
        counted = per_rank if context._averages_training_metrics else per_rank[:1]
        answer = util.make_metrics(None, average_over_ranks(counted))
        answer["avg_metrics"] |= {name: on_host(value) for name, value in reduced.items()}
        response = util.wrap_metrics({**answer, "batch_times": times}, context.get_stop_requested())
        return {**response, "batches": len(times)}

    @functools.cached_property
    def _stream(self) -> TrainingStream:
        """Made on first use, as a resume brings the data's seed."""
        return self._feed.training_stream(self._found.data)

    def _train_until(self, end: int, metrics: BatchMetrics, times: list[float]) -> None:
        """Train an epoch's worth at a time. It ends early if an epoch has a new length."""
        context, trainer = self.context, self._trainer
        self._tell_context_of_epochs()
        while (step := trainer.global_step) < end:
            context._phase.batch_idx = step
            if context.is_epoch_start() and self._begin_epoch(step):
                end = step + 1
            self._train_batches(min(end, self._epoch_end(step)), metrics, times)
            if context.is_epoch_end():
                self._stream.end_epoch()
                trainer.hooks.fire("on_train_epoch_end", self.model, context.current_train_epoch())

    def _begin_epoch(self, step: int) -> bool:
        """Fire the epoch's hooks, then measure it. Return whether its length is a new one."""
        epoch = self.context.current_train_epoch()
        self._trainer.hooks.fire("on_train_epoch_start", self.model, epoch)
        length, is_changed = self._feed.measure(self._stream.change.stop())
        if is_resized := length is not None and length != self.epoch_length:
            assert length is not None
            self.epoch_length, self.epoch_offset = length, step - epoch * length
            self._tell_context_of_epochs()
        self._stream.begin_epoch(step, self._epoch_end(step), is_changed or is_resized)
        return is_resized

    def _tell_context_of_epochs(self) -> None:
        self.context._epoch_len = self.epoch_length or sys.maxsize
        self.context._epoch_offset = self.epoch_offset

    def _epoch_end(self, batch_idx: int) -> int:
        if self.epoch_length is None:
            return sys.maxsize
        return batch_idx + self.epoch_length - (batch_idx - self.epoch_offset) % self.epoch_length

    def _train_batches(self, end: int, metrics: BatchMetrics, times: list[float]) -> None:
        """The hot loop, within one epoch: whatever it needs is looked up once, before it."""
        context, trainer, phase = self.context, self._trainer, self.context._phase
        epoch_idx, length, offset = (
            context.current_train_epoch(),
            context._epoch_len,
            self.epoch_offset,
        )
        batches = self._stream.batches
        train_batch = self.trial.train_batch if self._has_trained else self._first_train_batch
        schedulers, finish_batch = context.lr_schedulers, context._updates.finish_batch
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
            return self.trial.train_batch(**arguments)
        self._has_trained = True
        with self._found.finder.first_training_batch():
            return self.trial.train_batch(**arguments)

    def _watched_start(self, batches: Iterator[Any]) -> Any:
        batch, fire = next(batches), self._trainer.hooks.fire
        fire("on_train_batch_start", self.model, batch, self._index_in_segment())
        fire("on_train_step_start", self.model, batch)
        self._forward_hooks.begin(batch)
        return batch

    def _watched_end(self, batch: Any, outputs: Any) -> None:
        context, fire = self.context, self._trainer.hooks.fire
        self._forward_hooks.end()
        fire("on_train_step_end", self.model, outputs, batch)
        fire("on_train_batch_end", self.model, outputs, batch, self._index_in_segment())
        if context.profiler is not None:
            context.profiler.step()

    def _index_in_segment(self) -> int:
        return self.context.current_train_batch() - self._trainer.loop.start_step

    def compute_validation_metrics(self, step_id: int) -> workload.Response:
        self._rewind_rng()
        metrics = self._validation.run(self._feed.validation_batches, self._found.finder.first_call)
        if not self.is_chief:
            return workload.Skipped()
        return util.wrap_metrics({"validation_metrics": metrics}, self.context.get_stop_requested())

    def save(self, path: Path) -> workload.Response:
        context = self.context
        refuse_sharded(context.models)
        own = {
            "rng_state": _rng.storable(self._rewind_rng()),
            "gradients": _state.gradients(context),
        }
        found, data = self._found.capture(self._stream.replayed), self._data_state()
        if not self.is_chief:
            own, found = self._buffers.copy((own, found))
            context.distributed.gather((own, {"found": found, **data}))
            return workload.Skipped()
        _, *others = context.distributed.gather(None)
        state = _state.shared_state(context)
        state["rng_state"] = own["rng_state"]
        state[_state.EXACT_KEY] = {
            "data_seed": self._feed.seed,
            "ranks": [own, *(other for other, _ in others)],
            "epoch_length": self._feed.epoch_length,
            "built_with": self._tuning.settings,
        }
        self._trainer.hooks.save_into(state)

        def write(state: dict[str, Any], found: Any) -> None:
            _found.write(path, [{"found": found, **data}, *(other for _, other in others)])
            self._write(state, path)

        answer: dict[str, Any] = {"framework": f"torch-{torch.__version__}", "format": "pickle"}
        size = sum(t.nbytes for t in tensors_in(state)) + sum(map(size_of, found["arrays"]))
        if size >= BACKGROUND_BYTES and not self._trainer.hooks.need_finished_checkpoints:
            # Some objects can be pickled and not copied. They are written at once.
            with contextlib.suppress(RuntimeError, TypeError):
                aside = self._buffers.copy((state, found))
                return {**answer, "write": lambda: write(*aside)}
        write(state, found)
        return answer

    def _data_state(self) -> dict[str, Any]:
        """The rest of a rank's entry in the file of found state. Nothing changes it later."""
        if self._resumed is not None:  # It had nothing left to train, so it never took its place.
            return {key: value for key, value in self._resumed.saved.items() if key != "found"}
        flags = self._found.finder.raised_flags()
        needs_sample = any(self.context.distributed.allgather(bool(flags)))
        return {
            "data": self._stream.state(self._trainer.global_step),
            "is_data_changed": self._stream.change.state(),
            "flags": flags,
            "sample": self._stream.sample() if needs_sample else None,
        }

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
        if trainer._is_resuming:
            self._resume(state, _found.read(path, context.distributed.rank))
        else:
            self._start_warm(_legacy.upgraded(state, context.models))
        trainer.hooks.load_from(state)

    def _start_warm(self, state: dict[str, Any]) -> None:
        """Take the weights and the optimizers' moments. Every setting is the trial's own, so its
        schedules begin at step 0."""
        context = self.context
        _state.load_models(context, state)
        saved = state.get("optimizers_state_dict") or []
        for place, optimizer in enumerate(context.optimizers):
            fits = len(saved) == len(context.optimizers)
            if fits and (warm := with_own_settings(optimizer, saved[place])) is not None:
                optimizer.load_state_dict(warm)
            elif self.is_chief:
                logger.info(
                    "The checkpoint has no state that fits this %s, so it starts afresh.",
                    type(optimizer).__name__,
                )

    def _retuned(self, state: dict[str, Any]) -> dict[str, Any]:
        """Only a fork or a continued trial can have been given other settings."""
        if not self._is_fork:
            return state
        then = state.get(_state.EXACT_KEY, {}).get("built_with")
        optimizers = state.get("optimizers_state_dict") or []
        if not (changed := ", ".join(self._tuning.changes(optimizers, then))):
            return state
        if then is not None:
            keys = ("optimizers_state_dict", "lr_schedulers_state_dict")
            retuned = self._tuning.retuned(optimizers, state[keys[1]], then)
            state = {**state, **dict(zip(keys, retuned, strict=True))}
            if self.is_chief:
                logger.info("The trial's new %s replaces the checkpoint's.", changed)
        elif self.is_chief:
            logger.warning("The checkpoint's %s replaces what the trial was built with.", changed)
        return state

    @property
    def _is_fork(self) -> bool:
        return self.context._core._link.spec.is_continued

    def _resume(self, state: dict[str, Any], saved: dict[str, Any] | None) -> None:
        context, ranks = self.context, self.context.distributed
        changes = self._found.finder.read(saved["found"], is_fork=self._is_fork) if saved else None
        if changes is not None:
            self._found.restore_structure(changes)
        _state.load_shared_state(context, self._retuned(_legacy.upgraded(state, context.models)))
        self._tell_context_of_epochs()
        if self._trainer.global_step:
            context._phase.batch_idx = self._trainer.global_step - 1
        exact = state.get(_state.EXACT_KEY)
        if exact is None:
            self._rng, self._resumed = state.get("rng_state"), _Resumed({}, None)
            self._warn_inexact("The checkpoint does not say where in its data the trial was")
            return
        of_ranks, length = exact["ranks"], self._feed.epoch_length
        own = of_ranks[ranks.rank % len(of_ranks)]
        self._rng, self._feed.seed = own["rng_state"], exact["data_seed"]
        saved = saved or {"data": own.get("data")}
        if len(of_ranks) != ranks.size:
            _state.load_gradients(context, _state.mean_gradients(of_ranks))
            saved["data"] = None
            self._warn_inexact(
                f"The checkpoint is from {len(of_ranks)} ranks, and now there are {ranks.size}"
            )
        else:
            _state.load_gradients(context, own["gradients"])
            if (was := exact.get("epoch_length", length)) != length:
                saved["data"] = None if is_indexed(self.train_dataloader) else saved["data"]
                self._warn_inexact(f"An epoch had {was} batches, and now it has {length}")
        self._resumed = _Resumed(saved, changes)

    def _after_fit_start(self) -> None:
        """The found state comes after the start-up hooks, which would reset it."""
        self._found.finder.note_changes()
        if self._resumed is None:
            return
        if self._resumed.saved.get("sample"):
            self._set_up_again(self._resumed.saved)
        saved, changes, step = self._resumed.saved, self._resumed.changes, self._trainer.global_step
        if has_more := step < self._trainer.loop.max_steps:
            with self._found.data.replaying(saved.get("found"), self._is_fork):
                self._stream.resume(
                    step, self._epoch_end(step - 1) if step else 0, saved.get("data")
                )
            if step and self._stream.resumes_by and self.is_chief:
                logger.info(
                    "The training data finds its place again by %s.", self._stream.resumes_by
                )
        if changes is not None:
            self._found.restore_the_rest(changes)
        if has_more:
            self._stream.change.resume(saved.get("is_data_changed"))
            self._resumed = None

    def _set_up_again(self, saved: dict[str, Any]) -> None:
        """Run the first batch once more, and load the checkpoint over what that changed.

        A flag that the first batch raised may stand for a download, which a new machine needs
        again, or for weights scaled to that batch, which must not be. Nothing tells which, and
        this is right for both.
        """
        context, hooks = self.context, self._trainer.hooks
        if self.is_chief:
            logger.info("The first batch runs once more, to redo its set-up, and is then undone.")
        self._found.finder.lower(saved["flags"])
        context._phase.batch_idx, context._epoch_offset = 0, 0
        fire, context._updates.fire = context._updates.fire, None
        with _unrecorded(context.run):
            hooks.fire("on_train_epoch_start", self.model, 0)
            batch = self._stream.load_sample(saved["sample"])
            self._first_train_batch(batch=batch, epoch_idx=0, batch_idx=0)
        context._updates.finish_batch(1, (), context._epoch_len, 0)
        context._updates.fire = fire
        assert self.load_path is not None
        self.load(self.load_path)

    def _warn_inexact(self, reason: str) -> None:
        if self.is_chief:
            logger.warning("%s, so this resume is not exact.", reason)

    def _rewind_rng(self) -> dict[str, Any]:
        if self._rng is None:
            self._rng = _rng.capture(self.context.device)
        _rng.restore(self._rng, self.context.device)
        return self._rng

    def _close(self) -> None:
        self._stream.close()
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


@contextlib.contextmanager
def _unrecorded(run: Run) -> Iterator[None]:
    """Make a run that the trial holds behave as another rank's does, which records nothing."""
    own = dict(vars(run))
    vars(run).update(vars(Run(run.id, None)))
    try:
        yield
    finally:
        vars(run).update(own)

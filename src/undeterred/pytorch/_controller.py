"""Carry out workloads for a `PyTorchTrial`."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from undeterred import core, util, workload
from undeterred.errors import InvalidExperimentException
from undeterred.harness import CallbackTrialController, EnvContext, Trainer, load_data
from undeterred.harness.arrays import size_of
from undeterred.harness.lifecycle import Lifecycle
from undeterred.harness.position import Position
from undeterred.harness.registration import stock_in
from undeterred.pytorch import _found, _legacy, _rng, _state
from undeterred.pytorch._context import PyTorchTrialContext, torch_state_of
from undeterred.pytorch._feed import Feed
from undeterred.pytorch._host_buffers import HostBuffers, tensors_in
from undeterred.pytorch._metrics import average_over_ranks, on_host
from undeterred.pytorch._parallel import is_sharded, launched_ranks, refuse_sharded
from undeterred.pytorch._resume import Resume
from undeterred.pytorch._settings import Settings
from undeterred.pytorch._training import Training
from undeterred.pytorch._validation import Validation

# A smaller checkpoint is written at once: that takes about as long as setting it aside would.
BACKGROUND_BYTES = 4 * 2**20


class PyTorchTrialController(CallbackTrialController, Lifecycle):
    """Carries out the workloads of a `PyTorchTrial`.

    Every workload starts from the random state that the last training batch left, so nothing that
    happens between two batches can change what the next one draws.
    """

    context: PyTorchTrialContext

    unfired_hooks = frozenset()

    def __init__(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        context = self.context
        self._trainer: Trainer = self.env.trainer
        self._context_state = torch_state_of(context)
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
        self._settings = Settings(context)
        self._found = _found.FoundState(
            context, self._trainer, *loaders, user_skips=self._feed.user_skips
        )
        parts = (context, self._trainer, self._feed, self._found)
        self._training = Training(trial, *parts)
        self._resume = Resume(*parts, self._training, self._validation, self._settings)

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
        metrics, times = self._training.run(num_batches)
        self._rng = _rng.capture(context.device)

        per_rank = context.distributed.gather(metrics.fetch())
        reduced = context.reduce_metrics(for_training=True)
        if per_rank is None:
            return {"batches": len(times)}
        is_averaged = self._context_state.optimizations.get("average_training_metrics", True)
        counted = per_rank if is_averaged else per_rank[:1]
        answer = util.make_metrics(None, average_over_ranks(counted))
        answer["avg_metrics"] |= {name: on_host(value) for name, value in reduced.items()}
        return {
            "metrics": {**answer, "batch_times": times},
            "stop_requested": context.get_stop_requested(),
            "batches": len(times),
        }

    def compute_validation_metrics(self, step_id: int) -> workload.Response:
        self._rewind_rng()
        metrics = self._validation.run(
            self._feed.validation_batches, self._found.first_validation_call
        )
        if not self.is_chief:
            return workload.Skipped()
        return util.wrap_metrics({"validation_metrics": metrics}, self.context.get_stop_requested())

    def save(self, path: Path) -> workload.Response:
        context = self.context
        own = {
            "rng_state": _rng.storable(self._rewind_rng()),
            "gradients": _state.gradients(context),
        }
        found, data = self._found.capture(self._training.stream.replayed), self._resume.entry()
        if not self.is_chief:
            own, found = self._buffers.copy((own, found))
            context.distributed.gather((own, {"found": found, **data}))
            return workload.Skipped()
        _, *others = context.distributed.gather(None) or []
        state = _state.shared_state(context)
        if any(is_sharded(saved.values()) for saved in state["models_state_dict"]):
            refuse_sharded(context.models)
        state["rng_state"] = own["rng_state"]
        state[_state.EXACT_KEY] = {
            "data_seed": self._feed.seed,
            "ranks": [own, *(other for other, _ in others)],
            "epoch_length": self._feed.epoch_length,
            **self._settings.described,
        }
        self._trainer.hooks.save_into(state)

        def write(state: dict[str, Any], found: Any, sample: Any) -> None:
            entry = {"found": found, **data, "sample": sample}
            _found.write(path, [entry, *(other for _, other in others)])
            self._write(state, path)

        answer: dict[str, Any] = {"framework": f"torch-{torch.__version__}", "format": "pickle"}
        size = sum(t.nbytes for t in tensors_in(state)) + sum(map(size_of, found["arrays"]))
        if size >= BACKGROUND_BYTES and not self._trainer.hooks.need_finished_checkpoints:
            # Some objects can be pickled and not copied. They are written at once.
            with contextlib.suppress(RuntimeError, TypeError):
                aside = self._buffers.copy((state, found, data["sample"]))
                if self._buffers.is_plain:
                    return {**answer, "write": lambda: write(*aside)}
        write(state, found, data["sample"])
        return answer

    def _write(self, state: dict[str, Any], path: Path) -> None:
        # Through a file object, a full disk is reported as that and not as a stream error.
        with (path / _state.STATE_FILE).open("wb") as file:
            torch.save(state, file)
        more = {"is_trainer": True} if self._context_state.is_trainer else {}
        trial_class = type(self._trainer.trial)
        load_data.write(path, self.context, trial_class, trial_type="PyTorchTrial", **more)

    def load(self, path: Path) -> None:
        trainer, state = self._trainer, _legacy.read_state(path)
        trainer.hooks.fire("preprocess_checkpoint", state)
        if self._context_state.is_resuming:
            self._rng = self._resume.load(path, state)
        else:
            self._settings.start_warm(_legacy.upgraded(state, self.context.models))
        trainer.hooks.load_from(state)

    def after_fit_start(self) -> None:
        self._found.finder.note_changes()
        if self.load_path is not None and self._resume.set_up_again():
            self.load(self.load_path)
        self._resume.finish()

    def _rewind_rng(self) -> dict[str, Any]:
        if self._rng is None:
            self._rng = _rng.capture(self.context.device)
        _rng.restore(self._rng, self.context.device)
        return self._rng

    def _close(self) -> None:
        self._training.stream.close()
        if self._context_state.writer is not None:
            self._context_state.writer.close()

    @classmethod
    @contextlib.contextmanager
    def process_group(cls) -> Iterator[core.DistributedContext]:
        with launched_ranks() as ranks:
            yield ranks or core.DistributedContext.alone()

    @classmethod
    def stock_callbacks(cls) -> Mapping[str, type]:
        from undeterred.pytorch import callbacks

        return stock_in(callbacks)

    def validating(self) -> contextlib.AbstractContextManager[None]:
        return self._validation.mode()

    @classmethod
    def read_position(cls, load_path: Path) -> Position | None:
        return Position.read(load_path) or _legacy.read_position(load_path)

    def restore(self, trainer: Trainer, load_path: Path) -> None:
        self.load(load_path)

    def save_callbacks(self, trainer: Trainer, path: Path) -> None:
        """Do nothing: `save` has put their state in the state file, where Determined keeps it."""

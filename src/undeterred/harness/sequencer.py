"""The one place that decides what a trial does next."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from undeterred._version import __version__
from undeterred.errors import InternalException
from undeterred.harness.context import state_of
from undeterred.harness.folders import Executors
from undeterred.harness.lifecycle import Lifecycle
from undeterred.harness.plan import Cadence, Plan, TrainingLoop, TrainUnit, batch_size_in, segment
from undeterred.harness.position import Position
from undeterred.harness.reports import SearchMetric, report_training
from undeterred.harness.saver import Saver
from undeterred.harness.trainer import Trainer
from undeterred.storage import code_copies
from undeterred.workload import Args, Response, ResponseFunc, Skipped, Workload

_Result = TypeVar("_Result")
_Orders = Generator[tuple[Workload, Args, ResponseFunc], None, _Result]
_Kind = Workload.Kind


class Sequencer:
    """Yields workloads and acts on their answers. Every rank runs one, and all decide alike.

    Nothing happens until the first workload is asked for, by when the controller exists.
    """

    def __init__(
        self, trainer: Trainer, plan: Plan, position: Position, load_path: Path | None
    ) -> None:
        self._trainer = trainer
        self._plan = plan
        self._position = position
        self._load_path = load_path
        self._core = state_of(trainer.context).core_context
        self._attempt = state_of(trainer.context).attempt
        self._ranks = self._core.distributed
        self._is_chief = self._ranks.rank == 0
        self._fire = trainer.hooks.fire
        self._metric = SearchMetric(self._core)
        self._saver = Saver(self._attempt.link)
        self._executors = Executors(trainer.artifact_dir, self._ranks)
        self._preempted = False
        self.is_terminating = False
        self.workloads = self._sequence()

    def abort(self, error: BaseException) -> None:
        """Unwind the open phases with an error that the controller raised."""
        if inspect.getgeneratorstate(self.workloads) == inspect.GEN_CLOSED:
            return
        try:
            self.workloads.throw(error)
        except BaseException as raised:
            if raised is not error:
                raise

    def _sequence(self) -> _Orders[None]:
        self._measure()
        controller = self._trainer.controller
        self._lifecycle = controller if isinstance(controller, Lifecycle) else Lifecycle()
        loaders = (controller.train_dataloader, controller.val_dataloader)
        loop = self._trainer.loop = self._loop_until(self._last_step)
        with contextlib.closing(self._saver), self._phase("fit", *loaders, loop):
            if self._load_path is not None:
                self._fire("on_before_load_checkpoint", self._load_path)
                self._lifecycle.restore(self._trainer, self._load_path)
            self._fire("on_fit_start", *loaders, loop)
            self._lifecycle.after_fit_start()
            yield from self._fit()
            self._saver.wait()
            self._fire("on_fit_end", loop)
        if self._preempted and not self._position.stop_requested and self._is_chief:
            self._core.preempt.acknowledge_preemption_signal()
        # A controller need not come back from this one, so nothing may follow it.
        self.is_terminating = True
        yield self._workload(_Kind.TERMINATE), [], _Answer(_Kind.TERMINATE)

    def _fit(self) -> _Orders[None]:
        if not self._attempt.spec.test_mode:  # That asks scripts to stop as soon as they can.
            self._agree_on_stopping(Skipped())
        if self._preempted:
            return
        # An attempt may have been paused between a report and the validation that was due.
        yield from self._validate_if_due()
        while self._step < self._last_step and not self._is_stopping:
            yield from self._train_segment()
            yield from self._validate_if_due()
            if self._step in self._checkpoints:
                yield from self._checkpoint()
        yield from self._checkpoint()

    def _train_segment(self) -> _Orders[None]:
        controller, index = self._trainer.controller, self._position.segments
        start, end = self._step, self._next_validation(self._step)
        loop = self._trainer.loop = self._loop_until(end)
        self._trainer.executor = self._executors.begin(loop)
        with self._phase("train", controller.train_dataloader, loop, index):
            self._fire("on_train_start", controller.model, controller.train_dataloader, loop, index)
            while self._step < end and not self._is_stopping:
                boundary = self._checkpoints.next_after(self._step, end)
                yield from self._train(self._reports.next_after(self._step, boundary) - self._step)
                if self._follow_epoch_length():
                    end = self._next_validation(self._step - 1)
                    loop = self._trainer.loop = self._loop_until(end, start)
                if self._step < end and self._step in self._checkpoints:
                    yield from self._checkpoint()
            self._position.segments += self._step == end
            self._fire("on_train_end", controller.model, loop, index)

    def _next_validation(self, step: int) -> int:
        return min(due.next_after(step, self._last_step) for due in self._validations)

    def _follow_epoch_length(self) -> bool:
        """Plan again if the data has grown or shrunk, and return whether it has."""
        controller, position = self._trainer.controller, self._position
        epochs = controller.epoch_length, controller.epoch_offset
        if epochs == self._planned_epochs:
            return False
        position.epoch_length, position.epoch_offset = epochs
        self._measure()
        return True

    def _train(self, batches: int) -> _Orders[None]:
        position, started = self._position, time.time()
        position.step_id += 1
        response = yield from self._ask(_Kind.RUN_STEP, batches=batches)
        controller = self._trainer.controller
        if not isinstance(response, Skipped):
            batches = response.get("batches", batches)
        position.batches_trained += batches
        if controller.epoch_length:
            position.epochs_trained = (
                self._step - controller.epoch_offset
            ) // controller.epoch_length
        self._trainer.global_step = self._step
        metrics = self._metrics_in(response, "avg_metrics")
        if metrics is not None:
            metrics["avg_metrics"] = self._with_counts(metrics["avg_metrics"])
            report_training(self._attempt, self._step, started, metrics)
        if self._is_chief:
            self._core.train.report_progress(min(self._step / self._last_step, 1.0))
        if "on_train_metrics" in self._trainer.hooks.active and (
            metrics := self._ranks.broadcast(metrics)
        ):
            self._fire("on_train_metrics", metrics["avg_metrics"], metrics.get("batch_metrics", []))
        self._agree_on_stopping(response)

    def _validate_if_due(self) -> _Orders[None]:
        if self._step == 0:
            is_due = self._plan.initial_validation
        else:
            is_due = self._step >= self._last_step or any(
                self._step in due for due in self._validations
            )
        if not is_due or self._position.last_val == self._step or self._is_stopping:
            return
        if (yield from self._validate()):
            yield from self._checkpoint()

    def _validate(self) -> _Orders[bool]:
        """Return whether the checkpoint policy wants a checkpoint now."""
        controller, loop = self._trainer.controller, self._trainer.validation_loop
        self._trainer.executor = self._executors.begin(loop)
        with self._lifecycle.validating(), contextlib.ExitStack() as stack:
            self._fire("on_enter_validate_all", stack, [controller.val_dataloader], loop, None)
            response, wanted = yield from self._validate_loader()
            segments = self._position.segments
            is_last = self._step >= self._last_step
            self._fire("run_validation", segments - 1 if segments else None, is_last)
        self._agree_on_stopping(response)
        return bool(self._ranks.broadcast(wanted))

    def _validate_loader(self) -> _Orders[tuple[Response, bool]]:
        controller, loop = self._trainer.controller, self._trainer.validation_loop
        wanted = self._plan.checkpoint_policy == "all"
        with self._phase("validate", controller.val_dataloader, loop):
            self._fire("on_validate_start", controller.model, controller.val_dataloader, loop)
            response = yield from self._ask(_Kind.COMPUTE_VALIDATION_METRICS)
            answer = self._ranks.broadcast(self._metrics_in(response, "validation_metrics"))
            if answer is not None:
                metrics = dict(answer["validation_metrics"])
                self._fire("on_validate_metrics", metrics)
                if self._is_chief:
                    value = self._metric.read(metrics)
                    # The last step is saved in any case, so there is no need to ask.
                    if self._plan.checkpoint_policy == "best" and self._step < self._last_step:
                        wanted = self._metric.beats_best(value)
                    self._core.train.report_validation_metrics(
                        self._step, self._with_counts(metrics)
                    )
            self._position.last_val = self._step
            self._fire("on_validate_end", controller.model, loop)
        return response, wanted

    def _checkpoint(self) -> _Orders[None]:
        if self._position.last_ckpt == self._step:
            return
        self._position.last_ckpt = self._step
        self._core.run.flush()  # A checkpoint must not outrun its curve.
        folder = self._ranks.broadcast(self._saver.begin() if self._is_chief else None)
        with self._saver.abandoning_on_error(folder):
            response = yield from self._ask(_Kind.CHECKPOINT_MODEL, [folder])
            self._ranks.gather(None)  # Other ranks may have written files too.
            stored = self._is_chief and self._store(folder, response)
        if "on_checkpoint_stored" in self._trainer.hooks.active and self._ranks.broadcast(stored):
            self._fire("on_checkpoint_stored", folder.name)
        self._agree_on_stopping(response)

    def _store(self, folder: Path, response: Response) -> bool:
        """Finish a checkpoint. An answer's `write` completes its files, perhaps beside training."""
        if isinstance(response, Skipped):
            self._saver.abandon(folder)
            return False
        self._lifecycle.save_callbacks(self._trainer, folder)
        position, deferred = dataclasses.replace(self._position), response.get("write")

        def write() -> None:
            if deferred is not None:
                deferred()
            position.write(folder)
            if "on_after_save_checkpoint" in self._trainer.hooks.active:
                code_copies.unshare(folder / code_copies.CODE_FOLDER)
            self._fire("on_after_save_checkpoint", folder)

        metadata = {"determined_version": __version__, "steps_completed": self._step}
        metadata |= {key: response[key] for key in ("framework", "format") if key in response}
        awaited = self._trainer.hooks.need_finished_checkpoints
        self._saver.finish(folder, metadata, write, in_background=bool(deferred) and not awaited)
        return True

    def _agree_on_stopping(self, response: Response) -> None:
        self._saver.poll()
        answered = not isinstance(response, Skipped) and bool(response.get("stop_requested"))
        if any(self._ranks.allgather(answered or self._trainer.context.get_stop_requested())):
            self._position.stop_requested = True
        # With training done, finishing is no slower than pausing.
        if self._step < self._last_step and not self._preempted:
            self._preempted = self._core.preempt.should_preempt(auto_ack=False)

    def _ask(self, kind: _Kind, args: Args | None = None, batches: int = 0) -> _Orders[Response]:
        answer = _Answer(kind)
        yield self._workload(kind, batches), args or [], answer
        return answer.get()

    def _workload(self, kind: _Kind, batches: int = 0) -> Workload:
        spec = self._attempt.spec
        step_id = self._position.step_id
        return Workload(kind, spec.experiment_id, spec.trial_id, step_id, batches, self._step)

    def _metrics_in(self, response: Response, key: str) -> dict[str, Any] | None:
        if not self._is_chief or isinstance(response, Skipped):
            return None
        metrics = response.get("metrics")
        if not isinstance(metrics, Mapping) or key not in metrics:
            raise InternalException(f'The answer must look like {{"metrics": {{"{key}": ...}}}}.')
        return dict(metrics)

    def _with_counts(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        counts = {"batches": self._step, "epochs": self._position.epochs_trained}
        spec = self._attempt.spec
        if (spec.config.get("searcher") or {}).get("time_metric") == "records":
            counts["records"] = self._step * batch_size_in(spec.hparams)
        return {**metrics, **{name: n for name, n in counts.items() if name not in metrics}}

    @contextlib.contextmanager
    def _phase(self, name: str, *args: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                self._fire(f"on_enter_{name}", stack, *args)
                yield
            except GeneratorExit:
                raise
            except BaseException as error:
                self._fire(f"on_{name}_exception", error)
                raise

    def _measure(self) -> None:
        spec, controller = self._attempt.spec, self._trainer.controller
        length = self._position.epoch_length or controller.epoch_length
        if length is None and (records := spec.config.get("records_per_epoch")):
            length = max(records // batch_size_in(spec.hparams), 1)
        offset = self._position.epoch_offset
        self._planned_epochs = controller.epoch_length, controller.epoch_offset = length, offset
        self._last_step = self._plan.last_step(length, offset)

        def cadence(unit: TrainUnit | None) -> Cadence:
            return Cadence(unit, length, self._last_step, offset)

        self._reports = cadence(self._plan.reporting_period)
        self._validations = [cadence(self._plan.validation_period), cadence(self._plan.milestones)]
        self._checkpoints = cadence(self._plan.checkpoint_period)

    def _loop_until(self, end: int, start: int | None = None) -> TrainingLoop:
        start = min(self._step, end) if start is None else start
        due = self._checkpoints.between(start, end)
        return segment(start, end, due, self._last_step, self._plan.validation_batches)

    @property
    def _step(self) -> int:
        return self._position.batches_trained

    @property
    def _is_stopping(self) -> bool:
        return self._position.stop_requested or self._preempted


class _Answer:
    """A workload's response function, which must be called exactly once."""

    def __init__(self, kind: _Kind) -> None:
        self._name = kind.name
        self._response: Response | None = None

    def __call__(self, response: Response) -> None:
        if self._response is not None:
            raise InternalException(f"The controller answered a {self._name} workload twice.")
        if not isinstance(response, Mapping | Skipped):
            raise InternalException(
                f"The answer to {self._name} must be a dict or Skipped(), not {response!r}."
            )
        self._response = response

    def get(self) -> Response:
        if self._response is None:
            raise InternalException(f"The controller did not answer a {self._name} workload.")
        return self._response

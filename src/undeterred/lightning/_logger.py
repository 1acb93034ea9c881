"""Record what Lightning's trainers log, as one trial."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from undeterred.clearml import Task
from undeterred.errors import UndeterredError
from undeterred.journal.records import TRAINING, VALIDATION
from undeterred.journal.spec import managed_spec
from undeterred.lightning import _checkpoints
from undeterred.lightning._framework import (
    BaseLogger,
    TrialStopped,
    calling_trainer,
    rank_zero_only,
)
from undeterred.tracking import Run, ranks
from undeterred.tracking.device_queue import is_on_a_device
from undeterred.tracking.run import recorder_of
from undeterred.tracking.tasks.messages import warn_once, warn_unused
from undeterred.tracking.tasks.options import Options, Switch
from undeterred.tracking.tasks.parameters import flattened, series_name
from undeterred.tracking.tasks.state import TaskState
from undeterred.tracking.values import one_number

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

_GROUPS = {"sanity_check": VALIDATION, "validate": VALIDATION, "test": "test"}

_Method = TypeVar("_Method", bound=Callable[..., None])


def _on_the_chief(method: _Method) -> _Method:
    """Like Lightning's `rank_zero_only`, which would also silence a Slurm task that is a job."""

    @functools.wraps(method)
    def guarded(self: "Logger", *args: Any, **kwargs: Any) -> None:
        if self._is_chief():
            method(self, *args, **kwargs)

    return cast(_Method, guarded)


class Logger(BaseLogger):
    """Records everything that its trainers do, as one trial.

    `project_name`, `task_name`, `task_type`, `reuse_last_task_id`, `output_uri`,
    `auto_connect_arg_parser`, `auto_connect_frameworks` and `auto_resource_monitoring` are as for
    `Task.init`.

    Args:
        log_model: Whether to copy the best and last checkpoints, which is the default with an
            `output_uri`. Otherwise they are recorded as references.
        save_dir: Takes the place of `lightning_logs` in the trainer's `default_root_dir`.
    """

    def __init__(
        self,
        project_name: str | None = None,
        task_name: str | None = None,
        task_type: str = "training",
        reuse_last_task_id: bool | str = True,
        output_uri: str | bool | None = None,
        auto_connect_arg_parser: Switch = True,
        auto_connect_frameworks: Switch = True,
        auto_resource_monitoring: Switch = True,
        *,
        log_model: bool | None = None,
        save_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if log_model not in (None, True, False):
            raise ValueError(f"log_model is True or False, not {log_model!r}.")
        self._copies_checkpoints = bool(output_uri) if log_model is None else log_model
        self._save_dir = None if save_dir is None else os.fspath(save_dir)
        self._trainer_root = os.curdir
        options = Options(
            project_name,
            task_name,
            task_type,
            reuse_last_task_id=reuse_last_task_id,
            output_uri=output_uri,
            auto_connect_arg_parser=auto_connect_arg_parser,
            auto_connect_frameworks=auto_connect_frameworks,
            auto_resource_monitoring=auto_resource_monitoring,
        )
        # Under `srun`, only a trainer knows whether this task is a rank or a job of its own.
        self._is_alone = False
        self._postponed = options if ranks.is_in_doubt() and not managed_spec() else None
        if self._postponed:
            self._own_task = TaskState.stand_in(options)
        else:  # Started now: ranks that are spawned or forked later must find a trial to share.
            self._own_task = TaskState.for_logger(options)

    @property
    def _task(self) -> TaskState:
        if self._postponed and (trainer := calling_trainer()) and trainer.is_global_zero:
            self._start_postponed()
        return self._own_task

    def _is_chief(self) -> bool:
        trainer = calling_trainer() if self._postponed else None
        is_first = trainer.is_global_zero if trainer else vars(rank_zero_only)["rank"] == 0
        if is_first:
            self._start_postponed()
        return is_first or self._is_alone

    def _start_postponed(self) -> None:
        if options := self._postponed:
            given, self._postponed = self._own_task.run.hparams, None
            self._own_task, self._is_alone = TaskState.for_logger(options), ranks.is_chief()
            self._own_task.run.log_hparams(given)

    @property
    def experiment(self) -> Task:
        """The logger's `Task`, which is safe to write through on every rank."""
        return self._task.handle(Task)

    @property
    def run(self) -> Run:
        """The task's `Run`, which is safe to write through on every rank."""
        return self._task.run

    @property
    def id(self) -> str:
        """The trial's id, as a string."""
        return self._task.id

    @property
    def name(self) -> str | None:
        """The task's name."""
        return self._task.name

    @property
    def version(self) -> str:
        """The same as `id`."""
        return self._task.id

    @property
    def save_dir(self) -> str:
        """The folder under which Lightning keeps this logger's files."""
        if trainer := calling_trainer():
            self._trainer_root = trainer.default_root_dir
        # Not a Path, which would mangle a URL.
        return self._save_dir or f"{self._trainer_root}/lightning_logs"

    @property
    def root_dir(self) -> str:
        """The same as `save_dir`."""
        return self.save_dir

    @property
    def log_dir(self) -> str:
        """The folder in which Lightning makes `checkpoints`."""
        return f"{self.save_dir}/{self.name}/{self.version}"

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Add `params` to the hyperparameters. `args` and `kwargs` have no effect."""
        unused = {"What follows the params of log_hyperparams": args or kwargs}
        warn_unused("metrics need not be declared", unused)
        if params is not None:  # On any rank, since a postponed task may yet need them.
            self.run.log_hparams(params)

    @_on_the_chief
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log the numbers in `metrics` at `step`, which defaults to the trainer's global step.

        The group is `validation` or `test` while a trainer is at that stage.
        """
        if trainer := calling_trainer():
            recorder_of(self.run).is_idle = False
        self.run.log(_numbers(metrics), _step(step), group_of(trainer))

    def log_metric(self, title: str, series: str, value: Any, step: int | None = None) -> None:
        """Log one `value` under `title` and `series`, at `step` as for `log_metrics`."""
        self.log_metrics({series_name(title, series): value}, step)

    @_on_the_chief
    def log_text(self, text: str) -> None:
        """Add the lines of `text` to the trial's log."""
        self.run.log_text(text)

    @_on_the_chief
    def log_image(self, title: str, series: str, image: Any, step: int | None = None) -> None:
        """Store an `image` under `title` and `series`, at `step` as for `log_metrics`."""
        self.run.log_image(title, series, image, _step(step))

    @_on_the_chief
    def log_artifact(
        self,
        name: str,
        artifact: Any,
        metadata: Mapping[str, Any] | None = None,
        delete_after_upload: bool = False,
    ) -> None:
        """Call `Run.log_artifact` with `name`, `artifact`, `metadata` and `delete_after_upload`."""
        self.run.log_artifact(name, artifact, metadata, delete_after_upload)

    @_on_the_chief
    def after_save_checkpoint(self, checkpoint_callback: "ModelCheckpoint") -> None:
        """Record the file that `checkpoint_callback` has saved, if it is the best or the last."""
        if trainer := calling_trainer():
            copy = self._copies_checkpoints
            _checkpoints.register(self.run, trainer, checkpoint_callback, copy=copy)

    @_on_the_chief
    def finalize(self, status: str) -> None:
        """Note the `status` of a fit, validation or test. The run stays open for the next one.

        A failure decides the final state even if the script catches it, unless a later fit works.
        """
        trainer = calling_trainer()
        error = sys.exc_info()[1]  # Lightning finalizes while it is handling the error.
        if status == "failed" and not isinstance(error, TrialStopped):
            self._task.fail_at_end(error or UndeterredError("Training failed."))
        elif trainer and trainer.state.fn == "fit":
            self._task.failure = None
        recorder_of(self.run).is_idle = self._task.belongs_to_logger
        self.run.flush()


def group_of(trainer: "Trainer | None") -> str:
    stage = trainer.state.stage if trainer else None
    return _GROUPS.get(stage.value, TRAINING) if stage else TRAINING


def _step(given: int | None) -> int | None:
    if given is None and (trainer := calling_trainer()):
        return trainer.global_step
    return given


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Other loggers of the same trainer may take text or arrays, which must not stop this one."""
    numbers = {}
    for name, value in flattened(metrics):
        try:
            numbers[name] = value if is_on_a_device(value) else one_number(name, value)
        except TypeError:
            warn_once(f"The metric {name!r} is left out, as it is not one number.")
    return numbers

"""Record what Lightning's trainers log, as one trial."""

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from undeterred.clearml._logger import series_name
from undeterred.clearml._messages import warn_once, warn_unused
from undeterred.clearml._options import Options, Switch
from undeterred.clearml._parameters import flattened
from undeterred.clearml._task import Task
from undeterred.errors import UndeterredError
from undeterred.lightning import _checkpoints
from undeterred.lightning._framework import (
    BaseLogger,
    TrialStopped,
    calling_trainer,
    rank_zero_only,
)
from undeterred.store.intake.records import TRAINING, VALIDATION
from undeterred.tracking import Run
from undeterred.tracking._device_queue import is_on_a_device
from undeterred.tracking.values import one_number

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

_GROUPS = {"sanity_check": VALIDATION, "validate": VALIDATION, "test": "test"}


class Logger(BaseLogger):
    """Records everything that its trainers do, as one trial.

    The first eight arguments are those of `Task.init`. `log_model` copies the best and last
    checkpoints, as giving an `output_uri` does; otherwise they are recorded as references.
    `save_dir` takes the place of `lightning_logs` in the trainer's `default_root_dir`.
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
        # Started now: ranks that are spawned or forked later must find a trial to share.
        self._task = Task._for_logger(
            Options(
                project_name,
                task_name,
                task_type,
                reuse_last_task_id=reuse_last_task_id,
                output_uri=output_uri,
                auto_connect_arg_parser=auto_connect_arg_parser,
                auto_connect_frameworks=auto_connect_frameworks,
                auto_resource_monitoring=auto_resource_monitoring,
            )
        )

    @property
    def experiment(self) -> Task:
        """Safe to write through on every rank, as `run` is."""
        return self._task

    @property
    def run(self) -> Run:
        return self._task.run

    @property
    def id(self) -> str:
        return self._task.id

    @property
    def name(self) -> str | None:
        return self._task.name

    @property
    def version(self) -> str:
        return self._task.id

    @property
    def save_dir(self) -> str:
        if trainer := calling_trainer():
            self._trainer_root = trainer.default_root_dir
        # Not a Path, which would mangle a URL.
        return self._save_dir or f"{self._trainer_root}/lightning_logs"

    @property
    def root_dir(self) -> str:
        return self.save_dir

    @property
    def log_dir(self) -> str:
        """The folder in which Lightning makes `checkpoints`."""
        return f"{self.save_dir}/{self.name}/{self.version}"

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        unused = {"What follows the params of log_hyperparams": args or kwargs}
        warn_unused("metrics need not be declared", unused)
        if params is not None:
            self.run.log_hparams(params)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """The group is `validation` or `test` while a trainer is at that stage."""
        self.run.log(_numbers(metrics), _step(step), group_of(calling_trainer()))

    def log_metric(self, title: str, series: str, value: Any, step: int | None = None) -> None:
        self.log_metrics({series_name(title, series): value}, step)

    @rank_zero_only
    def log_text(self, text: str) -> None:
        self.run.log_text(text)

    @rank_zero_only
    def log_image(self, title: str, series: str, image: Any, step: int | None = None) -> None:
        self.run.log_image(title, series, image, _step(step))

    @rank_zero_only
    def log_artifact(
        self,
        name: str,
        artifact: Any,
        metadata: Mapping[str, Any] | None = None,
        delete_after_upload: bool = False,
    ) -> None:
        self.run.log_artifact(name, artifact, metadata, delete_after_upload)

    @rank_zero_only
    def after_save_checkpoint(self, checkpoint_callback: "ModelCheckpoint") -> None:
        if trainer := calling_trainer():
            copy = self._copies_checkpoints
            _checkpoints.register(self.run, trainer, checkpoint_callback, copy=copy)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """Follows each fit, validation and test, so the run stays open for the next one.

        A failure decides the final state even if the script catches it, unless a later fit works.
        """
        trainer = calling_trainer()
        error = sys.exc_info()[1]  # Lightning finalizes while it is handling the error.
        if status == "failed" and not isinstance(error, TrialStopped):
            self._task._fail_at_end(error or UndeterredError("Training failed."))
        elif trainer and trainer.state.fn == "fit":
            self._task._failure = None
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

"""Carry a Transformers trainer's events to its trial, and its trial's requests back."""

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from undeterred.core import Context
from undeterred.errors import InvalidExperimentException
from undeterred.harness.fits import FitBridge
from undeterred.journal.records import TRAINING, VALIDATION
from undeterred.tracking.values import texts
from undeterred.transformers import _checkpoints
from undeterred.transformers._fit import Fit

logger = logging.getLogger("undeterred.transformers")

_SPEEDS = ("_runtime", "_per_second", "_compilation_time", "_model_preparation_time")


class DetCallback(TrainerCallback):
    """Reports a `Trainer`'s metrics, stores its checkpoints, and stops it when asked to.

    After a restart, each call of `trainer.train` goes on from its own checkpoint, whatever it is
    told to resume.

    Args:
        core_context: What `core.init` returns.
        args: The arguments that the trainer is given.
        filter_metrics: Report only the names that contain one of these strings.
        user_data: Saved in every checkpoint, as `my_data.json`.
    """

    def __init__(
        self,
        core_context: Context,
        args: TrainingArguments,
        filter_metrics: Sequence[str] | None = None,
        user_data: Mapping[str, Any] | None = None,
    ) -> None:
        self._bridge = bridge = FitBridge.of(core_context)
        self.core_context = core_context
        self.filter_metrics = texts("filter_metrics", filter_metrics) if filter_metrics else None
        self.user_data = user_data
        json.dumps(user_data)  # Better to fail now than at the first checkpoint.
        self._fit: Fit | None = None
        self._eval_dataset: Any = None

        bridge.require_ranks(args.world_size)
        bridge.require_length(
            {"batches": args.max_steps}
            if args.max_steps > 0
            else {"epochs": args.num_train_epochs},
            "max_steps or num_train_epochs",
        )
        if bridge.spec.is_judged and args.eval_strategy == "no":
            logger.warning("eval_strategy is 'no', so the search cannot stop this trial early.")
        _checkpoints.keep_trials_apart(bridge, args)
        if uuid := bridge.only_checkpoint():
            fetched = _checkpoints.Fetched(_checkpoints.fetch(bridge, uuid, str(args.output_dir)))
            fetched.replaces = getattr(
                args.resume_from_checkpoint, "replaces", args.resume_from_checkpoint
            )
            args.resume_from_checkpoint = fetched

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._fit is None:
            raise InvalidExperimentException(
                "DetCallback needs a trainer whose train method calls Trainer.train."
            )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._fit:
            self._fit.note_change()
        self._bridge.report_progress(state.global_step / state.max_steps)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        # A pause leaves no mark on the curves, from the trainer's summary or what follows it.
        if self._bridge.is_preempted:
            return
        if "train_loss" in logs and self._fit and not self._fit.has_summary:
            return
        metrics = {name: value for name, value in logs.items() if self._is_wanted(name)}
        if any(name.startswith("eval_") for name in logs):
            self._bridge.report(VALIDATION, state.global_step, state.epoch or 0, metrics)
        elif metrics and not any(name.startswith("test_") for name in logs):
            self._bridge.report(TRAINING, state.global_step, state.epoch or 0, metrics)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._fit:
            self._fit.note_change()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_training_stop and self._eval_dataset is not None:
            control.should_evaluate |= not self._bridge.has_validated(state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._bridge.require_searched_metrics()

    def _train(self, trainer: Trainer, resume: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        if self._bridge.is_preempted:
            raise SystemExit(0)  # An earlier call has saved, and this one must not follow it.
        self._eval_dataset = trainer.eval_dataset
        self._fit = Fit(self._bridge, trainer, trial, self.user_data)
        try:
            return self._fit.run(
                lambda folder: _own_train(trainer, folder, trial, *args, **kwargs), resume
            )
        finally:
            self._fit = None

    def _is_wanted(self, name: str) -> bool:
        if name in self._bridge.searched:
            return True
        if name == "epoch" or name.endswith(_SPEEDS):
            return False
        return not self.filter_metrics or any(part in name for part in self.filter_metrics)


_own_train = Trainer.train


@functools.wraps(_own_train)
def _train(
    self: Trainer, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Replace `Trainer.train`, as a callback hears of neither its trainer nor what to resume."""
    for callback in self.callback_handler.callbacks:
        if isinstance(callback, DetCallback):
            return callback._train(self, resume_from_checkpoint, trial, *args, **kwargs)  # noqa: SLF001
    return _own_train(self, resume_from_checkpoint, trial, *args, **kwargs)


Trainer.train = _train  # type: ignore[method-assign]

"""Carry a Transformers trainer's events to its trial, and its trial's requests back."""

import json
import logging
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import (
    IntervalStrategy,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from undeterred.core import Context
from undeterred.core._bridge import Bridge
from undeterred.store.intake.records import TRAINING, VALIDATION
from undeterred.tracking.values import texts
from undeterred.transformers import _checkpoints, _rates

logger = logging.getLogger("undeterred.transformers")

_SPEEDS = ("_runtime", "_per_second", "_compilation_time", "_model_preparation_time")


class DetCallback(TrainerCallback):
    """Reports a `Trainer`'s metrics, stores its checkpoints, and stops it when asked to.

    If the trial has a checkpoint, this sets `args.resume_from_checkpoint`: pass that on to
    `trainer.train`. `filter_metrics` keeps only the names that contain one of its strings.
    `user_data` is saved in every checkpoint, as `my_data.json`.
    """

    def __init__(
        self,
        core_context: Context,
        args: TrainingArguments,
        filter_metrics: Sequence[str] | None = None,
        user_data: Mapping[str, Any] | None = None,
    ) -> None:
        self._bridge = bridge = Bridge(core_context)
        self.core_context = core_context
        self.filter_metrics = texts("filter_metrics", filter_metrics) if filter_metrics else None
        self.user_data = user_data
        json.dumps(user_data)  # Better to fail now than at the first checkpoint.
        self._is_training = False
        self._is_saved = False
        self._was_finished = False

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
        self._fetched = _checkpoints.fetch(bridge, args)
        args.resume_from_checkpoint = self._fetched or args.resume_from_checkpoint

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_training = True
        if self._fetched and state.global_step == 0:
            logger.warning(
                "Training starts again from step 0. To resume, call "
                "trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)."
            )
        elif self._fetched and self._bridge.spec.is_continued:
            then = _checkpoints.fetched_rate(self._bridge)
            _rates.retune(kwargs["optimizer"], kwargs["lr_scheduler"], then)
        self._was_finished = state.global_step >= state.max_steps
        if self._was_finished:
            # Within an epoch the trainer looks at its limit only after a step, so it gets no batch.
            vars(_calling_trainer())["get_batch_samples"] = lambda *_: ([], None)
            control.should_training_stop = True

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_saved = False
        self._bridge.report_progress(state.global_step / state.max_steps)
        self._stop_if_asked(state, control)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        # A pause leaves no mark on the curves, from the trainer's summary or what follows it.
        if self._bridge.is_preempted and ("train_loss" in logs or not self._is_training):
            return
        if self._was_finished and "train_loss" in logs:  # A summary of no steps.
            return
        metrics = {name: value for name, value in logs.items() if self._is_wanted(name)}
        if any(name.startswith("eval_") for name in logs):
            self._bridge.report(VALIDATION, state.global_step, state.epoch or 0, metrics)
        elif metrics and not any(name.startswith("test_") for name in logs):
            self._bridge.report(TRAINING, state.global_step, state.epoch or 0, metrics)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Several data sets come here one by one, and the searcher must not judge too soon.
        if not self._is_training or self._bridge.unreported():
            return
        self._is_saved = False  # Evaluating moves the random state, and some schedulers.
        self._stop_if_asked(state, control)
        if control.should_training_stop:
            control.should_save = True
            if self._bridge.is_preempted and args.save_strategy == "best":
                args.save_strategy = IntervalStrategy.EPOCH  # "best" would overrule that save.

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        rate = _rates.rate_of(kwargs.get("optimizer"))
        _checkpoints.store(self._bridge, args, state.global_step, self.user_data, rate)
        self._is_saved = True

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """The trainer comes here even when it stops in the middle of an epoch."""
        if not control.should_training_stop:
            return
        if not self._bridge.is_preempted:
            is_stale = not self._bridge.has_validated(state.global_step)
            control.should_evaluate |= is_stale and _calling_trainer().eval_dataset is not None
        elif (state.epoch or 0) % 1:
            control.should_log = control.should_evaluate = False
        control.should_save = not self._is_saved

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_training = False
        if self._was_finished:
            del _calling_trainer().get_batch_samples
        self._bridge.require_searched_metrics()

    def _stop_if_asked(self, state: TrainerState, control: TrainerControl) -> None:
        """A trial that has trained its last step is left to finish."""
        if state.global_step < state.max_steps and self._bridge.should_stop():
            control.should_training_stop = True

    def _is_wanted(self, name: str) -> bool:
        if name in self._bridge.searched:
            return True
        if name == "epoch" or name.endswith(_SPEEDS):
            return False
        return not self.filter_metrics or any(part in name for part in self.filter_metrics)


def _calling_trainer() -> Trainer:
    """Transformers never tells a callback of its trainer."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(caller for caller in callers if isinstance(caller, Trainer))

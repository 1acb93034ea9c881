"""The object that every hook is handed."""

from pathlib import Path
from typing import Any

from undeterred.catalog.results.folders import MODEL_DIR
from undeterred.harness.context import TrialContext, state_of
from undeterred.harness.controller import TrialController
from undeterred.harness.folders import Executor
from undeterred.harness.hooks import Hooks
from undeterred.harness.plan import TrainingLoop, ValidationLoop


class Trainer:
    """A trial in training, as every hook is handed it.

    Attributes:
        trial: The user's trial.
        context: The trial's context.
        run: The trial's run, for recording anything else.
        callbacks: The trial's callbacks, by name.
        global_step: The number of batches completed.
        checkpoint_uuid: The checkpoint that this attempt started from, if any.
        loop: The current segment, from `on_enter_fit` on.
        artifact_dir: This attempt's folder in `model_dir/logs`. A set-up hook may assign another.
        summary_dir: This attempt's folder in `model_dir`. A set-up hook may assign another.
        executor: The segment or validation that began last.
    """

    controller: TrialController
    hooks: Hooks
    loop: TrainingLoop
    validation_loop: ValidationLoop
    artifact_dir: Path
    summary_dir: Path
    executor: Executor

    def __init__(self, trial: Any, context: TrialContext) -> None:
        self.trial = trial
        self.context = context
        self.run = context.run
        self.global_step = 0
        self.checkpoint_uuid: str | None = None
        self.callbacks: dict[str, Any] = {}

    @property
    def model_dir(self) -> Path:
        """The trial's folder for files, which is the same in every attempt."""
        return state_of(self.context).attempt.link.trial_folder() / MODEL_DIR

    @property
    def schedule(self) -> TrainingLoop:
        """Another name for `loop`."""
        return self.loop

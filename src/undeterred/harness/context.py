"""What a trial is handed: its settings, its place among the ranks, and its run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from undeterred import core
from undeterred.errors import InvalidConfigurationException, suggestion
from undeterred.harness import state_secrets
from undeterred.harness.plan import batch_size_in
from undeterred.runtime.attempt import Attempt, attempt_of
from undeterred.tracking import Run, trial_values

logger = logging.getLogger("undeterred.harness")


class ContextState:
    """The harness's side of a trial's context, kept apart so that users see none of it."""

    def __init__(self, core_context: core.Context | None, hparams: Any, config: Any) -> None:
        self._core_context = core_context
        self.is_running = core_context is not None
        self.hparams = hparams
        self.config = config
        self.excluded: set[str] = set()
        self.experiment_id = self.trial_seed = self.initial_batch = 0
        # The checkpoint that the fit starts from, and whether it is the trial's own.
        self.load_path: Path | None = None
        self.is_resuming = False
        # Of the data as it was built, for a later build to be checked against.
        self.fingerprint: dict[str, Any] = {}
        if self.is_running:
            spec = self.attempt.spec
            state_secrets.note(hparams, config)
            self.experiment_id, self.trial_seed = spec.experiment_id, spec.seed
            self.initial_batch = spec.steps_completed

    @property
    def core_context(self) -> core.Context:
        if self._core_context is None:
            raise RuntimeError("This trial was loaded from a checkpoint, and is not running.")
        return self._core_context

    @property
    def attempt(self) -> Attempt:
        return attempt_of(self.core_context)

    def adapt_callback(self, callback: object) -> object:
        """Turn a framework's own kind of callback into a `Callback`."""
        return callback


class TrialContext:
    """A trial's view of its hyperparameters, its config and its place among the ranks.

    Args:
        core_context: The running attempt, or None for a trial that is loaded from a checkpoint.
        hparams: The trial's hyperparameters.
        exp_conf: The experiment's config.

    Attributes:
        distributed: This process's rank, and the collectives that join it to the others.
        run: Records anything else about the trial: series, splits, text and metadata.
    """

    _state_class: ClassVar[type[ContextState]] = ContextState

    def __init__(
        self,
        core_context: core.Context | None,
        hparams: Mapping[str, Any] | None,
        exp_conf: Mapping[str, Any] | None,
    ) -> None:
        self._state = self._state_class(core_context, hparams, exp_conf)
        self._stop_requested = False
        self._told_of_rounding = False
        if core_context is None:
            self.distributed, self.run = core.DistributedContext.alone(), Run(0, None)
        else:
            self.distributed, self.run = core_context.distributed, core_context.run

    def __state__(self) -> ContextState:
        return self._state

    @property
    def _core(self) -> core.Context:
        """Trials written for Determined reach the Core API by this name."""
        return self._state.core_context

    def get_trial_id(self) -> int:
        """Return the trial's id."""
        return self.run.id

    def get_experiment_id(self) -> int:
        """Return the id of the trial's experiment."""
        return self._state.experiment_id

    def get_trial_seed(self) -> int:
        """Return the trial's random seed."""
        return self._state.trial_seed

    def get_initial_batch(self) -> int:
        """Return the number of batches that earlier attempts trained."""
        return self._state.initial_batch

    def get_hparams(self) -> Any:
        """Return the trial's hyperparameters."""
        if self._state.hparams is None:
            raise InvalidConfigurationException("No hyperparameters were given to this trial.")
        if self._state.is_running and (spec := self._state.attempt.spec).managed:
            trial_values.of(spec).note_read()
        return self._state.hparams

    def get_hparam(self, name: str) -> Any:
        """Return the hyperparameter `name`. A missing one is a `ValueError`."""
        hparams = self.get_hparams()
        if name not in hparams:
            hint = suggestion(name, list(map(str, hparams)))
            raise InvalidConfigurationException(f"The trial has no hyperparameter {name!r}. {hint}")
        return hparams[name]

    def get_experiment_config(self) -> Any:
        """Return the experiment's config."""
        if self._state.config is None:
            raise InvalidConfigurationException("No experiment config was given to this trial.")
        return self._state.config

    def get_data_config(self) -> Any:
        """Return the config's `data` section."""
        return self.get_experiment_config().get("data") or {}

    def get_per_slot_batch_size(self) -> int:
        """Return this rank's share of the hyperparameter `global_batch_size`."""
        asked, ranks = batch_size_in(self.get_hparams()), self.distributed.size
        if asked < ranks:
            raise InvalidConfigurationException(
                f"global_batch_size ({asked}) must be at least the number of slots ({ranks})."
            )
        if asked % ranks and not self._told_of_rounding and self.distributed.rank == 0:
            self._told_of_rounding = True
            used = asked - asked % ranks
            logger.warning("global_batch_size is %d, not %d, to suit %d slots.", used, asked, ranks)
        return asked // ranks

    def get_global_batch_size(self) -> int:
        """Return `global_batch_size`, rounded down to a multiple of the slots."""
        return self.get_per_slot_batch_size() * self.distributed.size

    def get_stop_requested(self) -> bool:
        """Return whether this rank has asked the trial to stop."""
        return self._stop_requested

    def set_stop_requested(self, stop_requested: bool) -> None:
        """If `stop_requested`, checkpoint and finish at the next report, on every rank."""
        self._stop_requested = bool(stop_requested)

    def exclude_from_checkpoint(self, name: str) -> None:
        """Leave attributes called `name` out of the state that checkpoints find and restore.

        The name holds on the trial and on all that it holds. `"dataset.cache"` is narrower.
        """
        if not isinstance(name, str):
            raise TypeError(f"exclude_from_checkpoint takes an attribute's name, not {name!r}.")
        self._state.excluded.add(name)


def state_of(context: TrialContext) -> ContextState:
    """Return the harness's side of a context. The special method keeps it from users' sight."""
    return context.__state__()

"""What a trial is handed: its settings, its place among the ranks, and its run."""

import logging
from collections.abc import Mapping
from typing import Any

from undeterred import core
from undeterred.errors import InvalidConfigurationException, InvalidExperimentException, suggestion
from undeterred.harness import state_secrets
from undeterred.harness.callback import Callback
from undeterred.harness.plan import batch_size_in
from undeterred.tracking import Run, trial_values

logger = logging.getLogger("undeterred.harness")


class NotACallback(InvalidExperimentException, TypeError):
    """No restart can mend this, so it is a refusal too."""


class TrialContext:
    """`run` records anything else about the trial: series, splits, text and metadata.

    Without a `core_context` it only describes a trial, as when loading one's checkpoint.
    """

    def __init__(
        self,
        core_context: core.Context | None,
        hparams: Mapping[str, Any] | None,
        exp_conf: Mapping[str, Any] | None,
    ) -> None:
        self._core_context = core_context
        self._hparams = hparams
        self._exp_conf = exp_conf
        self._stop_requested = False
        self._told_of_rounding = False
        self._excluded: set[str] = set()
        if core_context is None:
            self.distributed = core.DistributedContext.alone()
            self.run = Run(0, None)
            self._experiment_id = self._trial_seed = self._initial_batch = 0
        else:
            spec = core_context._link.spec
            state_secrets.note(hparams, exp_conf)
            self.distributed = core_context.distributed
            self.run = core_context.run
            self._experiment_id, self._trial_seed = spec.experiment_id, spec.seed
            self._initial_batch = spec.steps_completed

    @property
    def _core(self) -> core.Context:
        if self._core_context is None:
            raise RuntimeError("This trial was loaded from a checkpoint, and is not running.")
        return self._core_context

    def get_trial_id(self) -> int:
        return self.run.id

    def get_experiment_id(self) -> int:
        return self._experiment_id

    def get_trial_seed(self) -> int:
        return self._trial_seed

    def get_initial_batch(self) -> int:
        """The number of batches that earlier attempts trained."""
        return self._initial_batch

    def get_hparams(self) -> Any:
        if self._hparams is None:
            raise InvalidConfigurationException("No hyperparameters were given to this trial.")
        if self._core_context is not None and (spec := self._core_context._link.spec).managed:
            trial_values.of(spec).note_read()
        return self._hparams

    def get_hparam(self, name: str) -> Any:
        hparams = self.get_hparams()
        if name not in hparams:
            hint = suggestion(name, list(map(str, hparams)))
            raise InvalidConfigurationException(f"The trial has no hyperparameter {name!r}. {hint}")
        return hparams[name]

    def get_experiment_config(self) -> Any:
        if self._exp_conf is None:
            raise InvalidConfigurationException("No experiment config was given to this trial.")
        return self._exp_conf

    def get_data_config(self) -> Any:
        return self.get_experiment_config().get("data") or {}

    def get_per_slot_batch_size(self) -> int:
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
        return self.get_per_slot_batch_size() * self.distributed.size

    def get_stop_requested(self) -> bool:
        return self._stop_requested

    def set_stop_requested(self, stop_requested: bool) -> None:
        """Checkpoint and finish at the next boundary. One rank's request stops them all."""
        self._stop_requested = bool(stop_requested)

    def exclude_from_checkpoint(self, name: str) -> None:
        """Leave the attributes of this name out of the state that checkpoints find and restore.

        The name holds on the trial and on all that it holds. `"dataset.cache"` is narrower.
        """
        if not isinstance(name, str):
            raise TypeError(f"exclude_from_checkpoint takes an attribute's name, not {name!r}.")
        self._excluded.add(name)

    def _as_callback(self, name: str, callback: object) -> Callback:
        """Frameworks whose users write another kind of callback adapt it here."""
        if not isinstance(callback, Callback):
            raise NotACallback(f"The callback {name!r} must be an instance of undeterred.Callback.")
        return callback

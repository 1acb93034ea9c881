"""Train a `PyTorchTrial` from a script, on its own or as an experiment's entrypoint."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from undeterred import core, harness
from undeterred.harness import Batch, Plan, Range, Schedule, TrainUnit, pinning
from undeterred.harness.context import state_of
from undeterred.harness.plan import configured_length
from undeterred.harness.registration import Callbacks, stock_in
from undeterred.harness.runner import building_seed, run_trial
from undeterred.journal.spec import managed_spec
from undeterred.pytorch import _rng
from undeterred.pytorch._context import PyTorchTrialContext, torch_state_of
from undeterred.pytorch._parallel import launched_ranks
from undeterred.runtime.attempt import attempt_of, open_context
from undeterred.tracking import scripts

logger = logging.getLogger("undeterred.pytorch")

_EVERY_HUNDRED_BATCHES = Batch(100)
_Period = TrainUnit | Schedule | Range | None

# A script may split its data before it calls `init`. One that is forked has begun already.
pinning.begin_for_script(getattr(sys.modules["__main__"], "__file__", None) or "")


@contextlib.contextmanager
def init(
    *,
    hparams: Mapping[str, Any] | None = None,
    exp_conf: Mapping[str, Any] | None = None,
    distributed: core.DistributedContext | None = None,
    aggregation_frequency: int = 1,
    enable_tensorboard_logging: bool = True,
) -> Iterator[PyTorchTrialContext]:
    """Yield the context to build a trial with, joining a launcher's ranks if there are any.

    As an experiment's entrypoint, it also seeds the generators. A plain script is recorded as a new
    trial, and is not seeded.

    Args:
        hparams: The hyperparameters. A managed trial's replace those of the same name.
        exp_conf: A plain script's config. A managed trial takes its experiment's.
        distributed: The ranks, if the script has joined them itself.
        aggregation_frequency: The batches over which to accumulate gradients.
        enable_tensorboard_logging: Whether to copy reports to TensorBoard, where it is installed.
    """
    if aggregation_frequency < 1:
        raise ValueError(f"aggregation_frequency must be at least 1, not {aggregation_frequency}.")
    with contextlib.ExitStack() as stack:
        distributed = stack.enter_context(launched_ranks(distributed))
        if (spec := managed_spec()) is not None:
            exp_conf = spec.config_as_written
            if spec.split_seed is not None:
                pinning.begin(spec.split_seed, spec.seed)
                stack.callback(pinning.end)
            _rng.seed_with_devices(building_seed(spec))
        begin = functools.partial(scripts.begin, exp_conf, hparams, with_code=True)
        core_context = stack.enter_context(open_context(core.Context, begin, distributed))
        if spec is not None or not isinstance(hparams, Mapping | None):
            hparams = attempt_of(core_context).recorder.connect_hparams(hparams)
        frequency = aggregation_frequency if aggregation_frequency > 1 else None
        context = PyTorchTrialContext(core_context, hparams, exp_conf, frequency)
        torch_state_of(context).is_trainer = True
        context.set_enable_tensorboard_logging(enable_tensorboard_logging)
        yield context


class Trainer(harness.Trainer):
    """Trains a `PyTorchTrial` from a script.

    Args:
        trial: The trial, built with `context`.
        context: What `pytorch.init` yields.
        callbacks: A list or a dict of callbacks, which run after the trial's own.
    """

    def __init__(
        self, trial: Any, context: harness.TrialContext, *, callbacks: Callbacks | None = None
    ) -> None:
        super().__init__(trial, context)
        self._given_callbacks = () if callbacks is None else callbacks

    def configure_profiler(self, *args: Any, **kwargs: Any) -> None:
        """Log an error, and ignore `args` and `kwargs`. Give `fit` its `profiling_enabled`."""
        logger.error("configure_profiler does nothing. Pass profiling_enabled=True to fit.")

    def fit(
        self,
        checkpoint_period: _Period = None,
        validation_period: _Period = None,
        max_length: TrainUnit | None = None,
        reporting_period: _Period = _EVERY_HUNDRED_BATCHES,
        checkpoint_policy: str = "best",
        latest_checkpoint: str | os.PathLike[str] | None = None,
        step_zero_validation: bool = False,
        test_mode: bool = False,
        profiling_enabled: bool = False,
    ) -> None:
        """Train the trial. A period is a length, exact points or a `Schedule`.

        Args:
            checkpoint_period: When to save. None means only at the end.
            validation_period: When to validate. None means only at the end.
            max_length: `Batch(n)` or `Epoch(n)`. A managed trial defaults to its config's.
            reporting_period: When to report training metrics.
            checkpoint_policy: Save after the `"best"` validation so far, after `"all"` or after
                `"none"`. In a plain script, `"best"` means `"all"`.
            latest_checkpoint: The UUID or folder of a checkpoint to go on from. In a managed trial,
                pass `get_cluster_info().latest_checkpoint` so that restarts and pauses carry on.
            step_zero_validation: Whether to validate before training.
            test_mode: Train one batch, validate one, and save. Plain scripts only.
            profiling_enabled: Whether to record the use of the machine's resources.
        """
        spec = state_of(self.context).attempt.spec
        if test_mode and spec.managed:
            raise ValueError("test_mode is only for plain scripts.")
        if test_mode:
            max_length = Batch(1)
        elif max_length is None and spec.managed:
            max_length = configured_length(spec.config, spec.hparams)
        elif max_length is None:
            raise ValueError("fit needs max_length, such as Batch(1000) or Epoch(3).")
        if spec.managed and spec.latest_checkpoint and latest_checkpoint is None:
            logger.warning(
                "Training starts again from step 0, because fit was not given "
                "latest_checkpoint=get_cluster_info().latest_checkpoint."
            )
        is_local_best = checkpoint_policy == "best" and not spec.managed
        plan = Plan(
            max_length=max_length,
            validation_period=_in_units(validation_period),
            checkpoint_period=_in_units(checkpoint_period),
            reporting_period=_in_units(reporting_period),
            checkpoint_policy="all" if is_local_best else checkpoint_policy,
            initial_validation=step_zero_validation,
            validation_batches=1 if test_mode else None,
        )
        if profiling_enabled:
            state_of(self.context).core_context.profiler.on()
        if isinstance(latest_checkpoint, os.PathLike):
            latest_checkpoint = str(Path(latest_checkpoint).absolute())
        run_trial(self, plan, latest_checkpoint, self._given_callbacks, _stock_callbacks)


def _stock_callbacks() -> Mapping[str, type]:
    from undeterred import callbacks

    return stock_in(callbacks)


def _in_units(period: _Period) -> TrainUnit | None:
    return Batch(period) if isinstance(period, Schedule | Range) else period

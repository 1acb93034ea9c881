"""Learning-rate schedulers, and when the loop steps them."""

import enum
from typing import Any


class LRScheduler:
    """A PyTorch `scheduler`, and the rule for stepping it.

    It is stepped only after batches on which the optimizer may step. `frequency` counts the unit of
    `step_mode`: epochs, batches or optimizer steps.
    """

    class StepMode(enum.Enum):
        """When the loop steps a scheduler. With `MANUAL_STEP`, the trial does."""

        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        if not isinstance(step_mode, LRScheduler.StepMode):
            raise TypeError(f"step_mode must be an LRScheduler.StepMode, not {step_mode!r}.")
        if frequency < 1:
            raise ValueError(f"frequency must be at least 1, not {frequency}.")
        self._scheduler = scheduler
        self._step_mode = step_mode
        self._frequency = frequency

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Step the scheduler, which is given `args` and `kwargs`."""
        self._scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> list[float]:
        """Return the learning rate of each parameter group."""
        return list(self._scheduler.get_last_lr())

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's state."""
        return dict(self._scheduler.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a `state_dict` into the scheduler."""
        self._scheduler.load_state_dict(state_dict)


# These two are functions, so that the class that users hold has no method meant for the loop.


def scheduler_in(wrapped: LRScheduler) -> Any:
    """Return the PyTorch scheduler inside a wrapper."""
    return wrapped._scheduler  # noqa: SLF001


def steps_due(
    wrapped: LRScheduler, completed: int, window: int, epoch_length: int, epoch_offset: int
) -> int:
    """Count the steps due after `completed` batches, `window` of which made this update."""
    step_mode, frequency = wrapped._step_mode, wrapped._frequency  # noqa: SLF001
    mode = LRScheduler.StepMode
    if step_mode is mode.STEP_EVERY_BATCH:
        before, after = completed - window, completed
    elif step_mode is mode.STEP_EVERY_OPTIMIZER_STEP:
        before, after = completed // window - 1, completed // window
    elif step_mode is mode.STEP_EVERY_EPOCH:
        # The next update should already use the rate of the epoch that it falls in.
        before = 0 if completed == window else (completed - 1 - epoch_offset) // epoch_length
        after = (completed - 1 - epoch_offset + window) // epoch_length
    else:
        return 0
    return after // frequency - before // frequency

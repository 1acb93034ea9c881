"""The interface between a supervisor and the place where its trials run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from undeterred.catalog.rows import AttemptRow
from undeterred.config import ExperimentConfig
from undeterred.orchestration.executors.messages import Event, Start

# `Printed` and `Measured` may come from other threads. `Finished` comes once, and last.
Listener = Callable[[Event], None]


class Reservation(Protocol):
    """One trial's slots, for one attempt."""

    @property
    def slots(self) -> int: ...

    @property
    def on_gpus(self) -> bool: ...

    @property
    def threads(self) -> int:
        """The CPU cores that fall to each of its processes."""

    def start(self, command: Start, attempt: AttemptRow, listener: Listener) -> None: ...

    def preempt(self) -> None: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def release(self) -> None:
        """Free the slots, once the attempt has finished or in place of starting one."""


class Executor(Protocol):
    """Reserves slots, and runs attempts on them."""

    # A private folder on this machine, which goes when the executor does.
    scratch: Path

    @property
    def held_by(self) -> Sequence[str]:
        """The processes on this machine that hold the slots that it waits for."""

    @property
    def waiting_for(self) -> str | None:
        """Why a cluster has not yet granted what it was asked for."""

    def follow(self, config: ExperimentConfig) -> None:
        """Apply a change to the experiment's limits or priority."""

    def reserve(self, wanted: int) -> Reservation | None:
        """Return slots for one of `wanted` trials, or None. Call it again soon; 0 stops waiting."""

    def wait(self, timeout: float, also: Sequence[int]) -> None:
        """Pass events on, until an attempt has finished, `also` is readable, or time is up."""

    def close(self) -> None:
        """Kill whatever still runs, and release all slots."""

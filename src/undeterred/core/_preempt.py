"""Learn that the trial should save and exit."""

import enum
import time

from undeterred.journal import notes, records
from undeterred.link.base import Link
from undeterred.runtime.distributed import DistributedContext


class PreemptMode(enum.Enum):
    """Who calls `should_preempt`: all ranks in step, the chief alone, or any rank at will."""

    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"
    WorkersAskMaster = "WORKERS_ASK_MASTER"


class PreemptContext:
    """Tells a script that its trial is paused or stopped. It is `context.preempt`."""

    def __init__(self, link: Link, distributed: DistributedContext, mode: PreemptMode) -> None:
        self._link = link
        self._distributed = distributed
        self._mode = PreemptMode(mode)
        self._has_asked = self._acknowledged = False

    def should_preempt(self, auto_ack: bool = True) -> bool:
        """Whether to checkpoint and exit now. Cheap enough to ask after every batch.

        Args:
            auto_ack: Whether a true answer also calls `acknowledge_preemption_signal`.
        """
        is_chief = self._distributed.rank == 0
        if self._mode is PreemptMode.ChiefOnly and not is_chief:
            raise RuntimeError("Only the chief may call should_preempt in PreemptMode.ChiefOnly.")
        if not self._has_asked:  # One that never asks is stopped with SIGTERM instead.
            notes.leave(notes.ASKS)
            self._has_asked = True
        if self._mode is PreemptMode.WorkersAskChief:
            requested = self._distributed.broadcast(is_chief and self._link.preemption_requested())
        else:
            requested = self._link.preemption_requested()
        if requested and auto_ack:
            self.acknowledge_preemption_signal()
        return bool(requested)

    def acknowledge_preemption_signal(self) -> None:
        """Say that the coming exit is a pause, and not the end of training."""
        if not self._acknowledged:
            notes.leave(notes.ACKNOWLEDGED)
            self._link.append(records.Ended(time.time(), records.Outcome.PREEMPTED))
            self._acknowledged = True

"""Tell which of a job's processes brought it down, and say so in words."""

import collections
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from undeterred.tracking.endings import LOST_PEER

# How long the other ranks have to exit by themselves, so that the cause is among those that did.
GRACE_SECONDS = 0.5
_LAST_LINES = 30
_EXCEPTION = re.compile(r"[\w.]*[A-Z]\w*[a-z]\w*(: |$)")


@dataclass(frozen=True)
class Exit:
    rank: int | None  # None where the job has one process.
    status: int  # Negative for a signal.

    @property
    def shell_status(self) -> int:
        return self.status if self.status >= 0 else 128 - self.status

    def __str__(self) -> str:
        who = "The process" if self.rank is None else f"Rank {self.rank}"
        if self.status >= 0:
            return f"{who} exited with status {self.status}."
        hint = " It may have run out of memory." if self.status == -signal.SIGKILL else ""
        return f"{who} was killed by {_signal_name(-self.status)}.{hint}"


class StderrTail:
    """Each rank's last lines on stderr: all that is known of one that recorded no error."""

    def __init__(self) -> None:
        self._lines: dict[int | None, collections.deque[str]] = {}

    def keep(self, rank: int | None, stream: str, lines: Sequence[str]) -> None:
        if stream == "stderr":
            self._lines.setdefault(rank, collections.deque(maxlen=_LAST_LINES)).extend(lines)

    def blames_another(self, failure: Exit) -> bool:
        """Whether this rank failed only because it lost a peer."""
        return any(map(LOST_PEER.search, self._before(failure)))

    def explain(self, failure: Exit) -> str:
        return "\n".join([str(failure), *self._before(failure)])

    def _before(self, failure: Exit) -> list[str]:
        """Return a rank's last lines, or none after SIGKILL, which comes from outside."""
        return [*self._lines.get(failure.rank, ())] if failure.status != -signal.SIGKILL else []


def cause(exits: Sequence[Exit]) -> Exit | None:
    """Pick the exit that ended a job. A signal comes first, as a rank that loses a peer exits."""
    failures = [exit_ for exit_ in exits if exit_.status]
    return min(failures, key=lambda failure: failure.status >= 0, default=None)


def headline(error: str) -> str:
    """Pick the line of an attempt's error that says most: the signal, or the exception."""
    first, *rest = lines = error.splitlines() or [""]
    if " was killed by " in first or not rest:
        return first
    return next(filter(_EXCEPTION.match, reversed(lines)), first)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"

"""Follow all an experiment's jobs with one call of `squeue`, made as seldom as will do."""

import contextlib
import math
import re
import time
from concurrent.futures import Executor
from dataclasses import dataclass

from undeterred.errors import UndeterredError
from undeterred.orchestration.executors.slurm import commands

_SHORTEST_GAP = 2
_LONGEST_GAP = 30
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


@dataclass(frozen=True)
class Status:
    state: str
    reason: str = ""
    limit_seconds: float = math.inf


# Slurm forgets a job a few minutes after it ends.
FORGOTTEN = Status("UNKNOWN")


class Queue:
    def __init__(self, job_name: str, errands: Executor) -> None:
        self._job_name = job_name
        self._errands = errands
        self._hurried = self._asked = time.monotonic()
        self._is_asking = False
        self._latest: tuple[float, dict[str, Status]] = (-math.inf, {})

    def hurry(self) -> None:
        """Something is about to change. The gaps double from now on."""
        self._hurried = time.monotonic()

    def status(self, job_id: str, submitted: float) -> Status | None:
        """The latest that is known. It never waits for Slurm."""
        gap = min(max(self._asked - self._hurried, _SHORTEST_GAP), _LONGEST_GAP)
        if not self._is_asking and time.monotonic() > self._asked + gap:
            self._is_asking, self._asked = True, time.monotonic()
            self._errands.submit(self._ask)
        as_of, statuses = self._latest
        return statuses.get(job_id, FORGOTTEN) if as_of > submitted else None

    def _ask(self) -> None:
        began = time.monotonic()
        with contextlib.suppress(UndeterredError, OSError):  # Jobs outlast their controller.
            listing = commands.output_of(
                *("squeue", *commands.named(self._job_name), "--all", "--states=all"),
                *("--noheader", "--format=%i|%T|%l|%r"),
            )
            rows = (line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3)
            statuses = {job: Status(state, why, _seconds(limit)) for job, state, limit, why in rows}
            self._latest = (began, statuses)
        self._is_asking = False


def _seconds(limit: str) -> float:
    if not (match := _DURATION.fullmatch(limit)):
        return math.inf
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds

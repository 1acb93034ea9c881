"""Determined's switch for recording the machine's use, at a rate of the trial's choosing."""

import os
from pathlib import Path

from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link
from undeterred.system.disk import writing_to
from undeterred.tracking.capture.resources import SHORTEST_INTERVAL, Meter, Monitor


def profiled_flag(spec: AttemptSpec) -> Path:
    """Appears once a trial measures for itself, after which its supervisor does not."""
    return spec.folder / "profiled"


class ProfilerContext:
    def __init__(self, link: Link, rank: int) -> None:
        self._link = link
        self._rank = rank
        self._monitor: Monitor | None = None

    def on(self, sampling_interval: float = 1, samples_per_report: int = 10) -> None:
        """Record the mean of every `samples_per_report` samples, at a step counted in seconds."""
        if sampling_interval < SHORTEST_INTERVAL:
            raise ValueError(
                f"sampling_interval must be at least {SHORTEST_INTERVAL}, not {sampling_interval}."
            )
        if samples_per_report < 1:
            raise ValueError(f"samples_per_report must be at least 1, not {samples_per_report}.")
        if self._rank == 0 and self._monitor is None:
            spec = self._link.spec
            if spec.managed:
                with writing_to(spec.folder):
                    profiled_flag(spec).touch()
            self._monitor = Monitor(
                self._link.append,
                lambda: Meter([os.getpid()], spec.gpu_uuids or None, "."),
                sampling_interval,
                samples_per_report=samples_per_report,
                first_interval=sampling_interval,
            )

    def off(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()
            self._monitor = None

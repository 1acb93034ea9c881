"""Determined's switch for recording the machine's use, at a rate of the trial's choosing."""

import os

from undeterred.runtime.attempt import Attempt
from undeterred.system.disk import writing_to
from undeterred.tracking.capture.resources import SHORTEST_INTERVAL, Meter, Monitor, profiled_flag


class ProfilerContext:
    """Records CPU, memory, disk, network and GPU use in the group `system`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def on(self, sampling_interval: float = 1, samples_per_report: int = 10) -> None:
        """Start recording, at steps counted in seconds.

        Args:
            sampling_interval: The seconds between samples.
            samples_per_report: How many samples each point is the mean of.
        """
        if sampling_interval < SHORTEST_INTERVAL:
            raise ValueError(
                f"sampling_interval must be at least {SHORTEST_INTERVAL}, not {sampling_interval}."
            )
        if samples_per_report < 1:
            raise ValueError(f"samples_per_report must be at least 1, not {samples_per_report}.")
        attempt, spec = self._attempt, self._attempt.spec
        if attempt.ranks.rank == 0 and attempt.profiler is None:
            if spec.managed:
                with writing_to(spec.folder):
                    profiled_flag(spec).touch()
            attempt.profiler = Monitor(
                attempt.link.append,
                lambda: Meter([os.getpid()], spec.gpu_uuids or None, "."),
                sampling_interval,
                samples_per_report=samples_per_report,
                first_interval=sampling_interval,
            )

    def off(self) -> None:
        """Stop recording."""
        self._attempt.stop_profiler()

"""Sample the machine's CPU, memory, disk, network and GPU use into the `system` group."""

import logging
import statistics
import threading
import time
from collections.abc import Sequence

from undeterred import gpus
from undeterred.errors import StorageError
from undeterred.store import records
from undeterred.store.link import Link

logger = logging.getLogger("undeterred.core")


class ProfilerContext:
    def __init__(self, link: Link, rank: int) -> None:
        self._link = link
        self._rank = rank
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def on(self, sampling_interval: float = 1, samples_per_report: int = 10) -> None:
        """Record the mean of every `samples_per_report` samples, at a step counted in seconds."""
        if sampling_interval < 0.1:
            raise ValueError(f"sampling_interval must be at least 0.1, not {sampling_interval}.")
        if samples_per_report < 1:
            raise ValueError(f"samples_per_report must be at least 1, not {samples_per_report}.")
        if self._rank == 0 and self._thread is None:
            self._stop.clear()
            settings = (sampling_interval, samples_per_report)
            self._thread = threading.Thread(target=self._watch, args=settings, daemon=True)
            self._thread.start()

    def off(self) -> None:
        if self._thread is not None:
            self._stop.set()
            self._thread.join()
            self._thread = None

    def _watch(self, interval: float, samples_per_report: int) -> None:
        machine = _Machine(self._link.spec.gpu_uuids)
        started = time.monotonic()
        samples: list[dict[str, float]] = []
        stopping = False
        while not stopping:
            stopping = self._stop.wait(interval)
            if not stopping:
                samples.append(machine.sample())
            if samples and (stopping or len(samples) == samples_per_report):
                means = {
                    name: statistics.fmean(s[name] for s in samples if name in s)
                    for name in set().union(*samples)  # A busy GPU may not answer every time.
                }
                step = round(time.monotonic() - started)
                try:
                    self._link.append(records.Scalars(records.SYSTEM, step, time.time(), means))
                except StorageError as error:
                    logger.warning("Profiling has stopped. %s", error)
                    return
                samples = []


class _Machine:
    def __init__(self, gpu_uuids: Sequence[str]) -> None:
        import psutil

        self._psutil = psutil
        self._gpus = gpu_uuids or gpus.visible()
        psutil.cpu_percent()  # The first call only starts the measurement.
        self._time, self._totals = time.monotonic(), self._counters()

    def sample(self) -> dict[str, float]:
        now, totals = time.monotonic(), self._counters()
        rates = {name: (totals[name] - self._totals[name]) / (now - self._time) for name in totals}
        self._time, self._totals = now, totals
        memory = self._psutil.virtual_memory()
        values = {
            "cpu/percent": self._psutil.cpu_percent(),
            "memory/used_bytes": memory.total - memory.available,
            "disk/used_percent": self._psutil.disk_usage(".").percent,
            **rates,
        }
        for index, uuid in enumerate(self._gpus):
            values |= {f"gpu{index}/{name}": value for name, value in gpus.usage(uuid).items()}
        return values

    def _counters(self) -> dict[str, int]:
        counters = {}
        if disk := self._psutil.disk_io_counters():
            counters["disk/read_bytes_per_second"] = disk.read_bytes
            counters["disk/written_bytes_per_second"] = disk.write_bytes
        if network := self._psutil.net_io_counters():
            counters["network/sent_bytes_per_second"] = network.bytes_sent
            counters["network/received_bytes_per_second"] = network.bytes_recv
        return counters

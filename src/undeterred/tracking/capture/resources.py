"""Sample the use of CPU, memory, disk, network and GPUs into the `system` group."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from undeterred.journal import records
from undeterred.journal.spec import AttemptSpec
from undeterred.system import forks
from undeterred.system.threads import Background
from undeterred.tracking.patching import Guard

if TYPE_CHECKING:
    import psutil

SECONDS_BETWEEN_REPORTS = 30
SHORTEST_INTERVAL = 0.1


def profiled_flag(spec: AttemptSpec) -> Path:
    """The file that tells a supervisor not to measure, as the trial does so itself."""
    return spec.folder / "profiled"


class Monitor:
    """Reports the mean of every `samples_per_report` samples, from a thread of its own.

    Steps count seconds, on from `first_step`. The thread does nothing for `delay` seconds. The
    first sample is taken within `first_interval` of then, and with `samples_at_stop` the last
    is taken on stopping, so that no run is too short to have one.
    """

    def __init__(
        self,
        append: Callable[[records.Scalars], None],
        make_meter: Callable[[], "Meter"],
        interval: float,
        *,
        samples_per_report: int = 1,
        first_step: int = 0,
        delay: float = 0,
        first_interval: float = SECONDS_BETWEEN_REPORTS,
        samples_at_stop: bool = False,
    ) -> None:
        self._append = append
        self._make_meter = make_meter
        self._interval = interval
        self._samples_per_report = samples_per_report
        self._delay = delay
        self._first_interval = min(first_interval, interval)
        self._samples_at_stop = samples_at_stop
        self._origin = time.monotonic() - first_step
        self._pid = os.getpid()
        self._stop = threading.Event()
        self._thread = Background("resources", self._run)
        self._thread.start()

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._stop.set()
            self._thread.join(SECONDS_BETWEEN_REPORTS)  # A GPU's driver can hang.

    def _run(self) -> None:
        if not self._stop.wait(self._delay) or self._samples_at_stop:
            with Guard("resources"):
                self._watch(self._make_meter())

    def _watch(self, meter: "Meter") -> None:
        samples: list[dict[str, float]] = []
        pause, stopping = self._first_interval, False
        while not stopping:
            stopping, pause = self._stop.wait(pause), self._interval
            if not stopping or self._samples_at_stop:
                samples.append(meter.sample())
            if samples and (stopping or len(samples) == self._samples_per_report):
                step = round(time.monotonic() - self._origin)
                self._append(records.Scalars(records.SYSTEM, step, time.time(), _means(samples)))
                samples = []


def _means(samples: Sequence[dict[str, float]]) -> dict[str, float]:
    """Average each name over the samples that have it, as a busy GPU may not always answer."""
    columns = {name: [s[name] for s in samples if name in s] for name in set().union(*samples)}
    return {name: sum(column) / len(column) for name, column in sorted(columns.items())}


class Meter:
    """Measures the machine, and `pids` with all their descendants. Rates are since last time."""

    def __init__(self, pids: Sequence[int], gpu_uuids: Sequence[str] | None, folder: str) -> None:
        """`gpu_uuids` is None for all that are visible, and `folder` names the disk."""
        with forks.held_off:
            import psutil

            from undeterred.system import gpus

        self._psutil = psutil
        self._pids = pids
        self._gpus = gpus.visible() if gpu_uuids is None else gpu_uuids
        self._gpu_usage = gpus.usage
        self._folder = folder
        self._processes: dict[psutil.Process, psutil.Process] = {}
        # These first calls only start the measurements.
        psutil.cpu_percent()
        self._of_processes()
        self._time, self._totals = time.monotonic(), self._counters()

    def sample(self) -> dict[str, float]:
        now, totals = time.monotonic(), self._counters()
        rates = {name: (totals[name] - self._totals[name]) / (now - self._time) for name in totals}
        self._time, self._totals = now, totals
        memory = self._psutil.virtual_memory()
        values = {
            "cpu/percent": self._psutil.cpu_percent(),
            "memory/used_bytes": memory.total - memory.available,
            "disk/used_percent": self._psutil.disk_usage(self._folder).percent,
            **rates,
            **self._of_processes(),
        }
        for index, uuid in enumerate(self._gpus):
            values |= {f"gpu{index}/{name}": value for name, value in self._gpu_usage(uuid).items()}
        return values

    def _of_processes(self) -> dict[str, float]:
        """Memory leaves descendants out: forked workers share most of theirs with their parent."""
        family: list[psutil.Process] = []
        cpu = memory = 0.0
        for pid in self._pids:
            with contextlib.suppress(self._psutil.Error):
                process = self._psutil.Process(pid)
                family += [process, *process.children(recursive=True)]
                memory += process.memory_info().rss
        # Each object remembers its process's CPU time from the last call.
        self._processes = {process: self._processes.get(process, process) for process in family}
        for process in self._processes.values():
            with contextlib.suppress(self._psutil.Error):
                cpu += process.cpu_percent()
        return {"process/cpu_percent": cpu, "process/memory_bytes": memory} if memory else {}

    def _counters(self) -> dict[str, int]:
        counters = {}
        if disk := self._psutil.disk_io_counters():
            counters["disk/read_bytes_per_second"] = disk.read_bytes
            counters["disk/written_bytes_per_second"] = disk.write_bytes
        if network := self._psutil.net_io_counters():
            counters["network/sent_bytes_per_second"] = network.bytes_sent
            counters["network/received_bytes_per_second"] = network.bytes_recv
        return counters

"""Log values that are still being computed on a GPU, without making training wait for them."""

import collections
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from undeterred.store.intake import records
from undeterred.tracking.values import plain

_FETCH_SECONDS = 1.0


def is_on_a_device(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return bool(value.device.type not in ("cpu", "meta") and value.numel() == 1)


@dataclass(frozen=True)
class _Call:
    group: str
    step: int
    time: float
    tensors: dict[str, Any]
    streams: set[Any]


class DeviceQueue:
    """A timer's thread does the waiting, once for all the values of its interval."""

    _is_timed: bool

    def __init__(self, append: Callable[[records.Scalars], None]) -> None:
        self._append = append
        self._start_afresh()

    def add(self, group: str, step: int, values: Mapping[str, Any]) -> None:
        if os.getpid() != self._pid:
            self._start_afresh()
        cuda = sys.modules["torch"].cuda
        # Copied, since the caller may go on to change a running total in place.
        tensors = {plain(str(name)): value.detach().clone() for name, value in values.items()}
        streams = {cuda.current_stream(t.device) for t in tensors.values() if t.is_cuda}
        self._calls.append(_Call(group, step, time.time(), tensors, streams))
        if not self._is_timed:
            self._is_timed = True
            timer = threading.Timer(_FETCH_SECONDS, self.fetch)
            timer.daemon = True
            timer.start()

    def fetch(self) -> None:
        if os.getpid() != self._pid:
            return  # What a forked child inherited is its parent's to log.
        with self._fetching:
            self._is_timed = False
            calls = [self._calls.popleft() for _ in range(len(self._calls))]
            for stream in set().union(*(call.streams for call in calls)):
                stream.synchronize()
            numbers = iter(_on_the_host([t for call in calls for t in call.tensors.values()]))
            for call in calls:
                values = {name: next(numbers) for name in call.tensors}
                self._append(records.Scalars(call.group, call.step, call.time, values))

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._calls: collections.deque[_Call] = collections.deque()
        self._fetching = threading.RLock()
        self._is_timed = False


def _on_the_host(tensors: list[Any]) -> list[float]:
    """With one transfer for each device and type."""
    alike = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    numbers = [0.0] * len(tensors)
    for indices in alike.values():
        stacked = sys.modules["torch"].stack([tensors[index].reshape(()) for index in indices])
        for index, number in zip(indices, stacked.tolist(), strict=True):
            numbers[index] = float(number)
    return numbers

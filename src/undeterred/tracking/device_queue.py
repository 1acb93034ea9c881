"""Log values that are still being computed on a GPU, without making training wait for them.

The logging thread has the device copy each value to a slot in host memory, whenever it comes to
that. Our thread only watches those bytes, through NumPy. It never touches a tensor or a device,
which could abort MPS or break the capture of a CUDA graph.
"""

import atexit
import collections
import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from undeterred.journal import records
from undeterred.system import processes
from undeterred.system.threads import Background
from undeterred.tracking.values import checked_name

logger = logging.getLogger("undeterred")

_SLOTS = 8192
# As a float of either width it is a NaN that no arithmetic makes.
_EMPTY = 0x7FF5A5A5_7FA5A5A5
_LOOK_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 60


def is_on_a_device(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return bool(value.device.type not in ("cpu", "meta") and value.numel() == 1)


class _Value(NamedTuple):
    append: Callable[[records.Scalars], None]
    call: records.Scalars
    name: str
    slot: int
    dtype: str
    is_last: bool


class DeviceQueue:
    """A ring of slots, which is emptied in the order that it was filled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._values: collections.deque[_Value] = collections.deque()
        self._next_slot = 0
        self._is_watched = False
        torch = sys.modules["torch"]
        with torch.inference_mode(False):  # Or it could be written only in that mode.
            pinned = torch.cuda.is_available()
            self._ring = torch.empty(_SLOTS, 1, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._words = self._ring.numpy()

    def add(
        self,
        append: Callable[[records.Scalars], None],
        call: records.Scalars,
        tensors: Mapping[str, Any],
    ) -> None:
        torch = sys.modules["torch"]
        with self._lock:
            for place, (name, tensor) in enumerate(tensors.items(), 1):
                if len(self._values) == _SLOTS:
                    self.flush()
                slot, self._next_slot = self._next_slot, (self._next_slot + 1) % _SLOTS
                dtype = "float64" if tensor.dtype is torch.float64 else "float32"
                dtype = dtype if tensor.dtype.is_floating_point else "int64"
                self._words[slot] = _EMPTY
                target = self._ring[slot].view(getattr(torch, dtype))[:1]
                target.copy_(tensor.detach().reshape(1).to(target.dtype), non_blocking=True)
                is_last = place == len(tensors)
                self._values.append(_Value(append, call, checked_name(name), slot, dtype, is_last))
            if not self._is_watched:
                with contextlib.suppress(RuntimeError):  # No thread starts once Python is exiting.
                    Background("gpu", self._watch).start()
                    self._is_watched = True

    def flush(self) -> None:
        """Wait for every value. A device that has failed sends none, so the wait has an end."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        with self._lock:
            while self._write_arrivals():
                if time.monotonic() > deadline:
                    logger.warning("%d values never came from the GPU.", len(self._values))
                    self._values.clear()
                time.sleep(0.001)

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                self._is_watched = False  # After an error too, the next value starts a thread.
                if not self._write_arrivals():
                    return
                self._is_watched = True

    def _write_arrivals(self) -> bool:
        """Return whether any value is still to come."""
        while self._values and self._words[self._values[0].slot, 0] != _EMPTY:
            value = self._values.popleft()
            value.call.values[value.name] = float(self._words[value.slot].view(value.dtype)[0])
            if value.is_last:
                value.append(value.call)
        return bool(self._values)


# By process: what a forked child inherited is its parent's to log.
_queues: dict[int, DeviceQueue] = {}


def add(
    append: Callable[[records.Scalars], None], group: str, step: int, tensors: Mapping[str, Any]
) -> None:
    """Give `append` the tensors' present values, once the device has computed them."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() and cuda.is_current_stream_capturing():
        _warn_of_capture()
    else:
        queue = _queues.get(processes.own_pid) or _queues.setdefault(
            processes.own_pid, DeviceQueue()
        )
        queue.add(append, records.Scalars(group, step, time.time(), {}), tensors)


@atexit.register
def flush() -> None:
    if queue := _queues.get(processes.own_pid):
        queue.flush()


@functools.cache
def _warn_of_capture() -> None:
    logger.warning(
        "GPU values that are logged while a CUDA graph is being captured are left out, as nothing "
        "is computed then. Log them after each replay."
    )

"""The state that every contender saves, and the clock around each save."""

import resource
import sys
import time

import psutil
import torch
from torch import nn

from benchmarks.support.turns import Turns

_LAYERS, _WIDTH = 125, 1000
STATE_BYTES = _LAYERS * _WIDTH * _WIDTH * torch.float32.itemsize
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(_LAYERS)))


class Stopwatch:
    """Make it once the model exists: memory is counted from then on."""

    def __init__(self) -> None:
        self._turns = Turns()
        self._resident = psutil.Process().memory_info().rss

    def start(self) -> None:
        self._began = time.perf_counter()

    def stop(self) -> None:
        self._blocked = time.perf_counter() - self._began

    def hand_back(self) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
        self._turns.hand_back(seconds=self._blocked, extra_bytes=peak - self._resident)

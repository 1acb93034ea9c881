"""Compare two runs of one series: which series can be equal, which points pair, which differ."""

import re

import numpy as np
from numpy.typing import NDArray

from undeterred.catalog.series import Series
from undeterred.journal.records import SYSTEM

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These are searched for in a name's words, joined by spaces.
_MEASUREMENT = re.compile(
    r"\b((wall|run|up|clock)?time(s|r|stamp)?|timings?|wall|wallclock|duration|elapsed|latency|eta"
    r"|dt|seconds?|secs?|[mun]s|millis(econds)?|minutes|hours|per (s|min|minute|hour|day)|wait"
    r"|throughput|speed|[fstwiq]ps|[gt]?flops|mfu|hfu|perf|profil(e|er|ing)"
    r"|mem|memory|v?ram|rss|[kmg]i?b|cpu|gpu|cuda|disk|util|utili[sz]ation|watts?|pid)\b|\w s$"
)
# A duration or a speed may also be what a model predicts.
_RESULT = re.compile(r"\b(loss|acc|accuracy|err|error|mae|r?mse|score|reward|ppl|perplexity|lr)\b")


def is_measurement(group: str, name: str) -> bool:
    """Whether a series measures the machine, as timings and memory use do, and so never repeats."""
    words = " ".join(_WORD.findall(f"{group} {name}")).lower()
    if group == SYSTEM or name.startswith(("time/", "timing/")):
        return True
    results = [match.end() for match in _RESULT.finditer(words)]
    # The later word decides: `duration_loss` is a loss, and `loss_time` is a timing.
    return _MEASUREMENT.search(words, max(results, default=0)) is not None


def in_step_order(points: Series) -> Series:
    """The points sorted by step. Those of one step keep their order."""
    order = np.argsort(points.step, kind="stable")
    return Series(points.step[order], points.value[order], points.time[order])


def pairs(
    one: NDArray[np.int64], other: NDArray[np.int64]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The places of the sorted steps that both have. Those of a repeated step pair in order."""
    repeats = np.arange(len(one)) - one.searchsorted(one)
    partners = other.searchsorted(one) + repeats
    has_partner = partners < other.searchsorted(one, side="right")
    return np.flatnonzero(has_partner), partners[has_partner]


def differ(one: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which values differ, bit for bit, except that any NaN equals any other."""
    unequal: NDArray[np.bool_] = one.view(np.int64) != other.view(np.int64)
    return unequal & ~(np.isnan(one) & np.isnan(other))

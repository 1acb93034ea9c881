"""Print results as Markdown, with what they were measured on."""

import os
import platform
import statistics
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil

MEGABYTE = 10**6


def median_ratio(values: Sequence[float], baseline: Sequence[float]) -> float:
    """Each value is compared with the baseline's of its own round, which cancels drift."""
    return statistics.median(value / base for value, base in zip(values, baseline, strict=True))


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def target(wording: str, is_met: bool) -> str:
    return f"{wording}: {'met' if is_met else '**missed**'}"


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], note: str, *peers: object
) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    software = [
        f"Undeterred {version('undeterred')}",
        f"PyTorch {version('torch')}",
        *map(str, peers),
        f"Python {platform.python_version()}",
    ]
    print(f"\n{note}\n{', '.join(software)}.\n{_hardware()}.")


def _hardware() -> str:
    memory = psutil.virtual_memory().total / 2**30
    return f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}"


def _processor() -> str:
    described = Path("/proc/cpuinfo")
    for line in described.read_text().splitlines() if described.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()

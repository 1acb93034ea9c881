"""What the servers hold and are sent. It runs in both environments, and both have NumPy."""

from collections.abc import Sequence

import numpy as np

from benchmarks.tracking import work

CLIENTS = 100
LONGER = 10  # Undeterred also holds a series this many times as long.
SPIKE = 1000.0


def series_name(points: int) -> str:
    return f"series-{points}"


def spike_step(points: int) -> int:
    """Off any round number, where even sampling would find it by luck."""
    return points // 3 + 7


def spiked_loss(points: int) -> Sequence[float]:
    losses = work.noisy_loss(points)
    losses[spike_step(points)] = SPIKE
    return losses


def step_times(points: int, end: float) -> np.ndarray:
    """In seconds, and as uneven as a real run's, so that they compress no better."""
    steps = np.random.default_rng(0).normal(work.STEP_SECONDS, work.STEP_DEVIATION, points)
    return end - steps.sum() + steps.cumsum()


def client_name(number: int) -> str:
    return f"client-{number}"


def client_values(number: int, calls: int) -> dict[str, Sequence[float]]:
    """No two series are alike, so a point that reaches the wrong one is noticed."""
    first_seed = number * len(work.METRICS)
    seeds = enumerate(work.METRICS, first_seed)
    return {metric: work.noisy_loss(calls, seed) for seed, metric in seeds}

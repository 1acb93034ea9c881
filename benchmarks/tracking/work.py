"""What every tracker is given. It runs in peers' environments, so it needs no package."""

import math
import random
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

STORE = Path("store").absolute()
PROJECT = "benchmark"
HPARAMS = {"lr": 0.003, "batch_size": 32, "layers": 4, "dropout": 0.1, "optimizer": "adam"}
METRICS = ("loss", *(f"metric_{number}" for number in range(1, 10)))
STEP_SECONDS, STEP_DEVIATION = 0.05, 0.005
VALIDATIONS = 10
LR_LIMIT, LOSS_LIMIT = 0.01, 0.3

Log = Callable[[dict[str, float], int], object]
Curve = tuple[Sequence[int], Sequence[float]]


@dataclass(frozen=True)
class Trial:
    name: str
    hparams: dict[str, float | str]
    validation_losses: list[float]

    def is_good(self) -> bool:
        return self.hparams["lr"] < LR_LIMIT and self.validation_losses[-1] < LOSS_LIMIT


def noisy_loss(points: int, seed: int = 0) -> Sequence[float]:
    """Falling float32 values, with noise of up to a half either way."""
    draw = random.Random(seed).random
    trend = (0.1 + 2 * math.exp(-5 * step / points) for step in range(points))
    return array("f", (level * (0.5 + draw()) for level in trend))


def trials(count: int) -> list[Trial]:
    """About a fifth are good."""
    source = random.Random(0)

    def draw(number: int) -> Trial:
        hparams, last = {**HPARAMS, "lr": 10 ** source.uniform(-4, -1)}, source.random()
        losses = [last + 0.1 * to_go for to_go in reversed(range(VALIDATIONS))]
        return Trial(f"trial-{number}", hparams, losses)

    return [draw(number) for number in range(count)]

"""A trial that notes when it was built and when it got its first batch, then waits to be killed."""

import time

import torch

from benchmarks.support.tiny_trial import TinyTrial
from benchmarks.support.turns import Turns
from undeterred import pytorch


class InterruptedTrial(TinyTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.built = time.time()
        self.first_batch = 0.0
        self.last_batch = context.get_hparam("killed_at")
        super().__init__(context)

    def train_batch(
        self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int
    ) -> dict[str, torch.Tensor]:
        self.first_batch = self.first_batch or time.time()
        if batch_idx == self.last_batch:
            resumed_at = self.context.get_initial_batch()
            Turns().hand_back(built=self.built, first_batch=self.first_batch, resumed_at=resumed_at)
        # No update: a resume does not depend on it, and the depth is reached several times sooner.
        return {"loss": batch[0].sum()}

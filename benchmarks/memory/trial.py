"""A tiny trial that stops now and then to have its memory read."""

import psutil
import torch

from benchmarks.support.tiny_trial import TinyTrial
from benchmarks.support.turns import Turns


class LongTrial(TinyTrial):
    def train_batch(
        self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int
    ) -> dict[str, torch.Tensor]:
        if batch_idx == 0:
            self.turns = Turns()
            self.batches_per_turn = self.context.get_hparam("batches_per_turn")
        elif batch_idx % self.batches_per_turn == 0:
            self.turns.hand_back(resident=psutil.Process().memory_info().rss)
        return super().train_batch(batch, epoch_idx, batch_idx)

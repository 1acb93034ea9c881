"""The work of `work.with_torch`, as a trial class."""

import time

import torch

from benchmarks.search_overhead import work
from benchmarks.support.tiny_trial import BATCH_SIZE, TinyTrial


class ShortTrial(TinyTrial):
    samples = BATCH_SIZE

    def train_batch(
        self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int
    ) -> dict[str, torch.Tensor]:
        time.sleep(work.SECONDS)
        return super().train_batch(batch, epoch_idx, batch_idx)

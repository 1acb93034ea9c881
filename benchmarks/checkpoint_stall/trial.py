"""A trial whose batches do nothing, so that the gap between two is a report and a checkpoint."""

import torch

from benchmarks.checkpoint_stall import task
from benchmarks.support.file_list import file_list
from benchmarks.support.tiny_trial import TinyTrial
from undeterred import pytorch


class LargeTrial(TinyTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        super().__init__(context)
        context.wrap_model(task.model())
        self.holds = context.get_hparam("holds")
        self.teacher = task.model().requires_grad_(False) if self.holds == "teacher" else None

    def build_training_data_loader(self) -> pytorch.DataLoader:
        loader = super().build_training_data_loader()
        loader.dataset.files = file_list() if self.holds == "list" else []
        return loader

    def train_batch(
        self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int
    ) -> dict[str, torch.Tensor]:
        if batch_idx == 0:
            self.stopwatch = task.Stopwatch()
        else:
            self.stopwatch.stop()
            self.stopwatch.hand_back()
        self.stopwatch.start()
        return {"loss": batch[0].sum()}

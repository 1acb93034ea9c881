"""A trial that does next to nothing itself, so that what is measured is Undeterred's."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from undeterred import pytorch

BATCH_SIZE = 8


class TinyTrial(pytorch.PyTorchTrial):
    samples = 50_000

    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self.model = context.wrap_model(nn.Linear(4, 1, bias=False))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), lr=1e-6))

    def build_training_data_loader(self) -> pytorch.DataLoader:
        dataset = TensorDataset(torch.randn(self.samples, 4))
        return pytorch.DataLoader(dataset, BATCH_SIZE, shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(TensorDataset(torch.randn(BATCH_SIZE, 4)), BATCH_SIZE)

    def train_batch(
        self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int
    ) -> dict[str, torch.Tensor]:
        loss = self.model(batch[0]).sum()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"loss": self.model(batch[0]).sum()}

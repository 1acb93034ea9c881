"""A small network with all that an exact resume must restore: shuffling, dropout, Adam."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import undeterred
from chaos.trials import witness
from undeterred import pytorch
from undeterred.harness import Trainer


class Witness(undeterred.Callback):
    def on_train_metrics(
        self, trainer: Trainer, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        if trainer.context.distributed.rank == 0:
            first = trainer.global_step - len(batch_metrics) + 1
            for step, metrics in enumerate(batch_metrics, first):
                witness.acknowledge("training", "loss", step, metrics["loss"])

    def on_validate_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self._loss = metrics["loss"]

    def on_validate_end(self, trainer: Trainer, model: Any, loop: Any) -> None:
        if trainer.context.distributed.rank == 0:
            witness.acknowledge("validation", "loss", trainer.global_step, self._loss)


class Network(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        layers = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1))
        self.model = context.wrap_model(layers)
        adam = torch.optim.Adam(self.model.parameters(), lr=context.get_hparam("rate") / 10)
        self.optimizer = context.wrap_optimizer(adam)

    def build_callbacks(self) -> dict[str, Any]:
        return {"witness": Witness()}

    def build_training_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(_samples(136), 4, shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(_samples(10), 4)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        witness.dawdle()
        metrics = self.evaluate_batch(batch)
        self.context.backward(metrics["loss"])
        self.context.step_optimizer(self.optimizer)
        return metrics

    def evaluate_batch(self, batch: Any) -> dict[str, Any]:
        return {"loss": nn.functional.mse_loss(self.model(batch[0]), batch[1])}


def _samples(count: int) -> TensorDataset:
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())

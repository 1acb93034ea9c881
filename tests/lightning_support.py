"""A model whose logged values are known beforehand."""

import torch
from torch.utils.data import DataLoader

from undeterred.clearml import Logger

VALIDATION_LOSSES = [3.0, 1.0, 2.0]
QUIET = {
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "log_every_n_steps": 1,
}


def batches(count=2):
    return DataLoader(torch.ones(count, 1))


class Scripted:
    """Goes before either package's LightningModule."""

    def __init__(self, error=None):
        super().__init__()
        self.error = error
        self.layer = torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        if self.error:
            raise self.error
        self.log("loss", float(10 + self.global_step))
        self.logger.log_metric("rank", "writer", self.global_rank)
        Logger.current_logger().report_scalar("task", "writer", self.global_rank, 0)
        return self.layer(batch).sum()

    def on_train_epoch_end(self):
        self.log("after_validation", 1.0)

    def validation_step(self, batch):
        self.log("loss", VALIDATION_LOSSES[self.current_epoch])

    def test_step(self, batch):
        self.log("loss", 7.0)


def points(trial, name, group="training"):
    series = trial.series(name, group)
    return list(zip(series.step.tolist(), series.value.tolist(), strict=True))

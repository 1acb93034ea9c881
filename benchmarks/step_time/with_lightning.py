"""Lightning with no progress bar or checkpoints. Its CSV logger records each loss."""

import sys

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from benchmarks.step_time import task


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = task.model()
        self.timed_loss = task.TimedLoss()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.timed_loss(self.model, batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return task.optimizer(self.model)


def main(kind: str) -> None:
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=task.EPOCHS,
        logger=CSVLogger("."),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), DataLoader(task.dataset(kind), task.BATCH_SIZE, shuffle=True))


if __name__ == "__main__":
    main(sys.argv[1])

"""Classify scikit-learn's 8x8 digits with Lightning, as a trial that can be paused and searched.

undeterred run examples/lightning/const.yaml
python examples/lightning/train.py
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import undeterred
from undeterred.lightning import DetCallback

DEFAULTS = {"learning_rate": 3e-3, "width": 64, "dropout": 0.1}


class Classifier(lightning.LightningModule):
    def __init__(self, learning_rate, width, dropout):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.learning_rate)

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        accuracy = (self.layers(images).argmax(1) == labels).float().mean()
        self.log("accuracy", accuracy, sync_dist=True)


def main():
    info = undeterred.get_cluster_info()
    lightning.seed_everything(0)
    pixels, digits = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits))
    train, validation = random_split(dataset, [0.8, 0.2])

    trainer = lightning.Trainer(
        callbacks=DetCallback(),
        max_epochs=8,
        devices=max(len(info.slot_ids), 1) if info else 1,
        log_every_n_steps=10,
        # The trial keeps the metrics and the checkpoints.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=info is None,
    )
    model = Classifier(**(info.trial.hparams if info else DEFAULTS))
    trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(validation, 256))


if __name__ == "__main__":
    main()

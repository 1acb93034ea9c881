"""Classify scikit-learn's 8x8 digits with Lightning, and track the fit and the test as one trial.

python examples/tracking/lightning_script.py --epochs 10
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import undeterred.client
from undeterred.lightning import Logger


class Classifier(lightning.LightningModule):
    def __init__(self, width, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.learning_rate)

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean())

    test_step = validation_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    pixels, digits = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits))
    train, validation, test = random_split(dataset, [0.7, 0.15, 0.15])

    logger = Logger(project_name="digits", task_name="lightning")
    for name, part in {"train": train, "validation": validation, "test": test}.items():
        logger.run.log_split(name, part.indices)
    logger.log_image("samples", "first", train[0][0].view(8, 8))

    trainer = lightning.Trainer(
        logger=logger,
        callbacks=ModelCheckpoint(monitor="accuracy", mode="max"),
        max_epochs=arguments.epochs,
        log_every_n_steps=10,
        devices=1,
    )
    model = Classifier(width=64, learning_rate=1e-2)
    trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(validation, 256))
    trainer.test(model, DataLoader(test, 256), ckpt_path="best")

    trial = undeterred.client.get_trial(logger.run.id)
    best = trial.artifact("checkpoint-best-accuracy").metadata
    print(f"Trial {trial.id} did best in validation at step {best['step']}: {best['score']:.3f}")
    print(f"Its test accuracy is {trial.series('accuracy', 'test').value[-1]:.3f}")


if __name__ == "__main__":
    main()

"""A small CNN on MNIST, with a random train/validation split and an F1 score for each class."""

import data
import torch
from torch import nn
from torch.utils.data import random_split

from undeterred import pytorch

CLASSES = 10


class PerClassF1(pytorch.MetricReducer):
    """F1 is not a mean of batches, so the confusion matrix is added up and scored once."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.confusion = torch.zeros(CLASSES, CLASSES, dtype=torch.int64)

    def update(self, labels: torch.Tensor, predictions: torch.Tensor) -> None:
        pairs = torch.bincount(labels * CLASSES + predictions, minlength=CLASSES**2)
        self.confusion = self.confusion.to(pairs.device) + pairs.reshape(CLASSES, CLASSES)

    def per_slot_reduce(self) -> torch.Tensor:
        return self.confusion.cpu()

    def cross_slot_reduce(self, per_slot_metrics: list[torch.Tensor]) -> dict[str, float]:
        confusion = torch.stack(per_slot_metrics).sum(0).double()
        scores = 2 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1))
        return {f"f1_{label}": score for label, score in enumerate(scores.tolist())}


class MnistTrial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        filters, dropout = context.get_hparam("filters"), context.get_hparam("dropout")
        self.model = context.wrap_model(
            nn.Sequential(
                nn.Conv2d(1, filters, 3, padding=1),
                nn.ReLU(),
                nn.MaxPool2d(2),
                nn.Conv2d(filters, 2 * filters, 3, padding=1),
                nn.ReLU(),
                nn.MaxPool2d(2),
                nn.Flatten(),
                nn.Linear(2 * filters * 7 * 7, 128),
                nn.ReLU(),
                nn.Dropout(dropout),
                nn.Linear(128, CLASSES),
            )
        )
        self.optimizer = context.wrap_optimizer(
            torch.optim.Adam(self.model.parameters(), lr=context.get_hparam("learning_rate"))
        )
        self.f1 = context.wrap_reducer(PerClassF1(), for_training=False)

    def split(self) -> None:
        """Undeterred records this split, and gives every trial and restart the same one."""
        settings = self.context.get_data_config()
        held_out = settings.get("validation_fraction", 0.2)
        digits = data.load(settings.get("path"))
        self.training_set, self.validation_set = random_split(digits, [1 - held_out, held_out])

    def build_training_data_loader(self) -> pytorch.DataLoader:
        self.split()
        size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(self.training_set, batch_size=size, shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(self.validation_set, batch_size=256)

    def train_batch(
        self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int
    ) -> dict[str, torch.Tensor]:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.model(images), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor | float]:
        images, labels = batch
        scores = self.model(images)
        self.f1.update(labels, scores.argmax(dim=1))
        return {
            "accuracy": 1 - pytorch.error_rate(scores, labels),
            "validation_loss": nn.functional.cross_entropy(scores, labels),
        }

"""The model, data and clock that every contender uses."""

import time

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from benchmarks.support.file_list import file_list
from benchmarks.support.turns import Turns

BATCH_SIZE = 32
BATCHES_PER_EPOCH = 1000
# More than any run has turns for.
EPOCHS = 10_000


class OrdinaryDataset(Dataset):
    """The same samples, from a class that no loop can see into."""

    def __init__(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        self.features, self.labels = features, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.features[index], self.labels[index]


class ListingDataset(OrdinaryDataset):
    """It also holds a million-item list, as one of image files does."""

    def __init__(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        super().__init__(features, labels)
        self.files = file_list()


def tensors() -> tuple[torch.Tensor, torch.Tensor]:
    samples, seeded = BATCH_SIZE * BATCHES_PER_EPOCH, torch.Generator().manual_seed(0)
    features = torch.randn(samples, 64, generator=seeded)
    return features, torch.randint(10, (samples,), generator=seeded)


def dataset(kind: str) -> Dataset:
    kinds = {"ordinary": OrdinaryDataset, "listing": ListingDataset, "TensorDataset": TensorDataset}
    return kinds[kind](*tensors())


def model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def optimizer(trained: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(trained.parameters(), lr=0.01)


class TimedLoss:
    """Computes each batch's loss, and ends a turn after an epoch's worth of them.

    The clock runs from one call to a later one, so all that a loop does in between is counted.
    """

    def __init__(self) -> None:
        self._turns: Turns | None = None
        self._batches = 0
        self._began = 0.0

    def __call__(self, trained: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        if self._batches % BATCHES_PER_EPOCH == 0:
            self._next_turn()
        self._batches += 1
        features, labels = batch
        return nn.functional.cross_entropy(trained(features), labels)

    def _next_turn(self) -> None:
        if self._turns is None:
            self._turns = Turns()
        else:
            self._turns.hand_back(seconds=(time.perf_counter() - self._began) / BATCHES_PER_EPOCH)
        self._began = time.perf_counter()

"""The loop that a user writes with no framework. It keeps its losses in a list."""

import sys
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from benchmarks.step_time import task


class SlicedTensors:
    """The least that shuffled batches can cost: one permutation an epoch, and no loader."""

    def __init__(self) -> None:
        self._features, self._labels = task.tensors()

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for rows in torch.randperm(len(self._labels)).split(task.BATCH_SIZE):
            yield [self._features[rows], self._labels[rows]]


def main(kind: str) -> None:
    if kind == "sliced":
        batches = SlicedTensors()
    else:
        batches = DataLoader(task.dataset(kind), task.BATCH_SIZE, shuffle=True)
    model, timed_loss, losses = task.model(), task.TimedLoss(), []
    optimizer = task.optimizer(model)
    for _ in range(task.EPOCHS):
        for batch in batches:
            loss = timed_loss(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())


if __name__ == "__main__":
    main(sys.argv[1])

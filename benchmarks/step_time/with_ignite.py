"""A bare Ignite engine. It keeps its losses in a list."""

import sys

import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader

from benchmarks.step_time import task


def main(kind: str) -> None:
    model, timed_loss, losses = task.model(), task.TimedLoss(), []
    optimizer = task.optimizer(model)

    def step(engine: Engine, batch: list[torch.Tensor]) -> float:
        loss = timed_loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    engine = Engine(step)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(engine.state.output))
    engine.run(DataLoader(task.dataset(kind), task.BATCH_SIZE, shuffle=True), task.EPOCHS)


if __name__ == "__main__":
    main(sys.argv[1])

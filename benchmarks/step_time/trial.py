"""One trial class for Undeterred, as an entrypoint, and for Determined's local Trainer."""

import sys

import torch
from determined import pytorch

from benchmarks.step_time import task


class ClassifierTrial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self.model = context.wrap_model(task.model())
        self.optimizer = context.wrap_optimizer(task.optimizer(self.model))
        self.dataset = task.dataset(context.get_hparam("dataset"))
        self.timed_loss = task.TimedLoss()

    def build_training_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(self.dataset, task.BATCH_SIZE, shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(self.dataset, task.BATCH_SIZE)

    def train_batch(
        self, batch: list[torch.Tensor], epoch_idx: int, batch_idx: int
    ) -> dict[str, torch.Tensor]:
        loss = self.timed_loss(self.model, batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        raise NotImplementedError("The benchmark ends before the first validation.")


def main(kind: str) -> None:
    with pytorch.init(hparams={"dataset": kind}) as context:
        pytorch.Trainer(ClassifierTrial(context), context).fit(
            max_length=pytorch.Epoch(task.EPOCHS), reporting_period=pytorch.Batch(100)
        )


if __name__ == "__main__":
    main(sys.argv[1])

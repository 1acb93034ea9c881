"""A model that a careless resume would change: dropout, shuffling, noisy data and schedulers."""

import torch
from torch.utils.data import DataLoader, Dataset

QUIET = {
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "logger": False,
    "log_every_n_steps": 1,
}


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(2)


def loaders(**options):
    """Four steps to an epoch."""
    return DataLoader(Noisy(), 2, shuffle=True, **options), DataLoader(Noisy(), 8)


class Fragile:
    """Goes before either package's LightningModule. `actions` are called as their steps begin."""

    def __init__(self, actions=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
        self.register_buffer("average", torch.zeros(()))
        self.actions = actions or {}
        self.losses, self.errors = {}, {}
        # Of this attempt alone: a checkpoint cannot reach a list through its methods.
        steps = []
        self.note_step, self.steps_trained = steps.append, steps.copy

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99, factor=0.7)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": plateau, "monitor": "error"},
        ]

    def training_step(self, batch):
        self.actions.get(self.global_step + 1, int)()
        self.note_step(self.global_step + 1)
        loss = self.layers(batch).square().mean()
        self.losses[self.global_step + 1] = loss.item()
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.layers[1].bias.detach()[0], 0.5)

    def validation_step(self, batch):
        error = self.layers(batch).abs().mean()
        if not self.trainer.sanity_checking:
            self.errors[self.global_step] = error.item()
        self.log("error", error, batch_size=1, sync_dist=True)

    test_step = validation_step

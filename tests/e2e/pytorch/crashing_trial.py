"""The code of the experiments in test_crashes.py: a noisy trial that kills itself on cue.

Each attempt carries out the next entry of `data.crashes`, a (how, step, rank). Every rank notes
what it trains and validates on in the folder `data.notes`.
"""

import json
import os
import signal
import threading
import uuid
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import random_split
from torch_support import Augmented, Classifier, network, samples

from undeterred import pytorch
from undeterred.pytorch._controller import BACKGROUND_BYTES


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Tripwire:
    """Callback state that acts while its checkpoint's file is open for writing."""

    def __init__(self, act):
        self.act = act

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        self.act()


class Crashing(Classifier, pytorch.PyTorchCallback):
    def __init__(self, context):
        super().__init__(context)
        self.settings = settings = context.get_data_config()
        rank = context.distributed.rank
        self.notes = Path(settings["notes"], f"{rank}.jsonl")
        attempt = self.notes.read_text().count('"start"') if self.notes.exists() else 0
        self.note("start", context.get_initial_batch())
        print(f"hello from {rank}")
        how, step, victim = (*settings["crashes"], (None, None, None))[attempt]
        self.crash = (how, step) if victim == rank else None
        self.writing = threading.Event()

        decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        context.wrap_lr_scheduler(decay, pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH)
        generator = torch.Generator()
        if settings.get("entropy"):
            generator.manual_seed(uuid.uuid4().int % 2**31)  # No pinning sees through this.
        self.training, self.validation = random_split(Augmented(samples(80)), [64, 16], generator)

    def note(self, *entry):
        with self.notes.open("a") as file:
            print(json.dumps(entry), file=file)

    def make_model(self):
        model = nn.Sequential(nn.BatchNorm1d(4), network(dropout=0.3))
        if self.context.get_data_config().get("large"):
            model.ballast = nn.Parameter(torch.zeros(BACKGROUND_BYTES // 4), requires_grad=False)
        return model

    def build_callbacks(self):
        return {"own": self}

    def build_training_data_loader(self):
        size, workers = self.context.get_per_slot_batch_size(), self.settings.get("workers", 0)
        return pytorch.DataLoader(self.training, size, shuffle=True, num_workers=workers)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(self.validation, 3)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if self.crash == ("background", batch_idx - 2):
            assert self.writing.wait(60)
            die()
        if self.crash == ("train", batch_idx):
            die()
        self.note("train", batch_idx, batch[2].tolist())
        return super().train_batch(batch, epoch_idx, batch_idx)

    def evaluate_batch(self, batch):
        if self.crash == ("raise", self.steps):
            raise KeyError("the real cause")
        self.note("validate", self.steps, batch[2].tolist())
        return super().evaluate_batch(batch)

    @property
    def steps(self):
        return self.context.current_train_batch() + 1

    def state_dict(self):
        if self.crash == ("write", self.steps):
            return {"tripwire": Tripwire(die)}
        if self.crash == ("background", self.steps):
            return {"tripwire": Tripwire(self.stall)}
        return {}

    def stall(self):
        self.writing.set()
        threading.Event().wait()

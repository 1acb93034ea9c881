"""A trial made of researchers' habits, which the hyperparameter `case` draws at random.

With `data.notes`, it kills itself at a random batch, once or twice.
"""

import collections
import copy
import itertools
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import data

from undeterred import pytorch

HABITS = (
    *("counter", "scheduler", "teacher", "unfreeze", "new_group", "labels", "replay_buffer"),
    *("helper", "layer_state", "own_optimizer", "lazy_file", "scaled_to_first_batch", "plateau"),
    *("start_hook", "global_generator", "dataset_generator", "collator", "difficulty", "cache"),
    *("growth", "relabelling", "mined_set", "cycle", "second_loader", "bypass"),
)
SAMPLERS = (
    *("sequential", "shuffled", "curriculum", "mined", "pool", "distributed"),
    *("own_generator", "adaptive", "buckets", "hardest_first"),
    *("stream", "stream_by_epoch", "endless_stream"),
)
SIZE, BATCH, WORDS = 40, 3, ["cat", "dog", "bird", "fish"]
NOISE = np.random.default_rng(3)


class Plan:
    def __init__(self, case):
        draw = random.Random(case)
        self.habits = set(draw.sample(HABITS, draw.randint(2, 9)))
        self.sampler = draw.choice(SAMPLERS)
        self.workers = draw.choice((0, 0, 1, 2))
        self.persistent = bool(self.workers) and draw.random() < 0.5
        self.loader_class = draw.choice((pytorch.DataLoader, data.DataLoader))
        self.length = draw.choice((20, 21, 24))
        # As shares of the shortest trial that any plan makes.
        self.kills = sorted(draw.random() for _ in range(draw.choice((1, 1, 2))))

    def __repr__(self):
        return f"{self.sampler}, {self.workers} workers, {sorted(self.habits)}"


class Samples(data.Dataset):
    def __init__(self, plan):
        self.habits, self.length = plan.habits, plan.length
        self.features = torch.randn(SIZE, 4, generator=torch.Generator().manual_seed(0))
        self.labels = [{"word": WORDS[index % 4]} for index in range(SIZE)]
        self.scores = np.ones(SIZE)
        self.rng, self.strength, self.decoded = np.random.default_rng(0), 0.0, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        features = self.features[index]
        if "cache" in self.habits:
            features = self.decoded.setdefault(int(index), features * 2)
        if "dataset_generator" in self.habits:
            features = features + torch.tensor(self.rng.normal(size=4)).float()
        if "global_generator" in self.habits:
            features = features + NOISE.random()
        features = features + self.strength * torch.rand(4)
        return features, WORDS.index(self.labels[index]["word"]), int(index)


class Collator:
    def __init__(self):
        self.random = random.Random(1)

    def __call__(self, samples):
        features, *rest = data.default_collate(samples)
        return features * self.random.uniform(0.5, 1.5), *rest


class OwnGenerator(data.Sampler):
    def __init__(self, samples):
        self.samples, self.rng, self.passes = samples, np.random.RandomState(1), 0

    def __len__(self):
        return len(self.samples)

    def __iter__(self):
        yield from np.roll(self.rng.permutation(len(self)), self.passes).tolist()
        self.passes += 1


class Adaptive(OwnGenerator):
    """Each draw follows the scores as they are at that moment."""

    def __iter__(self):
        for _ in range(len(self)):
            scores = self.samples.scores[: len(self)]
            yield int(self.rng.choice(len(scores), p=scores / scores.sum()))


class Buckets(OwnGenerator):
    """Its length is only an estimate."""

    def __len__(self):
        return len(self.samples) // BATCH

    def __iter__(self):
        indices = random.sample(range(len(self.samples)), len(self.samples))
        while indices:
            size = self.rng.randint(2, 5)
            yield indices[:size]
            del indices[:size]


class HardestFirst(OwnGenerator):
    def __init__(self, samples, model):
        super().__init__(samples)
        self.model = model

    def __iter__(self):
        with torch.no_grad():
            hardness = self.model[0](self.samples.features[: len(self)]).sum(1)
        return iter(hardness.argsort().tolist())


class Stream(data.IterableDataset):
    def __init__(self, samples, ranks):
        self.samples, self.rng = samples, random.Random(2)
        self.rank, self.size = ranks.rank, ranks.size

    def __len__(self):
        return len(self.samples) // self.size

    def order(self):
        return self.rng.sample(range(len(self.samples)), len(self.samples))

    def __iter__(self):
        worker = data.get_worker_info()
        own = itertools.islice(self.order(), self.rank, None, self.size)
        own = itertools.islice(own, worker.id, None, worker.num_workers) if worker else own
        return map(self.samples.__getitem__, own)


class StreamByEpoch(Stream):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return np.random.default_rng(self.epoch).permutation(len(self.samples)).tolist()


class EndlessStream(Stream):
    def order(self):
        while True:
            if self.samples.strength < self.rng.random() * 2:
                yield self.rng.randrange(len(self.samples))


class Warmup(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(8), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.calls += 1
            self.mean.lerp_(inputs.detach().mean(0), 0.2)
        return (inputs - self.mean) * min(self.calls / 10, 1)


class Meter:
    __slots__ = ("count", "total")

    def __init__(self):
        self.count, self.total = 0, 0.0


class Hooks(pytorch.PyTorchCallback):
    def __init__(self, trial):
        self.trial, self.best, self.stale = trial, None, 0

    def on_training_start(self):
        if "start_hook" in self.trial.plan.habits:
            self.trial.temperature = 2.0

    def on_training_epoch_start(self, epoch_idx):
        trial, plan = self.trial, self.trial.plan
        if "growth" in plan.habits and plan.sampler != "distributed":
            trial.samples.length = plan.length + (0, 7, -2, 4)[epoch_idx % 4]
        if "difficulty" in plan.habits:
            trial.samples.strength = epoch_idx / 5
        if plan.sampler == "curriculum":
            trial.sampler.weights = (torch.arange(plan.length - 2) % 3 == epoch_idx % 3).double()
        if plan.sampler == "pool":
            trial.sampler.indices = list(range(epoch_idx, plan.length - 3))
        if "unfreeze" in plan.habits and epoch_idx == 1:
            trial.net[0].requires_grad_(True)
        if "new_group" in plan.habits and epoch_idx == 2:
            trial.optimizer.add_param_group({"params": [trial.scale], "lr": 0.01})

    def on_training_epoch_end(self, epoch_idx):
        if "relabelling" in self.trial.plan.habits:
            self.trial.samples.labels[epoch_idx]["word"] = "cat"
            self.trial.samples.features[epoch_idx + 1] *= -1

    def on_validation_end(self, metrics):
        if "plateau" in self.trial.plan.habits:
            self.stale += self.best is not None and metrics["loss"] > self.best - 0.05
            self.best = metrics["loss"]
            self.trial.optimizer.param_groups[0]["lr"] = 0.02 / (1 + self.stale)


class Habitual(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context, self.plan = context, Plan(context.get_hparam("case"))
        habits = self.plan.habits
        middle = Warmup() if "layer_state" in habits else nn.BatchNorm1d(8)
        self.net = nn.Sequential(nn.Linear(4, 8), middle, nn.Dropout(0.2), nn.Linear(8, 4))
        self.net[0].requires_grad_("unfreeze" not in habits)
        self.teacher = copy.deepcopy(self.net).eval()
        self.model = context.wrap_model(self.net)
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.net.parameters(), 0.02))
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        self.scale, self.shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(4))
        self.own_optimizer = torch.optim.Adam([self.shift], 0.05)
        self.classes = {word: number for number, word in enumerate(set(WORDS))}
        self.samples, self.meter = Samples(self.plan), Meter()
        self.seen, self.temperature, self.mined = 0, 1.0, set()
        self.recent, self.turns = collections.deque(maxlen=3), itertools.cycle((1.0, 0.5, 2.0))
        self.is_downloaded = self.is_scaled = False
        self.extra = data.DataLoader(self.samples.features.clone(), 7, shuffle=True)
        self.extra_batches = iter(self.extra) if "second_loader" in habits else None
        self.kill_at = self._next_kill()

    def _next_kill(self):
        if not (notes := self.context.get_data_config().get("notes")):
            return None
        ranks = self.context.distributed
        note = Path(notes, f"{self.context.get_trial_id()}-{ranks.rank}")
        attempt = len(note.read_text()) if note.exists() else 0
        note.write_text("x" * (attempt + 1))
        if attempt >= len(self.plan.kills) or ranks.rank != attempt % ranks.size:
            return None
        return 1 + int(self.plan.kills[attempt] * (22 // ranks.size - 1))

    def build_callbacks(self):
        return {"hooks": Hooks(self)}

    def build_training_data_loader(self):
        plan, samples, ranks = self.plan, self.samples, self.context.distributed
        options = {"num_workers": plan.workers, "persistent_workers": plan.persistent}
        options |= {"collate_fn": Collator()} if "collator" in plan.habits else {}
        streams = {"stream": Stream, "stream_by_epoch": StreamByEpoch}
        if kind := (streams | {"endless_stream": EndlessStream}).get(plan.sampler):
            return plan.loader_class(kind(samples, ranks), BATCH, drop_last=True, **options)
        if plan.sampler == "buckets":
            return plan.loader_class(samples, batch_sampler=Buckets(samples), **options)
        weights = torch.ones(plan.length - 2, dtype=torch.float64)
        self.sampler = {
            "sequential": lambda: data.SequentialSampler(samples),
            "shuffled": lambda: data.RandomSampler(samples),
            "curriculum": lambda: data.WeightedRandomSampler(weights, plan.length),
            "mined": lambda: data.WeightedRandomSampler(weights, plan.length),
            "pool": lambda: data.SubsetRandomSampler(list(range(plan.length - 3))),
            "distributed": lambda: data.DistributedSampler(samples, ranks.size, ranks.rank),
            "own_generator": lambda: OwnGenerator(samples),
            "adaptive": lambda: Adaptive(samples),
            "hardest_first": lambda: HardestFirst(samples, self.net),
        }[plan.sampler]()
        return plan.loader_class(samples, BATCH, sampler=self.sampler, drop_last=True, **options)

    def build_validation_data_loader(self):
        return data.DataLoader(Samples(self.plan), 8)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        features, labels, indices = batch
        loss = self._loss(self._prepared(features), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self._keep_books(loss.item(), indices.tolist())
        inputs = features.double().sum() + indices.sum()
        return {"loss": loss, "inputs": inputs, "epoch": epoch_idx}

    def _prepared(self, features):
        habits = self.plan.habits
        if "lazy_file" in habits:
            if not self.is_downloaded:  # Another process is another machine.
                os.environ["DOWNLOADED"], self.is_downloaded = "0.9", True
            features = features * float(os.environ["DOWNLOADED"])
        if "scaled_to_first_batch" in habits and not self.is_scaled:
            self.net[3].weight.data /= max(
                self.context.distributed.allgather(features.std().item())
            )
            self.is_scaled = True
        if "replay_buffer" in habits:
            self.recent.append(features)
            features = features + 0.1 * random.choice(self.recent).mean()
        if "second_loader" in habits:
            if (extra := next(self.extra_batches, None)) is None:
                self.extra_batches = iter(self.extra)
                extra = next(self.extra_batches)
            features = features + extra.mean()
        return features

    def _loss(self, features, labels):
        habits = self.plan.habits
        if "labels" in habits:
            labels = torch.tensor([self.classes[WORDS[label]] for label in labels])
        if len(features) == 1:  # Batch normalisation needs two.
            features, labels = features.repeat(2, 1), labels.repeat(2)
        model = self.net if "bypass" in habits else self.model
        outputs = model(features) * self.scale / self.temperature + self.shift
        loss = nn.functional.cross_entropy(outputs, labels)
        if "teacher" in habits:
            loss = loss + (outputs - self.teacher(features).detach()).square().mean()
        if "counter" in habits:
            loss = loss * min(1, (self.seen + 1) / 15)
        if "helper" in habits:
            loss = loss * (1 + self.meter.total / (self.meter.count + 1))
        if "mined_set" in habits:
            loss = loss * (1 + next(iter(self.mined), 0) / 1000)
        return loss * next(self.turns) if "cycle" in habits else loss

    def _keep_books(self, loss, indices):
        habits = self.plan.habits
        self.seen += 1
        self.meter.count, self.meter.total = self.meter.count + 1, self.meter.total + min(loss, 1)
        self.mined.update(index * 16 for index in indices)
        self.temperature = max(self.temperature - 0.125, 1.0)
        if self.plan.sampler == "adaptive":
            self.samples.scores[indices] = 0.1 + loss
        if self.plan.sampler == "mined":
            self.sampler.weights[indices] = 0.1 + loss
        if "scheduler" in habits and "new_group" not in habits:
            self.scheduler.step()
        if "own_optimizer" in habits and self.seen % 3 == 0:
            self.own_optimizer.step()
            self.own_optimizer.zero_grad()
        for average, latest in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            average.data.lerp_(latest.data, 0.1)

    def evaluate_batch(self, batch):
        return {"loss": nn.functional.cross_entropy(self.model(batch[0]), batch[1])}

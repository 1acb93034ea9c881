"""Unusual objects that a trial holds: none breaks it, and each comes back after a resume."""

import itertools
import random
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torch_support import Classifier, fit, network, on_ranks, same, samples, variant

from undeterred import pytorch
from undeterred.pytorch import Batch


def resumes(trial, length, *steps, **options):
    """Resume at each step in turn, each time from the checkpoint of the attempt before."""
    options["checkpoint_period"] = Batch(list(steps))
    unbroken = last = fit(trial, length, **options)
    for step in steps:
        last = fit(trial, length, latest_checkpoint=last.checkpoints[step].uuid, **options)
        assert last.losses == unbroken.losses[step:], f"resume at {step}"
        assert same(last.weights, unbroken.weights)
    return unbroken


def found_bytes(done, step):
    return (Path(done.checkpoints[step].download()) / "found_state.zip").stat().st_size


class Wrapped(Dataset):
    def __init__(self):
        self.source = samples(20)

    def __len__(self):
        return 20


def test_transformers_model_with_hidden_states():
    from transformers import BertConfig, BertModel

    class Trial(Classifier):
        def make_model(self):
            sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
            return BertModel(BertConfig(vocab_size=20, num_hidden_layers=2, **sizes))

        def loss(self, batch):
            states = self.model(batch[2][:, None], output_hidden_states=True).hidden_states
            return nn.functional.cross_entropy(states[-2][:, 0], batch[1])

    resumes(Trial, 6, 3)


def test_pruning_in_training():
    class Trial(Classifier):
        def train_batch(self, batch, epoch_idx, batch_idx):
            if batch_idx == 2:
                prune.l1_unstructured(self.model[0], "weight", 0.5)
            return super().train_batch(batch, epoch_idx, batch_idx)

    resumes(Trial, 8, 4)


def test_gradient_hook_added_in_training():
    class Trial(Classifier):
        def train_batch(self, batch, epoch_idx, batch_idx):
            if batch_idx == 2:
                self.model[0].weight.register_hook(torch.sign)
            return super().train_batch(batch, epoch_idx, batch_idx)

    resumes(Trial, 8, 4)


class Recorder:
    def __call__(self, module, inputs, output):
        self.output = output


def test_object_that_a_start_hook_builds_keeps_its_identity():
    class Trial(Classifier):
        def build_callbacks(trial):
            class Start(pytorch.PyTorchCallback):
                def on_training_start(self):
                    trial.recorder = Recorder()
                    trial.model[0].register_forward_hook(trial.recorder)

            return {"start": Start()}

        def loss(self, batch):
            return super().loss(batch) + self.recorder.output.square().mean()

    resumes(Trial, 8, 4)


class Lazy(Wrapped):
    is_ready = False

    def __getitem__(self, index):
        if not self.is_ready:
            self.rng, self.is_ready = np.random.default_rng(0), True
        features, *rest = self.source[index]
        return features + self.rng.normal(), *rest


def test_generator_made_by_lazy_set_up():
    resumes(variant(training=lambda: DataLoader(Lazy(), batch_size=4)), 8, 4)


def test_flag_and_best_loss_of_a_first_validation():
    class Trial(Classifier):
        best, has_improved = float("inf"), False
        evaluate_batch = pytorch.PyTorchTrial.evaluate_batch

        def evaluate_full_dataset(self, data_loader):
            loss = sum(super(Trial, self).loss(batch).item() for batch in data_loader)
            self.has_improved = loss < self.best - 0.5
            if self.has_improved:
                self.best = loss
            else:
                self.optimizer.param_groups[0]["lr"] /= 2
            return {"validation_loss": loss}

    resumes(Trial, 10, 3, validation_period=Batch(2))


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.is_initialized = nn.Parameter(torch.zeros(4)), False

    def forward(self, x):
        if not self.is_initialized:
            self.shift.data.copy_(-x.mean(0))
            self.is_initialized = True
        return x + self.shift


def test_data_dependent_start_in_a_step_zero_validation():
    trial = variant(make_model=lambda self: nn.Sequential(ActNorm(), network()))
    resumes(trial, 8, 4, step_zero_validation=True)


class Mixed(Wrapped):
    """Mixes each sample with a recent one, as mosaic augmentation does."""

    def __init__(self):
        super().__init__()
        self.recent = []

    def __getitem__(self, index):
        features, *rest = self.source[index]
        self.recent.append(features.repeat(40_000))
        del self.recent[:-8]
        return features + random.choice(self.recent)[:4], *rest


def test_buffer_of_recent_samples_is_no_cache():
    resumes(variant(training=lambda: DataLoader(Mixed(), batch_size=4)), 8, 4)


class Paired(Wrapped):
    def __init__(self):
        super().__init__()
        self.for_images, self.for_masks = random.Random(7), random.Random(7)

    def __getitem__(self, index):
        return *self.source[index][:2], self.for_images.random() - self.for_masks.random()


def test_generators_with_one_seed_stay_in_step_in_workers():
    done = fit(variant(training=lambda: DataLoader(Paired(), batch_size=4, num_workers=1)), 2)
    assert done.trial.trained_on == [[0.0] * 4] * 2


class Delegate:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_object_that_pickles_and_does_not_unpickle():
    class Trial(Classifier):
        def loss(self, batch):
            self.last_batch = Delegate(batch)
            return super().loss(batch)

    resumes(Trial, 6, 3)


class Tracker:
    def state_dict(self):
        return {"best": self.best}

    def load_state_dict(self, state):
        self.best = state["best"]


def test_state_dict_that_is_not_ready_when_the_trial_is_built():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.tracker = Tracker()

        def loss(self, batch):
            self.tracker.best = 1
            return super().loss(batch)

    resumes(Trial, 4, 2)


def test_lists_that_hold_each_other():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            root = []
            root.append([root])
            self.node = root

        def loss(self, batch):
            self.node = self.node[0]
            return super().loss(batch)

    resumes(Trial, 5, 3)


def test_thread_that_fills_a_dict():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.prefetched = {}
            threading.Thread(target=self.prefetch, daemon=True).start()

        def prefetch(self):
            for n in itertools.count():
                if done.is_set():
                    return
                self.prefetched[n] = n
                self.prefetched.pop(n - random.randrange(900, 902), None)
                self.prefetched.pop(n - 902, None)
                time.sleep(0)

    done, was = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert len(fit(Trial, 20, checkpoint_period=Batch(1)).checkpoints) == 20
    finally:
        done.set()
        sys.setswitchinterval(was)


class Hardest(Sampler):
    def __init__(self, size):
        self.scores = np.zeros(size)

    def __len__(self):
        return 20

    def __iter__(self):
        return iter(np.argsort(-self.scores[:20], kind="stable").tolist())


class Mining(Classifier):
    size = 20

    def build_training_data_loader(self):
        self.sampler = Hardest(self.size)
        return DataLoader(samples(20), batch_size=4, sampler=self.sampler)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.sampler.scores[batch[2].numpy()] = -batch[0][:, 0].abs().numpy() - batch_idx
        return super().train_batch(batch, epoch_idx, batch_idx)


def test_scores_for_as_many_samples_as_imagenet_has():
    resumes(variant(Mining, size=1_281_167), 10, 2)


def test_repeated_first_batch_leaves_the_sampler_alone():
    class Trial(Mining):
        def train_batch(self, batch, epoch_idx, batch_idx):
            self.has_printed_shapes = True
            return super().train_batch(batch, epoch_idx, batch_idx)

    resumes(Trial, 10, 2)


def test_repeated_first_batch_is_loaded_where_the_first_one_was():
    class Counting(Wrapped):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return self.source[index]

    class Trial(Classifier):
        def build_training_data_loader(self):
            self.data = Counting()
            return DataLoader(self.data, batch_size=4, num_workers=1)

        def loss(self, batch):
            self.has_printed_shapes = True
            return super().loss(batch) + self.data.reads

    resumes(Trial, 4, 2)


class Relabelled(Wrapped):
    def __init__(self):
        super().__init__()
        self.labels = np.zeros(1_281_167, np.int64)

    def __getitem__(self, index):
        return *self.source[index][:2], self.labels[index]


def test_hook_that_changes_a_large_array_reaches_workers():
    class Trial(Classifier):
        def build_training_data_loader(self):
            self.data = Relabelled()
            return pytorch.DataLoader(self.data, batch_size=20, num_workers=1)

        def build_callbacks(trial):
            class Relabel(pytorch.PyTorchCallback):
                def on_training_epoch_start(self, epoch_idx):
                    trial.data.labels[:] = epoch_idx

            return {"relabel": Relabel()}

    assert [labels[0] for labels in fit(Trial, 3).trial.trained_on] == [0, 1, 2]


class Windows(IterableDataset):
    def __init__(self):
        self.source, self.stride = samples(200), 1

    def __iter__(self):
        place = 0
        while place < 200:
            yield self.source[place]
            place += self.stride


def test_stream_that_training_steers_within_a_pass():
    class Trial(Classifier):
        def build_training_data_loader(self):
            self.data = Windows()
            return DataLoader(self.data, batch_size=4)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.data.stride = 1 + batch_idx // 2
            return super().train_batch(batch, epoch_idx, batch_idx)

    resumes(Trial, 8, 5)


def test_second_loader_with_a_generator():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            seeded = torch.Generator().manual_seed(1)
            self.other = DataLoader(samples(12, 2), batch_size=4, shuffle=True, generator=seeded)
            self.batches = iter(self.other)

        def train_batch(self, batch, epoch_idx, batch_idx):
            if (other := next(self.batches, None)) is None:
                self.batches = iter(self.other)
                other = next(self.batches)
            return super().train_batch(other, epoch_idx, batch_idx)

    resumes(Trial, 12, 4)


def test_parameter_group_that_the_trial_holds():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.group = self.optimizer.param_groups[0]

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.group["lr"] *= 0.8
            return super().train_batch(batch, epoch_idx, batch_idx)

    resumes(Trial, 8, 4)


def test_average_kept_by_id():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.average = {id(p): p.detach().clone() for p in self.model.parameters()}

        def loss(self, batch):
            weight = self.model[0].weight
            average = self.average[id(weight)].lerp_(weight.detach(), 0.1)
            return super().loss(batch) + (weight - average).square().sum()

    resumes(Trial, 8, 4)


def test_view_does_not_bring_its_data_set_into_the_checkpoint():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.tokens = torch.zeros(10_000_000)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.window = self.tokens[batch_idx : batch_idx + 8]
            return super().train_batch(batch, epoch_idx, batch_idx)

    assert found_bytes(fit(Trial, 2), 2) < 2**20


def test_sliding_windows_are_not_copied_out():
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.windows = np.lib.stride_tricks.sliding_window_view(np.ones(100_000), 256)

    fit(Classifier, 1)
    tracemalloc.start()
    try:
        fit(Trial, 1)
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20  # The series takes 0.8 MB.
    finally:
        tracemalloc.stop()


def test_annotated_records_give_no_warning(caplog):
    class Annotated(Wrapped):
        def __init__(self):
            super().__init__()
            self.records = [{"boxes": [{"xy": [n, n]} for n in range(30)]} for _ in range(1000)]

        def __getitem__(self, index):
            return self.source[index]

    fit(variant(training=lambda: DataLoader(Annotated(), batch_size=4)), 1)
    assert "too deep" not in caplog.text


def holding(make, use=lambda thing, trial, batch: 0):
    class Trial(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.thing = make(self)

        def loss(self, batch):
            return super().loss(batch) * (1 + use(self.thing, self, batch))

    return Trial


@pytest.fixture
def as_fork(monkeypatch):
    """A plain script's resume takes the path of a fork, which is cheaper than an experiment."""
    from undeterred.pytorch._resume import Resume

    build = Resume.__init__

    def built_as_fork(self, *arguments):
        build(self, *arguments)
        self._is_fork = True

    monkeypatch.setattr(Resume, "__init__", built_as_fork)


def test_fork_keeps_a_setting_that_a_start_hook_reads(as_fork):
    class Trial(Classifier):
        def build_callbacks(trial):
            class Start(pytorch.PyTorchCallback):
                def on_training_start(self):
                    trial.weight = trial.context.get_hparam("weight")

            return {"start": Start()}

    first = fit(Trial, 2, hparams={"weight": 1})
    later = fit(Trial, 4, hparams={"weight": 2}, latest_checkpoint=first.checkpoints[2].uuid)
    assert later.trial.weight == 2


def test_fork_keeps_a_buffer_drawn_from_fresh_entropy(as_fork):
    class Trial(Classifier):
        def make_model(self):
            model = network()
            model.register_buffer("projection", torch.tensor(np.random.default_rng().random(9)))
            return model

    first = fit(Trial, 2, hparams={"rate": 1})
    later = fit(Trial, 4, hparams={"rate": 2}, latest_checkpoint=first.checkpoints[2].uuid)
    assert torch.equal(later.weights["projection"], first.weights["projection"])


class Cached(Wrapped):
    def __init__(self, caches):
        self.source, self.caches, self.cache = samples(30), caches, {}

    def __getitem__(self, index):
        if self.caches:
            return self.cache.setdefault(index, self.source[index])
        return self.source[index]


def test_proxy_of_an_object_without_attributes():
    import wrapt

    assert len(fit(holding(lambda trial: wrapt.ObjectProxy([1])), 1).checkpoints) == 1


def test_scripted_module_that_is_not_wrapped():
    def use(norm, trial, batch):
        norm(batch[0])
        return norm.running_mean.sum()

    resumes(holding(lambda trial: torch.jit.script(nn.BatchNorm1d(4)), use), 6, 3)


def orders_without_and_with_a_cache():
    class Trial(Classifier):
        def part(self, indices):
            return pytorch.DataLoader(torch.utils.data.Subset(self.data, indices), batch_size=4)

        def build_training_data_loader(self):
            self.data = Cached(self.caches)
            return self.part(range(20))

        def build_validation_data_loader(self):
            return self.part(range(20, 30))

    trials = [variant(Trial, caches=caches) for caches in (False, True)]
    return [fit(trial, 5, validation_period=Batch(3)).trial.trained_on for trial in trials]


def test_cache_that_validation_fills_does_not_drop_a_pass():
    (without, with_cache), _ = on_ranks(2, orders_without_and_with_a_cache)[0]
    assert with_cache == without

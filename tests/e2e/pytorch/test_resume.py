"""Every kind of training data finds its place again."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader
from torch_support import (
    Augmented,
    Classifier,
    assert_resumes_exactly,
    fit,
    flat,
    network,
    same,
    samples,
    variant,
)

from undeterred import pytorch
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import Batch, Epoch, samplers

DATA = Augmented(samples(18))
WithDropout = variant(make_model=lambda self: network(dropout=0.3))


class ShufflingSampler(torch_data.Sampler):
    def __len__(self):
        return len(DATA)

    def __iter__(self):
        return iter(random.sample(range(len(DATA)), len(DATA)))


class SamplerWithGenerator(ShufflingSampler):
    def __init__(self):
        self.generator_of_its_own = random.Random(random.random())

    def __iter__(self):
        return iter(self.generator_of_its_own.sample(range(len(DATA)), len(DATA)))

    def state_dict(self):
        return {"state": self.generator_of_its_own.getstate()}

    def load_state_dict(self, state):
        self.generator_of_its_own.setstate(state["state"])


class Positioned:
    """Like most resumable sources, it starts from a loaded position, and else from the top."""

    position = start = 0

    def indices(self):
        self.position, self.start = self.start, 0
        while self.position < len(DATA):
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class PositionedSampler(Positioned, ShufflingSampler):
    __iter__ = Positioned.indices


class PositionedStream(Positioned, torch_data.IterableDataset):
    def __iter__(self):
        return (DATA[index] for index in self.indices())


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        worker = torch_data.get_worker_info()
        own = list(range(worker.id, len(DATA), worker.num_workers) if worker else range(len(DATA)))
        random.shuffle(own)
        return (DATA[index] for index in own)


class StreamByEpoch(torch_data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (DATA[(index + self.epoch) % len(DATA)] for index in range(len(DATA)))


class RewindingStream(StreamByEpoch):
    """It goes back to the top as it runs out, which is during a pass's short last batch."""

    position = 0

    def __iter__(self):
        while self.position < len(DATA):
            self.position += 1
            yield DATA[(self.position + self.epoch) % len(DATA)]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class EndlessStream(torch_data.IterableDataset):
    def __iter__(self):
        return (DATA[random.randrange(len(DATA))] for _ in itertools.count())


def sampled(sampler, **options):
    return DataLoader(DATA, 4, sampler=sampler, **options)


BY_SAMPLER_REPLAY, BY_SAMPLER_STATE = "replaying its sampler", "its sampler's state_dict"
LOADERS = {
    "shuffled": (lambda: pytorch.DataLoader(DATA, 4, shuffle=True), None),
    "workers": (lambda: pytorch.DataLoader(DATA, 4, shuffle=True, num_workers=2), None),
    "plain_workers": (lambda: DataLoader(DATA, 4, shuffle=True, num_workers=2), None),
    "drop_last": (lambda: DataLoader(DATA, 4, shuffle=True, drop_last=True), None),
    "weighted": (lambda: sampled(torch_data.WeightedRandomSampler(range(18), 18)), None),
    "distributed": (lambda: sampled(torch_data.DistributedSampler(DATA, 1, 0)), None),
    "opaque": (lambda: sampled(ShufflingSampler()), BY_SAMPLER_REPLAY),
    "opaque_workers": (lambda: sampled(ShufflingSampler(), num_workers=1), BY_SAMPLER_REPLAY),
    "reproducible": (
        lambda: sampled(samplers.ReproducibleShuffleSampler(range(18), 1)),
        BY_SAMPLER_REPLAY,
    ),
    "stateful": (lambda: sampled(SamplerWithGenerator()), BY_SAMPLER_STATE),
    "stateful_read_ahead": (
        lambda: pytorch.DataLoader(DATA, 4, sampler=SamplerWithGenerator(), num_workers=2),
        BY_SAMPLER_STATE,
    ),
    "positioned": (lambda: sampled(PositionedSampler()), BY_SAMPLER_STATE),
    "stream": (lambda: DataLoader(Stream(), 4), "replaying it from the start"),
    "stream_workers": (lambda: DataLoader(Stream(), 4, num_workers=2), "replaying the current"),
    "stream_by_epoch": (lambda: DataLoader(StreamByEpoch(), 4), "replaying the current pass"),
    "stream_positioned": (lambda: DataLoader(PositionedStream(), 4), "its state_dict"),
    "stream_rewinding": (lambda: DataLoader(RewindingStream(), 4), "its state_dict"),
    "stream_endless": (lambda: DataLoader(EndlessStream(), 4), "replaying it from the start"),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_script_resumes_exactly_and_the_log_says_how(kind, caplog):
    make_loader, means = LOADERS[kind]
    assert_resumes_exactly(variant(WithDropout, training=make_loader), 13, [5, 7])
    if means:
        assert f"finds its place again by {means}" in caplog.text
    else:
        assert "finds its place again" not in caplog.text


@pytest.mark.parametrize("kind", ["shuffled", "stateful", "stream_positioned", "stream_by_epoch"])
def test_a_resumed_script_can_be_resumed_again(kind):
    trial_class = variant(WithDropout, training=LOADERS[kind][0])
    uuid = None
    for length in (6, 8, 13):
        piece = fit(trial_class, length, latest_checkpoint=uuid)
        uuid = piece.checkpoints[length].uuid
    assert same(piece.weights, fit(trial_class, 13).weights)


def test_the_rest_of_an_interrupted_epoch_runs_each_sample_once():
    trial_class = variant(training=lambda: pytorch.DataLoader(samples(100), 4, shuffle=True))
    first = fit(trial_class, 5)
    rest = fit(trial_class, Epoch(1), seed=1, latest_checkpoint=first.checkpoints[5].uuid)
    assert rest.trial.trained_on[:5] == first.trial.trained_on
    assert sorted(flat(rest.trial.trained_on)) == list(range(100))


def test_validating_reporting_and_saving_leave_the_training_alone():
    class Drawing(pytorch.PyTorchCallback):
        def draw(self, *args):
            DATA[0]

        on_validation_end = on_training_workload_end = on_checkpoint_save_start = draw

    trial_class = variant(
        WithDropout,
        training=LOADERS["shuffled"][0],
        validation=LOADERS["shuffled"][0],
        callbacks=lambda: {"drawing": Drawing()},
    )
    busy = fit(trial_class, 8, validation_period=Batch(3), checkpoint_period=Batch(2))
    assert same(busy.weights, fit(trial_class, 8).weights)


def test_batches_stay_in_order_and_the_log_says_so(caplog):
    loader = DataLoader(samples(8), 4, num_workers=2, in_order=False)
    assert flat(fit(variant(training=lambda: loader), 2).trial.trained_on) == list(range(8))
    assert "in_order=False is ignored: the training batches" in caplog.text


def test_a_validation_shuffled_by_its_own_generator_is_the_same_after_a_resume():
    trial_class = variant(
        validation=lambda: DataLoader(DATA, 4, shuffle=True, generator=torch.Generator())
    )
    assert_resumes_exactly(trial_class, 4, [2], validation_period=Batch(1))


def test_a_trial_that_skips_for_itself_is_not_skipped_twice(caplog):
    class Arranging(Classifier):
        def build_training_data_loader(self):
            self.context.experimental.disable_dataset_reproducibility_checks()
            order = samplers.RepeatSampler(samplers.ReproducibleShuffleSampler(range(18), 1))
            batches = torch_data.BatchSampler(order, 4, drop_last=False)
            skipping = samplers.SkipBatchSampler(batches, self.context.get_initial_batch())
            return DataLoader(DATA, batch_sampler=skipping)

    assert_resumes_exactly(Arranging, 9, [6])
    assert "the trial's own skipping" in caplog.text


def test_batch_norm_and_sparse_gradients_resume_exactly():
    class Embedding(Classifier):
        def make_model(self):
            return nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.BatchNorm1d(3))

        def make_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), lr=0.1)

        def loss(self, batch):
            return nn.functional.cross_entropy(self.model(batch[2]), batch[1])

    assert_resumes_exactly(Embedding, 8, [3], init={"aggregation_frequency": 2})


def test_epochs_need_a_length():
    streaming = variant(training=LOADERS["stream"][0])
    with pytest.raises(InvalidExperimentException, match="records_per_epoch"):
        fit(streaming, Epoch(1))
    settings = {"exp_conf": {"records_per_epoch": 12}, "hparams": {"global_batch_size": 4}}
    assert len(fit(streaming, Epoch(2), init=settings).losses) == 6


def test_data_that_cannot_be_repeated_is_an_error_and_not_a_hang():
    with pytest.raises(InvalidExperimentException, match="yields no batch"):
        fit(variant(training=lambda: iter(DataLoader(DATA, 4))), 6)

"""Several ranks of a plain script. Functions named `as_rank_...` run in each of them."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils import data as torch_data
from torch.utils.data import DataLoader
from torch_support import (
    CLASSES,
    Augmented,
    Classifier,
    assert_resumes_exactly,
    fit,
    flat,
    network,
    on_ranks,
    same,
    samples,
    variant,
)

from undeterred import client, pytorch
from undeterred.pytorch import Batch, Reducer

VALIDATION = samples(499, seed=1)


class PerClassF1(pytorch.MetricReducer):
    def reset(self):
        self.confusions = []

    def per_slot_reduce(self):
        return torch.stack(self.confusions).sum(dim=0)  # Fails on a rank that had no batch.

    def cross_slot_reduce(self, per_slot_metrics):
        confusion = sum(per_slot_metrics).view(CLASSES, CLASSES).double()
        return {"f1": 2 * confusion.diag() / (confusion.sum(dim=0) + confusion.sum(dim=1))}


class Scoring(Classifier):
    def __init__(self, context):
        super().__init__(context)
        self.f1 = context.wrap_reducer(PerClassF1(), for_training=False)
        self.order = context.wrap_reducer(sorted, "indices", for_training=False)

    def make_model(self):
        return nn.Sequential(nn.BatchNorm1d(4), network())

    def evaluate_batch(self, batch):
        features, labels, indices = batch
        pairs = labels * CLASSES + self.model(features).argmax(dim=1)
        self.f1.confusions.append(torch.bincount(pairs, minlength=CLASSES**2))
        for index in indices.tolist():
            self.order.update(index)
        return {"count": len(labels), "mean": indices.double().mean(), "loss": self.loss(batch)}

    def evaluation_reducer(self):
        return {"count": Reducer.SUM, "mean": Reducer.AVG, "loss": Reducer.AVG}


def padding_sampler():
    return torch_data.DistributedSampler(VALIDATION)


VALIDATION_LOADERS = {
    "uneven": lambda: pytorch.DataLoader(VALIDATION, 32),
    "a rank gets no batch": lambda: pytorch.DataLoader(VALIDATION, 499),
    "shuffled": lambda: DataLoader(VALIDATION, 32, shuffle=True),
    "shuffled by each rank": lambda: DataLoader(
        VALIDATION, 32, True, generator=torch.Generator().manual_seed(torch.distributed.get_rank())
    ),
    "padding sampler": lambda: DataLoader(VALIDATION, 32, sampler=padding_sampler()),
    "padding batch sampler": lambda: DataLoader(
        VALIDATION, batch_sampler=torch_data.BatchSampler(padding_sampler(), 32, False)
    ),
    "list of batches": lambda: list(DataLoader(VALIDATION, 32)),
}


def as_rank_validate():
    results = {}
    for name, make_loader in VALIDATION_LOADERS.items():
        managed = fit(variant(Scoring, validation=make_loader), 3)
        results[name] = managed.reports("validation")[3], managed.checkpoints[3].uuid
    return results


@pytest.mark.parametrize("size", [1, 2, 3])
def test_499_samples_count_once_on_any_number_of_ranks(size):
    from sklearn.metrics import f1_score  # Slow, and each rank imports this module afresh.

    (results, *_), _ = on_ranks(size, as_rank_validate)
    features, labels, _ = VALIDATION.tensors
    for name, (metrics, uuid) in results.items():
        folder = client.get_checkpoint(uuid).download()
        scores = pytorch.load_trial_from_checkpoint_path(folder, Scoring).model.eval()(features)
        assert (metrics["count"], metrics["indices"]) == (499, list(range(499))), name
        assert metrics["mean"] == pytest.approx(249, abs=1e-9), name
        assert metrics["loss"] == pytest.approx(nn.functional.cross_entropy(scores, labels).item())
        assert metrics["f1"] == pytest.approx(f1_score(labels, scores.argmax(1), average=None))


def shuffling(batch_size):
    return variant(training=lambda: pytorch.DataLoader(samples(24), batch_size, shuffle=True))


def as_rank_train(window):
    settings = {"aggregation_frequency": window}
    managed = fit(shuffling(4), 8, optimizations=settings, checkpoint_period=Batch([5]))
    return managed.weights, managed.losses, managed.checkpoints[5].uuid


@pytest.mark.parametrize("window", [1, 2])
def test_two_ranks_match_one_with_twice_the_batch_and_resume_on_one(window, caplog):
    ((weights, losses, uuid), (others, *_)), log = on_ranks(2, as_rank_train, window)
    assert same(weights, others)
    settings = {"aggregation_frequency": window}
    alone = fit(shuffling(8), 8, optimizations=settings)
    torch.testing.assert_close(weights, alone.weights)
    assert losses == pytest.approx(alone.losses)
    assert "find_unused_parameters" not in log

    resumed = fit(shuffling(8), 8, seed=1, optimizations=settings, latest_checkpoint=uuid)
    torch.testing.assert_close(resumed.weights, weights)
    assert "from 2 ranks, and now there are 1, so this resume is not exact" in caplog.text


def as_rank_count_reductions():
    reduced_at = []

    class Counting(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.model.register_comm_hook(None, self.reduce)

        def reduce(self, state, bucket):
            reduced_at.append(self.context.current_train_batch())
            return allreduce_hook(state, bucket)

    fit(Counting, 7, optimizations={"aggregation_frequency": 3})
    return reduced_at


def test_accumulation_skips_the_all_reduce_between_steps():
    assert on_ranks(2, as_rank_count_reductions)[0] == [[2, 5], [2, 5]]


class Heads(nn.Module):
    kind = "two heads"

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([network(), network()])
        self.never_used = nn.Linear(1, 1)

    def forward(self, features, head=0):
        return self.heads[head](features)


def as_rank_alternate_heads():
    class Alternating(Classifier):
        def make_model(self):
            return Heads()

        def loss(self, batch):
            assert self.model.kind == "two heads"
            scores = self.model(batch[0], head=self.context.current_train_batch() % 2)
            return nn.functional.cross_entropy(scores, batch[1])

    settings = {"aggregation_frequency": 2}
    return assert_resumes_exactly(Alternating, 6, [3], optimizations=settings).weights


def test_parameters_that_a_batch_leaves_unused_stay_alike_through_a_resume():
    assert same(*on_ranks(2, as_rank_alternate_heads)[0])


def as_rank_diverge():
    class Diverging(Classifier):
        def __init__(self, context):
            super().__init__(context)
            torch.manual_seed(torch.initial_seed() + context.distributed.rank)

        def make_model(self):
            return network(dropout=0.5)

        def build_training_data_loader(self):
            return pytorch.DataLoader(Augmented(samples(24)), 4, shuffle=True)

    return assert_resumes_exactly(Diverging, 6, [2]).trial.trained_on


def test_ranks_keep_their_own_rng_and_their_shards_never_overlap():
    (first, second), _ = on_ranks(2, as_rank_diverge)
    for epoch in (slice(0, 3), slice(3, 6)):
        assert sorted(flat(first[epoch] + second[epoch])) == list(range(24))


class UnevenShards(torch_data.IterableDataset):
    def __iter__(self):
        own = range(12, 20) if torch.distributed.get_rank() else range(12)
        return (VALIDATION[index] for index in own)


def as_rank_stream():
    make_loader = lambda: DataLoader(UnevenShards(), 2)  # noqa: E731
    trial_class = variant(Scoring, training=make_loader, validation=make_loader)
    managed = assert_resumes_exactly(trial_class, 8, [5])
    return managed.trial.trained_on, managed.reports("validation")[8]["indices"]


def test_uneven_shards_train_without_a_hang_and_nothing_twice_in_a_pass():
    ((first, validated), (second, _)), log = on_ranks(2, as_rank_stream)
    for one_pass in (slice(0, 4), slice(4, 8)):
        assert flat(first[one_pass] + second[one_pass]) == [*range(8), *range(12, 20)]
    assert validated == list(range(20))
    assert "Rank 1 ran out of training data first" in log
    assert "must shard itself" not in log


def as_rank_stream_everything():
    class Unsharded(torch_data.IterableDataset):
        def __iter__(self):
            return iter(samples(8))

    fit(variant(training=lambda: DataLoader(Unsharded(), 2)), 2)


def test_an_iterable_dataset_that_does_not_shard_itself_is_warned_of():
    assert on_ranks(2, as_rank_stream_everything)[1].count("must shard itself") == 1


def as_rank_report():
    trial_class = variant(train_batch=lambda self, **_: {"loss": self.context.distributed.rank})
    return [
        fit(trial_class, 1, optimizations={"average_training_metrics": averages}).losses
        for averages in (True, False)
    ]


def test_training_metrics_are_the_ranks_mean_or_the_chiefs():
    assert on_ranks(2, as_rank_report)[0][0] == [[0.5], [0]]


def as_rank_stop():
    class Stopping(Classifier):
        def loss(self, batch):
            if self.context.distributed.rank == 1 and self.context.current_train_batch() == 4:
                self.context.set_stop_requested(True)
            return super().loss(batch)

    managed = fit(Stopping, 20, reporting_period=Batch(3))
    return len(managed.trial.trained_on), list(managed.checkpoints)


def test_when_one_rank_asks_all_stop_at_the_same_step():
    assert on_ranks(2, as_rank_stop)[0] == [(6, [6]), (6, [6])]


def as_rank_call_back():
    calls = []

    class Hooked(Scoring, pytorch.PyTorchCallback):
        evaluate_batch = pytorch.PyTorchTrial.evaluate_batch

        def __init__(self, context):
            Classifier.__init__(self, context)
            calls.append((context.get_per_slot_batch_size(), context.get_global_batch_size()))

        def build_callbacks(self):
            return {"own": self}

        def evaluate_full_dataset(self, data_loader):
            calls.append("evaluate")
            return {"count": sum(len(self.model(batch[0])) for batch in data_loader)}

        def on_validation_end(self, metrics):
            calls.append(metrics["count"])
            if self.context.distributed.rank == 0:
                self.model(VALIDATION.tensors[0])  # Alone, so it must not wait for the others.

        def on_checkpoint_write_end(self, checkpoint_dir):
            calls.append("write")

        def on_checkpoint_upload_end(self, uuid):
            calls.append("upload")

    fit(Hooked, 2, hparams={"global_batch_size": 9})
    return calls


def test_the_chief_alone_evaluates_a_whole_dataset_and_writes():
    (chief, other), log = on_ranks(2, as_rank_call_back)
    assert chief == [(4, 8), "evaluate", 10, "write", "upload"]
    assert other == [(4, 8), 10, "upload"]
    assert log.count("global_batch_size is 8, not 9") == 1

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import Subset, TensorDataset
from torch_support import Augmented, Classifier, fit, flat, samples, variant

from undeterred import pytorch
from undeterred.pytorch import Batch, samplers

Pair = collections.namedtuple("Pair", "features words")


@dataclasses.dataclass(frozen=True)
class Record:
    features: torch.Tensor
    words: list


def batches_from(loader, count, base=Classifier):
    """What `train_batch` is handed."""
    seen = []
    keep = lambda self, batch, **_: seen.append(batch) or {}  # noqa: E731
    fit(variant(base, training=lambda: loader, train_batch=keep), count)
    return seen


def take(items, count):
    return list(itertools.islice(items, count))


@pytest.mark.parametrize("kind", [Pair, Record])
def test_named_tuples_and_dataclasses_arrive_intact(kind):
    loader = pytorch.DataLoader("ab", batch_size=2, collate_fn=lambda w: kind(np.ones(2), w))
    (batch,) = batches_from(loader, 1)
    assert type(batch) is kind
    assert torch.equal(batch.features, torch.ones(2, dtype=torch.float64))
    assert batch.words == ["a", "b"]
    assert pytorch.data_length(batch) == 2


def test_lists_of_strings_arrive_intact(caplog):
    assert batches_from(pytorch.DataLoader(["ab", "c", "d"], batch_size=2), 2) == [
        ["ab", "c"],
        ["d"],
    ]
    assert "not moved" not in caplog.text


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict, collections.UserDict])
def test_to_device_keeps_every_containers_type(mapping):
    original = mapping(pair=Pair(torch.ones(1), ("text", [np.ones(1)])))
    moved = pytorch.to_device(original, "meta")
    assert (type(moved), type(moved["pair"])) == (mapping, Pair)
    assert moved["pair"].features.is_meta
    assert moved["pair"].words[1][0].is_meta
    assert original["pair"].features.is_cpu


def test_to_device_calls_to_and_warns_once_of_what_it_cannot_move(caplog):
    class Movable:
        def to(self, device):
            return f"on {device}"

    with pytorch.init() as context:
        assert context.to_device([Movable(), {1}, {2}]) == ["on cpu", {1}, {2}]
    assert caplog.text.count("A set has no `to` method") == 1


def test_batches_can_arrive_unmoved():
    class Unmoved(Classifier):
        def __init__(self, context):
            super().__init__(context)
            context.experimental.disable_auto_to_device()

    (batch,) = batches_from(pytorch.DataLoader([1], collate_fn=np.array), 1, Unmoved)
    assert type(batch) is np.ndarray


def test_get_data_loader_batches_repeats_shards_and_then_skips():
    loader = pytorch.DataLoader(range(5), batch_size=2, collate_fn=list)
    assert (len(loader), list(loader)) == (3, [[0, 1], [2, 3], [4]])
    assert list(loader.get_data_loader(num_replicas=2, rank=0)) == [[0, 1], [4]]
    arranged = loader.get_data_loader(repeat=True, skip=1, num_replicas=2, rank=1)
    assert take(arranged, 3) == [[0, 1], [4], [2, 3]]


@pytest.mark.parametrize("twin", ["Sampler", "BatchSampler"])
def test_samplers(twin):
    repeated = getattr(samplers, f"Repeat{twin}")(range(3))
    assert (len(repeated), take(repeated, 5)) == (3, [0, 1, 2, 0, 1])
    skipped = getattr(samplers, f"Skip{twin}")(repeated, 4)
    assert (len(skipped), take(skipped, 3)) == (3, [1, 2, 0])
    shards = [getattr(samplers, f"Distributed{twin}")(range(5), 2, rank) for rank in (0, 1)]
    assert [(len(shard), list(shard)) for shard in shards] == [(3, [0, 2, 4]), (2, [1, 3])]

    shuffled = getattr(samplers, f"ReproducibleShuffle{twin}")(range(9), 5)
    state = np.random.RandomState(5)
    for _ in range(2):
        state.shuffle(expected := list(range(9)))
        assert list(shuffled) == expected


@pytest.mark.parametrize("kind", [pytorch.DataLoader, torch_data.DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_finite_loader_repeats_and_each_epoch_is_shuffled_anew(kind, workers):
    loader = kind(samples(10), batch_size=4, shuffle=True, num_workers=workers)
    seen = fit(variant(training=lambda: loader), 6).trial.trained_on
    first, second = flat(seen[:3]), flat(seen[3:])
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_order_does_not_depend_on_what_the_trial_draws():
    shuffling = variant(training=lambda: pytorch.DataLoader(samples(20), 4, shuffle=True))
    drawing = variant(shuffling, loss=lambda s, b: Classifier.loss(s, b) * torch.rand(()))
    order = fit(shuffling, 12).trial.trained_on
    assert fit(drawing, 12, validation_period=Batch(2)).trial.trained_on == order
    assert fit(shuffling, 12, seed=1).trial.trained_on != order


def test_a_loaders_own_generator_decides_the_order():
    trial_class = variant(
        training=lambda: pytorch.DataLoader(
            samples(20), 4, shuffle=True, generator=torch.Generator().manual_seed(3)
        )
    )
    assert fit(trial_class, 5).trial.trained_on == fit(trial_class, 5, seed=1).trial.trained_on


def test_workers_augment_each_batch_differently_however_many_they_are():
    def augmented(workers):
        loader = pytorch.DataLoader(Augmented(samples(1)), num_workers=workers)
        return [tuple(batch[0][0].tolist()) for batch in batches_from(loader, 6)]

    by_one = augmented(1)
    assert len(set(by_one)) == 6
    assert augmented(2) == by_one


def test_workers_that_start_anew_get_new_seeds():
    """A `worker_init_fn` often seeds a generator of the dataset's own from that."""
    loader = torch_data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: torch_data.get_worker_info().seed
    )
    assert len(set(batches_from(loader, 3))) == 3


class CountingReads(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_resuming_skips_without_loading_and_nothing_is_read_ahead():
    dataset = CountingReads(samples(20))
    trial_class = variant(training=lambda: pytorch.DataLoader(dataset, 4, shuffle=True))
    first = fit(trial_class, 13)
    fit(trial_class, 14, latest_checkpoint=first.checkpoints[13].uuid)
    assert dataset.reads == 14 * 4


@pytest.mark.parametrize(
    "select",
    [
        lambda root: root,
        lambda root: Subset(root, [7, 3, -1, 0, 5]),
        lambda root: Subset(Subset(root, np.arange(9, 0, -1)), torch.tensor([8, 2, 4, 0, 1])),
        lambda root: Subset(Subset(root, range(2, 9)), np.array([6, 2, 4, 0, 1])),
        lambda root: Subset(Subset(Subset(root, range(9)), np.arange(1, 8)), torch.arange(5)),
    ],
)
def test_whole_batch_indexing_gives_the_ordinary_batches(select, monkeypatch):
    root = TensorDataset(torch.rand(10, 2, 3), torch.arange(10), torch.rand(10) > 0.5)
    loader = pytorch.DataLoader(select(root), batch_size=2)
    expected = list(loader)
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    found = batches_from(loader, len(expected))
    assert list(map(type, found)) == list(map(type, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_tensor_dataset_that_reads_or_collates_its_own_way_is_obeyed():
    class Doubling(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    values = torch.arange(3)
    assert batches_from(pytorch.DataLoader(Doubling(values), 3), 1)[0].tolist() == [0, 2, 4]
    assert batches_from(pytorch.DataLoader(TensorDataset(values), 3, collate_fn=len), 1) == [3]


def test_changing_a_batch_leaves_the_dataset_alone():
    dataset = TensorDataset(torch.ones(4))
    batches_from(pytorch.DataLoader(dataset, 4), 1)[0][0].zero_()
    assert dataset.tensors[0].all()

"""The state finder on its own: objects that are built twice, and changed only once."""

import collections
import copy
import dataclasses
import itertools
import multiprocessing
import pickle
import random
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from undeterred.errors import InvalidExperimentException
from undeterred.harness import arrays
from undeterred.harness.found.state import StateFinder


class Box(types.SimpleNamespace):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Hidden:
    """Its count is in a closure, so only its state_dict can tell it."""

    def __init__(self):
        cell = [0]
        self.get, self.put = (lambda: cell[0]), (lambda n: cell.__setitem__(0, n))

    def state_dict(self):
        return {"count": self.get()}

    def load_state_dict(self, state):
        self.put(state["count"])


def carried_over(build, change, rebuild=None, **options):
    """The changed object, a new one that was given the changes, and the snapshot."""
    old, new = build(), (rebuild or build)()
    finder = StateFinder({"trial": old})
    change(old)
    snapshot = pickle.loads(pickle.dumps(finder.capture()))
    StateFinder({"trial": new}).restore(snapshot, **options)
    return old, new, snapshot


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))


def rows(count):
    return [{"label": 0} for _ in range(count)]


# How each is built, changed, and read.
HABITS = {
    "counter": (int, lambda b: setattr(b, "x", 3), lambda x: x),
    "slots": (Slotted, lambda b: setattr(b.x, "count", 2), lambda x: x.count),
    "nested": (lambda: ({"a": [Box(n=0)]},), lambda b: vars(b.x[0]["a"][0]).update(n=1), repr),
    "deque": (lambda: collections.deque([1], 2), lambda b: b.x.extend([2, 3]), repr),
    "counts": (lambda: collections.Counter("ab"), lambda b: b.x.update("bc"), repr),
    "order": (lambda: collections.OrderedDict(a=1, b=2), lambda b: b.x.move_to_end("a"), repr),
    "removal": (lambda: {"a": 1, "b": 2}, lambda b: b.x.pop("a"), repr),
    "factory": (lambda: collections.defaultdict(lambda: 1), lambda b: b.x[5], dict),
    "grown_dict": (dict, lambda b: b.x.update(enumerate(range(3000))), repr),
    "set_order": (set, lambda b: [b.x.add(n * 64) for n in range(90, 0, -1)], list),
    "long_list": (lambda: list(range(9000)), lambda b: b.x.reverse(), repr),
    "long_table": (lambda: rows(9000), lambda b: b.x[4321].update(label=1), repr),
    "array": (lambda: np.arange(5000.0), lambda b: np.random.shuffle(b.x), np.ndarray.tolist),
    "data": (lambda: torch.ones(3), lambda b: b.x.data.mul_(2), torch.Tensor.tolist),
    "bf16": (lambda: torch.ones(3).bfloat16(), lambda b: b.x.neg_(), torch.Tensor.tolist),
    "sparse": (lambda: torch.eye(2).to_sparse(), lambda b: b.x.mul_(2), repr),
    "graph": (
        lambda: torch.ones(2),
        lambda b: vars(b).update(x=model()[0].bias * 2),
        torch.Tensor.tolist,
    ),
    "frozen": (model, lambda b: b.x.requires_grad_(False), lambda x: x[0].bias.requires_grad),
    "layer": (model, lambda b: setattr(b.x[1], "p", 0.5), repr),
    "random": (lambda: random.Random(1), lambda b: b.x.random(), random.Random.getstate),
    "numpy": (lambda: np.random.default_rng(1), lambda b: b.x.random(), lambda x: x.random()),
    "legacy": (lambda: np.random.RandomState(1), lambda b: b.x.randn(), lambda x: x.randn()),
    "torch": (torch.Generator, lambda b: b.x.manual_seed(4), lambda x: x.get_state().tolist()),
    "iterator": (lambda: iter([1, 2, 3]), lambda b: next(b.x), next),
    "table": (
        lambda: pd.DataFrame({"w": [1.0], "s": ["a"]}),
        lambda b: b.x.insert(0, "v", 2),
        repr,
    ),
    "shared": (lambda: multiprocessing.Value("i"), lambda b: setattr(b.x, "value", 7), repr),
    "declared": (Hidden, lambda b: b.x.put(4), lambda x: x.get()),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_change_reaches_an_object_that_is_built_again(habit):
    make, change, read = HABITS[habit]
    old, new, snapshot = carried_over(lambda: Box(x=make()), change)
    assert read(new.x) == (expected := read(old.x))
    assert read(make()) != expected
    assert snapshot["lost"] == []


def test_what_was_built_and_left_alone_is_not_saved():
    def build(folder):
        parts = {habit: make() for habit, (make, *_) in HABITS.items()}
        return Box(config={"folder": folder, "step": 0}, lock=threading.Lock(), **parts)

    _, new, snapshot = carried_over(
        lambda: build("/old"), lambda b: b.config.update(step=1), lambda: build("/new")
    )
    assert new.config == {"folder": "/new", "step": 1}
    assert snapshot["arrays"] == []
    assert len(snapshot["pickle"]) < 100


def test_objects_that_were_one_stay_one():
    def change(box):
        box.first = box.second = [box.model[0].weight, np.zeros(2)]
        box.current = box.stages[1]

    _, new, _ = carried_over(lambda: Box(model=model(), stages=[[1], [2]]), change)
    assert new.first is new.second
    assert new.first[0] is new.model[0].weight
    assert new.current is new.stages[1]


def test_an_unwrapped_optimizer_and_scheduler_carry_on():
    def build():
        optimizer = torch.optim.Adam((net := model()).parameters(), 0.1)
        return Box(net=net, o=optimizer, s=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9))

    def step(box):
        box.net[0](torch.ones(2)).square().sum().backward()
        box.o.step(), box.s.step()

    old, new, _ = carried_over(build, step)
    step(old), step(new)
    assert torch.equal(old.net[0].weight, new.net[0].weight)
    assert old.s.get_last_lr() == new.s.get_last_lr()


def test_a_fork_keeps_the_settings_that_it_changed():
    def build(rate):
        return Box(rate=rate, config={"rate": rate}, tensor=torch.tensor(rate), steps=0)

    def decay(box):
        box.rate, box.config["rate"], box.steps = box.rate / 2, box.rate / 2, 1
        box.tensor.div_(2)

    for is_fork, rate in ((True, 4.0), (False, 0.5)):
        _, new, _ = carried_over(lambda: build(1.0), decay, lambda: build(4.0), is_fork=is_fork)
        assert (new.rate, new.config["rate"], new.tensor.item(), new.steps) == (rate, rate, rate, 1)


def test_what_cannot_be_saved_is_named_once_and_the_rest_is_kept(caplog):
    box = Box(step=0, numbers=(n for n in itertools.count()), skipped=0)
    finder = StateFinder({"trial": box}, excluded={"skipped"})
    box.step, box.lock, box.skipped = 1, threading.Lock(), threading.Lock()
    finder.capture()
    snapshot = finder.capture()
    assert sorted(snapshot["lost"]) == ["trial.lock", "trial.numbers"]
    assert caplog.text.count("trial.lock has changed and cannot be saved") == 1
    StateFinder({"trial": (new := Box(step=0))}).restore(snapshot)
    assert vars(new) == {"step": 1}


def test_a_reference_to_what_is_no_longer_built_is_an_error():
    with pytest.raises(InvalidExperimentException, match=r"trial\.easy, which the trial no longer"):
        carried_over(lambda: Box(easy=[]), lambda b: setattr(b, "now", b.easy), Box)


def test_a_path_is_restored_only_if_its_file_is_here(tmp_path):
    old = Box(kept=None, gone=None)
    finder = StateFinder({"trial": old})
    old.kept, old.gone = tmp_path, tmp_path / "gone"
    old.gone.touch()
    snapshot = finder.capture()
    old.gone.unlink()
    StateFinder({"trial": (new := Box(kept=None, gone=None))}).restore(snapshot)
    assert (new.kept, new.gone) == (tmp_path, None)


def test_a_checksum_sees_any_two_values_trade_places():
    rng = np.random.default_rng(0)
    values = torch.randperm(40_000).double()
    for array in (values, values.numpy(), values[1:].float(), values.reshape(200, 200).T):
        first = arrays.checksum(array)
        assert arrays.checksum(copy.deepcopy(array)) == first
        assert arrays.checksum(-array) != first
        for _ in range(20):
            swapped, pair = copy.deepcopy(array), rng.choice(len(array), 2, replace=False)
            swapped[pair] = swapped[pair[::-1].copy()]
            assert arrays.checksum(swapped) != first

"""Draws that may be a split are the experiment's, and all others stay the trial's or the user's."""

import copy
import os
import pickle
import random
import secrets
import tempfile
import time
from random import shuffle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.random import default_rng
from sklearn import model_selection, utils
from torch.utils.data import random_split

from undeterred.harness import pinning

N = 200


def built(draw, *, split=1, trial=1000):
    """What a trial draws after a model whose size, and so whose use of each generator, varies."""
    with pinning.rebuilding(split, trial) as seed_as_trial:
        seed_as_trial()
        torch.nn.Linear(3, trial % 7 + 1)
        np.random.normal(size=trial % 5 + 1)
        random.gauss(0, 1)
        np.random.permutation(trial % 11 + 2)
        if trial % 2:  # Such as label noise, which a hyperparameter turns on.
            np.random.binomial(1, 0.1, N)
        return np.asarray(draw(trial)).tolist()


def shuffled(by):
    items = list(range(N))
    by(items)
    return items


def from_entropy():
    generator = torch.Generator()
    generator.seed()
    return generator


def after(prepare, draw):
    prepare()
    return draw()


def held_out(**options):
    return model_selection.train_test_split(np.arange(N), **options)[1]


SPLITS = {
    "random_split": lambda _: random_split(range(N), [0.8, 0.2])[1].indices,
    "randperm": lambda _: torch.randperm(N),
    "torch mask": lambda _: torch.rand(N) < 0.8,
    "torch folds": lambda _: torch.randint(0, 5, (N,)),
    "torch entropy": lambda _: torch.randperm(N, generator=from_entropy()),
    "torch by trial": lambda s: torch.randperm(N, generator=torch.Generator().manual_seed(s)),
    "sklearn": lambda _: held_out(),
    "stratified": lambda _: held_out(stratify=np.arange(N) % 4),
    "sklearn by trial": lambda seed: held_out(random_state=seed),
    "sklearn by a drawn seed": lambda _: held_out(random_state=np.random.randint(2**31)),
    "KFold": lambda _: next(model_selection.KFold(shuffle=True).split(range(N)))[1],
    "sklearn shuffle": lambda _: utils.shuffle(np.arange(N)),
    "permutation": lambda _: np.random.permutation(N),
    "NumPy shuffle": lambda _: shuffled(np.random.shuffle),
    "choice": lambda _: np.random.choice(N, 40, replace=False),
    "NumPy mask": lambda _: np.random.rand(N) < 0.8,
    "NumPy sample": lambda _: np.random.sample(N) < 0.8,
    "reseeded by trial": lambda s: after(lambda: np.random.seed(s), lambda: np.random.rand(N)),
    "default_rng": lambda _: default_rng().permutation(N),
    "default_rng mask": lambda _: np.random.default_rng().random(N) < 0.8,
    "RandomState": lambda _: np.random.RandomState().permutation(N),
    "PCG64": lambda _: np.random.Generator(np.random.PCG64()).permutation(N),
    "by the clock": lambda _: default_rng(time.time_ns()).permutation(N),
    "by secrets": lambda _: default_rng(secrets.randbits(64)).permutation(N),
    "by urandom": lambda _: default_rng(int.from_bytes(os.urandom(8), "big")).permutation(N),
    "pandas": lambda _: pd.DataFrame({"x": range(N)}).sample(frac=0.2).index,
    "shuffle": lambda _: shuffled(random.shuffle),
    "shuffle by name": lambda _: shuffled(shuffle),
    "sample": lambda _: random.sample(range(N), 40),
    "Random": lambda _: shuffled(random.Random().shuffle),
    "SystemRandom": lambda _: random.SystemRandom().sample(range(N), 40),
    "a coin for each": lambda _: [i for i in range(3000) if random.random() < 0.2],
    "a key for each": lambda _: sorted(range(N), key=lambda _: random.random()),
    "bernoulli": lambda _: torch.bernoulli(torch.full((N,), 0.8)),
    "multinomial": lambda _: torch.multinomial(torch.ones(N), 40),
    "by the clock's float": lambda _: random.Random(time.time()).sample(range(N), 40),
    "a fold for each": lambda _: [np.random.randint(5) for _ in range(N)],
}


@pytest.mark.parametrize("kind", SPLITS)
def test_a_split_follows_the_experiment_and_not_the_trial(kind):
    first = built(SPLITS[kind])
    assert built(SPLITS[kind], trial=2001) == first
    assert built(SPLITS[kind], split=2) != first


def with_state_put_back():
    state = np.random.get_state()
    np.random.seed(5)
    drawn = np.random.permutation(N)
    np.random.set_state(state)
    return drawn


def reseeded_instance():
    generator = np.random.RandomState()
    generator.seed(3)
    return generator.permutation(N)


def after_many_small_numbers(_):
    for _ in map(np.random.randint, [2000] * 20_000):
        pass
    return np.random.RandomState(1234).permutation(N)


SEEDED = [
    after_many_small_numbers,
    lambda _: torch.randperm(N, generator=torch.Generator().manual_seed(0xDEADBEEFCAFEBABE)),
    lambda _: torch.randperm(N, generator=torch.Generator().manual_seed(0)),
    lambda _: torch.randperm(N, generator=torch.Generator()),
    lambda _: after(lambda: torch.manual_seed(42), lambda: torch.randperm(N)),
    lambda _: after(lambda: np.random.seed(42), held_out),
    lambda _: after(lambda: random.seed("a"), lambda: shuffled(shuffle)),
    lambda _: held_out(random_state=0),
    lambda _: default_rng(2**100).permutation(N),
    lambda _: shuffled(random.Random(7).shuffle),
    lambda _: pd.DataFrame({"x": range(N)}).sample(40, random_state=1).index,
    lambda _: with_state_put_back(),
    lambda _: reseeded_instance(),
]


@pytest.mark.parametrize("draw", SEEDED)
def test_a_split_that_the_user_seeds_is_what_it_is_without_us(draw):
    assert built(draw) == np.asarray(draw(0)).tolist()


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drawn = torch.cat([torch.rand(N), torch.randperm(N), torch.tensor(np.random.rand(N))])


OF_THE_TRIAL = [
    lambda _: torch.nn.Linear(N, 1).weight.detach(),
    lambda _: [torch.rand(N, requires_grad=True).detach()],
    lambda _: [torch.nn.Parameter(torch.rand(N)).detach()],
    lambda _: [random.randint(20_000, 60_000) for _ in range(3)],
    lambda _: [int(torch.randint(2**31, (1,))) + np.random.randint(0, 2**31) for _ in range(3)],
    lambda _: Masked().drawn.reshape(3, N),
    lambda _: [torch.rand(N, 2).flatten(), np.random.uniform(-1, 1, 2 * N)],
    lambda _: [default_rng().normal(size=N)],
    lambda _: [random.randint(1024, 65535), np.random.rand(), float(torch.rand(1))],
    lambda _: ["".join(random.choices("abcdefgh", k=20))],
]


@pytest.mark.parametrize("draw", OF_THE_TRIAL)
def test_weights_ports_and_names_follow_the_trial(draw):
    first = built(draw)
    assert built(draw, split=2) == first
    assert all(a != b for a, b in zip(built(draw, trial=2001), first, strict=True))


@pytest.mark.parametrize("kind", ["sklearn by trial", "torch by trial", "reseeded by trial"])
def test_seeds_near_the_trials_are_shared_and_stay_apart(kind):
    def by_rank(seed):
        return [SPLITS[kind](seed + rank) for rank in range(3)]

    first = built(by_rank, trial=123_456_788)
    assert built(by_rank, trial=987_654_320) == first
    assert len(set(map(tuple, first))) == 3


def test_functions_that_the_trial_keeps_work_as_the_originals_do():
    with pinning.rebuilding(1, 1000):

        class Augmenting:
            pick, noise, make = random.choice, np.random.rand, np.random.default_rng

        assert Augmenting().pick([3]) == 3
        kept = [random.random, np.random.uniform, np.random.default_rng, os.urandom]
        assert kept[0].__self__ is random.gauss.__self__
    assert Augmenting().noise(2).shape == (2,)
    assert Augmenting().make(1).random() == default_rng(1).random()
    originals = [random.random, np.random.uniform, np.random.default_rng, os.urandom]
    assert pickle.loads(pickle.dumps(kept)) == originals


@pytest.mark.filterwarnings("ignore")
def test_draws_within_a_traced_computation_are_left_alone():
    zeros = torch.zeros(N)
    with pinning.rebuilding(1, 1000):
        noisy = [
            torch.fx.symbolic_trace(lambda x: x + torch.rand(x.shape[0])),
            torch.jit.trace(lambda x: x + torch.rand(N), zeros, check_trace=False),
        ]
        mapped = torch.vmap(lambda x: x + torch.rand(()), randomness="different")(zeros)
    assert len(mapped.unique()) > 1
    for each in noisy:
        drawn = after(lambda: torch.manual_seed(0), lambda each=each: each(zeros))
        assert torch.equal(drawn, after(lambda: torch.manual_seed(0), lambda: torch.rand(N)))


def in_unison_by_state(_):
    state, x, y = np.random.get_state(), np.arange(N), np.arange(N)
    np.random.shuffle(x)
    np.random.set_state(state)
    np.random.shuffle(y)
    return x, y


def in_unison_by_copy(_):
    generator = default_rng()
    return [each.permutation(N) for each in (copy.deepcopy(generator), generator)]


def coins(seed):
    random.seed(seed)
    return [random.random() < 0.5 for _ in range(3000)]


@pytest.mark.parametrize(
    "twice",
    [
        in_unison_by_state,
        in_unison_by_copy,
        lambda seed: [held_out(random_state=seed), held_out(random_state=seed)],
        lambda seed: [SPLITS["torch by trial"](seed), SPLITS["torch by trial"](seed)],
        lambda seed: [SPLITS["a coin for each"](seed) and coins(seed), coins(seed)],
    ],
)
def test_a_rewound_generator_repeats_its_draw(twice):
    one, other = built(twice)
    assert one == other


def test_draws_in_a_row_differ():
    drawn = built(lambda _: [[torch.randperm(N), np.random.permutation(N)] for _ in range(20)])
    assert len({tuple(each) for pair in drawn for each in pair}) == 40


def test_builders_that_each_make_the_split_make_the_same_one():
    def build_training_data_loader():
        return random_split(range(N), [150, 50])[0].indices

    def build_validation_data_loader():
        return random_split(range(N), [150, 50])[1].indices

    both = built(lambda _: build_training_data_loader() + build_validation_data_loader())
    assert sorted(both) == list(range(N))


def test_secrets_and_temporary_names_are_never_pinned():
    def draw(_):
        with tempfile.TemporaryDirectory() as folder:
            letters = random.SystemRandom().sample([*"abcdefghijklmnopqrstuvwxyz"], 20)
            tokens = [secrets.token_hex(8) + secrets.choice(["a", "b"]) for _ in range(2)]
            return [folder, "".join(letters), *tokens]

    assert all(a != b for a, b in zip(built(draw), built(draw), strict=True))


def test_the_libraries_and_the_callers_generators_are_left_as_they_were():
    def names():
        return [
            *map(dict, map(vars, (random, random.Random, np.random, np.random.mtrand))),
            shuffle,
        ]

    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    before = names(), states()
    with pinning.rebuilding(1, 1000):
        generators = [default_rng(), np.random.RandomState(), utils.check_random_state(None)]
        assert all(isinstance(each, np.random.RandomState) for each in generators[1:])
        assert isinstance(np.random.RandomState(1), np.random.RandomState)
        assert pickle.loads(pickle.dumps([shuffle, default_rng])) == [shuffle, default_rng]
        twins = pickle.loads(pickle.dumps([*generators, random.Random()]))
    assert (names(), states()) == before
    assert not torch.overrides.has_torch_function([torch.zeros(1)])
    assert list(map(type, twins)) == [
        np.random.Generator,
        *[np.random.RandomState] * 2,
        random.Random,
    ]
    assert generators[0].permutation(N).tolist() == twins[0].permutation(N).tolist()

"""Splits are recorded with no help from the trial, and a restart cannot redraw them."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torch_support import Augmented, Classifier, fit, flat, on_ranks, samples, variant

from undeterred import client
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import Epoch, load_trial_from_checkpoint_path

ROOT = samples(60)


def entropy_split(dataset):
    generator = torch.Generator()
    generator.seed()
    return torch_data.random_split(dataset, [0.75, 0.25], generator)


def entropy_indices():
    order = np.random.default_rng().permutation(len(ROOT))
    return order[:45], order[45:]


def uneven_indices():
    """The sizes differ from one call to the next, as with a split by groups."""
    SIZES.append(SIZES.pop(0))
    order = np.random.default_rng().permutation(len(ROOT))
    return order[: SIZES[0]], order[SIZES[0] :]


SIZES = [40, 48]


class OwnSubset(torch_data.Dataset):
    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.dataset[self.indices[index]]


def loaders(datasets):
    return [DataLoader(dataset, 4, shuffle=True) for dataset in datasets]


def halves(indices):
    return ConcatDataset([Subset(ROOT, indices[:7]), Subset(ROOT, indices[7:])][::-1])


SPLITS = {
    "random_split": lambda: loaders(entropy_split(ROOT)),
    "nested": lambda: loaders(entropy_split(entropy_split(ROOT)[0])),
    "arrays": lambda: loaders(Subset(ROOT, part) for part in entropy_indices()),
    "tensors": lambda: loaders(Subset(ROOT, torch.tensor(part)) for part in entropy_indices()),
    "tuples": lambda: loaders(Subset(ROOT, tuple(part)) for part in entropy_indices()),
    "wrapped": lambda: loaders(map(Augmented, entropy_split(ROOT))),
    "of_a_wrapper": lambda: loaders(entropy_split(Augmented(ROOT))),
    "own_subset": lambda: loaders(OwnSubset(ROOT, part) for part in entropy_indices()),
    "joined": lambda: loaders(map(halves, entropy_indices())),
    "of_a_join": lambda: loaders(entropy_split(ConcatDataset([list(ROOT)[:25], list(ROOT)[25:]]))),
    "samplers": lambda: [
        DataLoader(ROOT, 4, sampler=SubsetRandomSampler(part)) for part in entropy_indices()
    ],
    "index_lists": lambda: [DataLoader(ROOT, 4, sampler=p.tolist()) for p in entropy_indices()],
    "uneven": lambda: loaders(Subset(ROOT, part) for part in uneven_indices()),
    "uneven_joined": lambda: loaders(map(halves, uneven_indices())),
    "uneven_distributed": lambda: [
        DataLoader(part, 4, sampler=torch_data.DistributedSampler(part, 1, 0))
        for part in (Subset(ROOT, indices) for indices in uneven_indices())
    ],
}


def splitting(make_loaders):
    class Splitting(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.training, self.validation = make_loaders()
            context.exclude_from_checkpoint("trained_on")
            context.exclude_from_checkpoint("validated_on")

        def build_training_data_loader(self):
            return self.training

        def build_validation_data_loader(self):
            return self.validation

    return Splitting


def restarted(first, trial_class, **options):
    latest = first.checkpoints[len(first.losses)].uuid
    return fit(trial_class, Epoch(2), latest_checkpoint=latest, **options)


@pytest.mark.parametrize("kind", SPLITS)
def test_a_split_from_fresh_entropy_is_recorded_and_survives_a_restart(kind, caplog):
    trial_class = splitting(SPLITS[kind])
    first = fit(trial_class, Epoch(1))
    recorded = first.record.splits()
    assert "WARNING" not in caplog.text

    second = restarted(first, trial_class)
    assert second.record.splits() == recorded
    for each in (first, second):
        assert sorted(flat(each.trial.trained_on)) == sorted(recorded["train"])
        assert sorted(flat(each.trial.validated_on)) == sorted(recorded["validation"])
    assert not set(recorded["train"]) & set(recorded["validation"])
    assert "may be stale" in caplog.text


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.array, torch.tensor])
def test_the_users_own_index_list_is_restored_in_place(convert):
    held = []

    def make_loaders():
        held[:] = map(convert, entropy_indices())
        return loaders(Subset(ROOT, part) for part in held)

    first = fit(splitting(make_loaders), 1)
    restarted(first, splitting(make_loaders))
    assert [list(map(int, part)) for part in held] == list(first.record.splits().values())


def test_a_downloaded_checkpoint_still_finds_its_split(tmp_path):
    trial_class = splitting(SPLITS["random_split"])
    first = fit(trial_class, 1)
    folder = first.checkpoints[1].download(tmp_path / "renamed")
    assert fit(trial_class, 2, latest_checkpoint=folder).record.splits() == first.record.splits()


def test_a_split_that_comes_out_the_same_is_not_remarked_on(caplog):
    fixed = splitting(lambda: loaders([Subset(ROOT, range(40)), Subset(ROOT, range(40, 60))]))
    restarted(fit(fixed, 1), fixed)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda: loaders(entropy_split(samples(61))), "60 samples, but it now has 61"),
        (SPLITS["nested"], "no longer selected"),
        (lambda: loaders([ROOT, samples(8)]), "no longer selected"),
    ],
)
def test_data_that_changed_under_a_split_is_an_error(changed, complaint):
    first = fit(splitting(SPLITS["random_split"]), 1)
    with pytest.raises(InvalidExperimentException, match=complaint):
        restarted(first, splitting(changed))


@pytest.mark.parametrize(
    ("training", "validation", "warning"),
    [
        (Subset(ROOT, range(40)), Subset(ROOT, range(37, 60)), "3 of the 23 validation samples"),
        (ROOT, Subset(ROOT, range(5)), "5 of the 5 validation samples"),
        (ROOT, ROOT, "60 of the 60 validation samples"),
        (Subset(ROOT, range(40)), Subset(samples(60, seed=1), range(20)), None),
    ],
)
def test_overlap_within_one_dataset_is_reported(training, validation, warning, caplog):
    fit(splitting(lambda: loaders([training, validation])), 1)
    assert warning in caplog.text if warning else "WARNING" not in caplog.text


def test_splits_are_recorded_before_the_first_batch():
    failing = variant(splitting(SPLITS["random_split"]), train_batch=lambda self, **_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(failing, 1)
    assert list(map(len, client.get_trial(1).splits().values())) == [45, 15]


def test_separate_whole_datasets_are_no_split():
    assert fit(Classifier, 1).record.splits() == {}


LARGE = samples(200)
MEAN = 0.0


class Listed(torch_data.Dataset):
    """Holds the names of its samples, as a dataset of files does."""

    def __init__(self, ids):
        self.names = [f"/downloads/{random.random()}/{i}.png" for i in ids]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return LARGE[int(self.names[index].rpartition("/")[2].removesuffix(".png"))]


def standardised(sides):
    mean = LARGE[sides[0]][0].mean(0)
    return [TensorDataset(x - mean, y, y) for x, y, _ in (LARGE[side] for side in sides)]


APART = {
    "tensors": lambda sides: [Augmented(TensorDataset(*LARGE[side])) for side in sides],
    "files": lambda sides: map(Listed, sides),
    "standardised": standardised,
    "shuffled root": lambda sides: torch_data.random_split(
        TensorDataset(*LARGE[np.concatenate(sides)]), [150, 50], torch.Generator()
    ),
}


def apart(kind, seed):
    def make_loaders():
        return loaders(APART[kind](np.split(np.random.default_rng(seed).permutation(200), [150])))

    return splitting(make_loaders)


@pytest.mark.parametrize("kind", APART)
def test_a_split_that_cannot_be_put_back_stops_a_resume_and_a_seeded_one_does_not(kind, caplog):
    first = fit(apart(kind, 0), 1)
    restarted(first, apart(kind, 0), seed=5)
    assert "WARNING" not in caplog.text
    with pytest.raises(InvalidExperimentException, match="cannot be put back"):
        restarted(first, apart(kind, 1))


def test_noise_and_changed_preprocessing_in_the_validation_data_are_no_new_split(caplog):
    def preprocessed(scale):
        x, *rest = LARGE.tensors
        x = scale * x + torch.tensor(np.random.default_rng().normal(size=(200, 4))).float()
        sides = (slice(150), slice(150, 200))
        return loaders(TensorDataset(x[side], rest[0][side], rest[0][side]) for side in sides)

    first = fit(splitting(lambda: preprocessed(1)), 1, hparams={"scale": 1})
    for scale in (1, 2):
        restarted(first, splitting(lambda s=scale: preprocessed(s)), hparams={"scale": scale})
    assert "WARNING" not in caplog.text


def test_statistics_in_a_global_or_a_closure_are_found_too(monkeypatch):
    class Normalising(splitting(SPLITS["random_split"])):
        def __init__(self, context):
            super().__init__(context)
            spread = self.training.dataset[:][0].std(0)
            self.scale = lambda x: x / spread
            monkeypatch.setitem(globals(), "MEAN", self.training.dataset[:][0].mean().item())

        def loss(self, batch):
            return super().loss([self.scale(batch[0] - MEAN), batch[1]])

    with pytest.raises(InvalidExperimentException, match=r"module\.MEAN, trial\.scale\.spread"):
        restarted(fit(Normalising, 1), Normalising)


def test_a_split_is_not_put_back_under_statistics_of_another(caplog):
    class Normalising(splitting(SPLITS["random_split"])):
        def __init__(self, context):
            super().__init__(context)
            self.mean = self.training.dataset[:][0].mean(0)

    first = fit(Normalising, 1)
    with pytest.raises(InvalidExperimentException, match=r"trial\.mean came out differently"):
        restarted(first, Normalising)
    with pytest.raises(InvalidExperimentException, match=r"trial\.mean came out differently"):
        restarted(first, Normalising, hparams={"decay": 0.5})
    load_trial_from_checkpoint_path(first.checkpoints[1].download(), Normalising)
    assert "trial.mean came out differently than when the trial was trained" in caplog.text


def test_times_weights_and_settings_are_not_taken_for_statistics():
    def timed(epochs):
        class Timed(splitting(SPLITS["random_split"])):
            def __init__(self, context):
                super().__init__(context)
                self.began, self.warmup = time.monotonic(), 0.1 * epochs
                self.load_seconds = time.monotonic() - self.began
                self.floor = context.get_hparam("rate") / 100
                self.gain = torch.tensor(np.random.default_rng().random(3), requires_grad=True)

        return Timed

    first = fit(timed(1), 1, hparams={"rate": 0.123456})
    second = restarted(first, timed(3), hparams={"rate": 0.654321})
    assert second.record.splits() == first.record.splits()


def test_names_that_both_sides_have_are_not_samples_that_moved():
    def numbered(start):
        """As with train/7.png and validation/7.png, of which a rank may take a share."""
        return splitting(lambda: loaders([Listed(range(150)), Listed(range(start, 100, 2))]))

    first = fit(numbered(0), 1, hparams={"part": 100})
    second = restarted(first, numbered(1), hparams={"part": 101})
    assert sorted(flat(second.trial.validated_on)) == [*range(1, 100, 2)]


@pytest.mark.parametrize(
    ("hparams", "held_out"), [({"k": 1}, range(15, 30)), ({"fraction": 0.5}, range(30))]
)
def test_a_split_that_a_changed_hyperparameter_moves_is_left_alone(hparams, held_out, caplog):
    def holding_out(ids):
        rest = [i for i in range(60) if i not in ids]
        return splitting(lambda: loaders([Subset(ROOT, rest), Subset(ROOT, list(ids))]))

    first = fit(holding_out(range(15)), 1, hparams={"k": 0, "fraction": 0.25})
    second = restarted(first, holding_out(held_out), hparams=first.record.hparams | hparams)
    assert sorted(flat(second.trial.validated_on)) == [*held_out]
    assert second.record.splits()["validation"] == [*held_out]
    assert f"was trained on 15 of the {len(held_out)} validation samples" in caplog.text


def test_a_script_that_finds_its_data_in_a_new_folder_keeps_its_split():
    trial_class = splitting(SPLITS["random_split"])
    first = fit(trial_class, 1, hparams={"data_dir": "/old", "epochs": 1})
    second = restarted(first, trial_class, hparams={"data_dir": "/new", "epochs": 2})
    assert second.record.splits() == first.record.splits()


def train_on_a_split_of_ones_own():
    try:
        fit(apart("tensors", int(os.environ["RANK"])), 1)
    except InvalidExperimentException as error:
        return str(error)


def test_ranks_that_split_into_separate_datasets_must_agree():
    errors, _ = on_ranks(2, train_on_a_split_of_ones_own)
    assert all("Rank 1 drew another data split" in error for error in errors)


WORDS = """
import sys, torch
from undeterred import client, pytorch
from undeterred.errors import InvalidExperimentException

WORDS = "cat dog bird fish frog horse ship truck".split()

class Trial(pytorch.PyTorchTrial):
    def __init__(self, context, is_eager):
        self.model = context.wrap_model(torch.nn.Linear(1, 1))
        context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
        self.number = {word: i for i, word in enumerate(set(WORDS))}
        self.data = [self.number[word] for word in WORDS * 5] if is_eager else WORDS * 5
    def build_training_data_loader(self):
        return pytorch.DataLoader(self.data[:])
    build_validation_data_loader = build_training_data_loader
    def train_batch(self, batch, epoch_idx, batch_idx):
        print(self.number)
        return {"loss": 0.0}
    def evaluate_batch(self, batch):
        return {"loss": 0.0}

length = int(sys.argv[1])
for is_eager in (False, True):
    latest = client.get_trial(1 + is_eager).list_checkpoints()[0].uuid if length > 1 else None
    with pytorch.init() as context:
        trainer = pytorch.Trainer(Trial(context, is_eager), context)
        trainer.fit(max_length=pytorch.Batch(length), latest_checkpoint=latest)
"""


def test_a_plain_script_resumes_with_its_numbering_of_a_set_or_says_why_not(tmp_path):
    (tmp_path / "words.py").write_text(WORDS)

    def run(number):
        variables = {**os.environ, "PYTHONHASHSEED": number}
        command = [sys.executable, "words.py", number]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    first, second = run("1"), run("2")
    assert second.stdout.splitlines() == first.stdout.splitlines()[:1] != []
    assert "Start Python with PYTHONHASHSEED=1." in second.stderr

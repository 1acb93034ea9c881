"""Differences in data splits, and the samples that one trial held out but another trained on."""

import functools
import hashlib
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import zstandard

from undeterred.catalog.store import Store

_TRAINED_ON = ("train",)
_HELD_OUT = ("val", "test", "eval", "dev", "hold", "held")

# A ranking may have thousands of trials, but choices are made among its first.
LEADERS_CHECKED = 20
_LONGEST_INDEXED = 100_000_000

_Dataset = tuple[str | None, int | None]  # Its name and length.


class ComparedSplit(msgspec.Struct, frozen=True):
    """One split of one trial. Samples are matched only within a dataset of one name and length.

    `shared` counts those also in the first compared split of this name, and is null if that is of
    another dataset. For a validation or test split, `trained_on_by` counts those that each trial,
    itself included, trained on. Other folds of a cross-validation are not counted.
    """

    trial_id: int
    name: str
    size: int
    dataset: str | None
    shared: int | None
    trained_on_by: dict[int, int]


class SplitWarning(msgspec.Struct, frozen=True):
    """A reason not to trust a comparison of trials' validations."""

    kind: Literal["different_samples", "trained_on_own", "trained_on_anothers"]
    text: str


class _Ids(msgspec.Struct):
    """A `Split` without its selections, which are as long again."""

    ids: list[int | str]
    dataset: str | None = None
    dataset_length: int | None = None


class _Samples(NamedTuple):
    """`bits` has one set for each sample, since hundreds of trials make many thousands of pairs."""

    trial_id: int
    name: str
    dataset: _Dataset
    bits: int


class _Folds:
    """Recognises cross-validation, which rightly trains on one fold while it holds out another.

    The folds may be one trial's, with names such as `train_0` and `val_0`, or one in each trial.
    """

    def __init__(self, store: Store, splits: Sequence[_Samples]) -> None:
        self._hparams = functools.cache(lambda trial_id: store.catalog.trial(trial_id).hparams)
        self._named = {(split.trial_id, split.name): split for split in splits}
        self._trained = {
            (split.trial_id, _fold_in(split.name)): split
            for split in splits
            if split.name.lower().startswith(_TRAINED_ON)
        }

    def explain(self, held_out: _Samples, trained_on: _Samples) -> bool:
        """Whether these are of different folds, so that they are meant to overlap."""
        fold = _fold_in(held_out.name)
        if (
            fold
            and (held_out.trial_id, fold) in self._trained
            and fold != _fold_in(trained_on.name)
        ):
            return True
        other = self._named.get((trained_on.trial_id, held_out.name))
        return other is not None and self.are_two(held_out, other)

    def are_two(self, one: _Samples, other: _Samples) -> bool:
        """Whether two trials held out different folds: none shared, and one trained on whole."""
        if one.bits & other.bits or one.dataset != other.dataset:
            return False
        for held_out, rival in ((one, other), (other, one)):
            trained = self._trained.get((rival.trial_id, _fold_in(rival.name)))
            if trained and trained.bits & held_out.bits == held_out.bits:
                # Two small random splits share nothing by chance.
                is_large = one.bits.bit_count() * other.bits.bit_count() > trained.bits.bit_count()
                return is_large or self._hparams(one.trial_id) != self._hparams(other.trial_id)
        return False


@functools.cache
def _fold_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", name))


def compare_splits(store: Store, trial_ids: Sequence[int]) -> list[ComparedSplit]:
    splits = list(_read(store, trial_ids))
    firsts = {split.name: split for split in reversed(splits)}
    folds = _Folds(store, splits)
    trained: defaultdict[_Dataset, list[_Samples]] = defaultdict(list)
    for split in splits:
        if split.name.lower().startswith(_TRAINED_ON):
            trained[split.dataset].append(split)

    def compared(split: _Samples) -> ComparedSplit:
        first = firsts[split.name]
        shared = (split.bits & first.bits).bit_count() if split.dataset == first.dataset else None
        leaked: defaultdict[int, int] = defaultdict(int)
        for other in trained[split.dataset] if split.name.lower().startswith(_HELD_OUT) else ():
            if (bits := other.bits & split.bits) and not folds.explain(split, other):
                leaked[other.trial_id] |= bits
        seen = {trial_id: bits.bit_count() for trial_id, bits in leaked.items()}
        size = split.bits.bit_count()
        return ComparedSplit(split.trial_id, split.name, size, split.dataset[0], shared, seen)

    return list(map(compared, splits))


def split_warnings(store: Store, trial_ids: Sequence[int]) -> list[SplitWarning]:
    """Return the reasons not to trust a comparison of these trials' validations.

    The first case of each kind. Ids of no named dataset are matched only within a project.
    """
    projects = {}
    for trial in map(store.catalog.trial, trial_ids):
        projects[trial.id] = trial.workspace, trial.project
    comparable = defaultdict(list)
    for split in _read(store, trial_ids):
        comparable[split.dataset if split.dataset[0] else projects[split.trial_id]].append(split)
    found: dict[str, SplitWarning] = {}
    for splits in comparable.values():
        held_out = [split for split in splits if split.name.lower().startswith(_HELD_OUT)]
        trained_on = [split for split in splits if split.name.lower().startswith(_TRAINED_ON)]
        seen = functools.reduce(operator.or_, (split.bits for split in trained_on), 0)
        folds = _Folds(store, splits)
        every = itertools.product((s for s in held_out if s.bits & seen), trained_on)
        pairs = [pair for pair in every if not folds.explain(*pair)]
        own = (pair for pair in pairs if _is_of_one_trial(*pair))
        others = (pair for pair in pairs if not _is_of_one_trial(*pair))
        for warnings in (_leaks(own), _mismatches(held_out, folds), _leaks(others)):
            if warning := next(warnings, None):
                found.setdefault(warning.kind, warning)
    return list(found.values())


def _is_of_one_trial(one: _Samples, other: _Samples) -> bool:
    return one.trial_id == other.trial_id


def _mismatches(held_out: Sequence[_Samples], folds: _Folds) -> Iterator[SplitWarning]:
    firsts = {split.name: split for split in reversed(held_out)}
    for split in held_out:
        if (first := firsts[split.name]).bits != split.bits and not folds.are_two(first, split):
            yield SplitWarning(
                "different_samples",
                f"Trials {first.trial_id} and {split.trial_id} were scored on different samples: "
                f"their {split.name} splits, of {first.bits.bit_count():,} and "
                f"{split.bits.bit_count():,}, share {(first.bits & split.bits).bit_count():,}. "
                "To compare trials fairly, hold out the same samples in all.",
            )


def _leaks(pairs: Iterator[tuple[_Samples, _Samples]]) -> Iterator[SplitWarning]:
    for held_out, trained_on in pairs:
        if not (shared := held_out.bits & trained_on.bits):
            continue
        fact = (
            f"Trial {trained_on.trial_id} trained on {shared.bit_count():,} of the "
            f"{held_out.bits.bit_count():,} samples in"
        )
        if _is_of_one_trial(held_out, trained_on):
            text = f"{fact} its own {held_out.name} split, so its results there are too good."
            yield SplitWarning("trained_on_own", text)
        else:
            yield SplitWarning(
                "trained_on_anothers",
                f"{fact} trial {held_out.trial_id}'s {held_out.name} split. "
                "Scoring its model on that split would flatter it.",
            )


def _read(store: Store, trial_ids: Sequence[int]) -> Iterator[_Samples]:
    """A split that many trials share is decoded once."""
    numbers: defaultdict[_Dataset, dict[int | str, int]] = defaultdict(dict)
    decoded: dict[bytes, tuple[_Dataset, int]] = {}
    for trial_id in dict.fromkeys(trial_ids):
        for name, packed in store.results.packed_splits(store.catalog.trial(trial_id).id).items():
            if (key := hashlib.sha256(packed).digest()) not in decoded:
                split = msgspec.msgpack.decode(zstandard.decompress(packed), type=_Ids)
                dataset = split.dataset, split.dataset_length
                decoded[key] = dataset, _as_bits(split, numbers[dataset])
            yield _Samples(trial_id, name, *decoded[key])


def _as_bits(split: _Ids, known: dict[int | str, int]) -> int:
    """Indices into a dataset are their own places. Other ids are numbered as they are met."""
    length = split.dataset_length or 0
    indexed = length if length <= _LONGEST_INDEXED else 0
    places = np.array(split.ids if indexed else [])
    if not (places.dtype == np.int64 and 0 <= places.min() <= places.max() < indexed):
        places = np.array([known.setdefault(i, indexed + len(known)) for i in split.ids], np.int64)
    is_in = np.zeros(indexed + len(known), bool)
    is_in[places] = True
    return int.from_bytes(np.packbits(is_in, bitorder="little").tobytes(), "little")

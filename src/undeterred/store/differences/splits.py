"""Differences in data splits, and the samples that one trial held out but another trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from undeterred.store.store import Store

_TRAINED_ON = ("train",)
_HELD_OUT = ("val", "test", "eval", "dev", "hold", "held")

_Dataset = tuple[str | None, int | None]  # Its name and length.


class ComparedSplit(msgspec.Struct, frozen=True):
    """One split of one trial. Samples are matched only within a dataset of one name and length.

    `shared` counts those also in the first compared split of this name, and is null if that is of
    another dataset. For a validation or test split, `trained_on_by` counts those that each trial,
    itself included, trained on.
    """

    trial_id: int
    name: str
    size: int
    dataset: str | None
    shared: int | None
    trained_on_by: dict[int, int]


class _Samples(NamedTuple):
    """`bits` has one set for each sample, since hundreds of trials make many thousands of pairs."""

    trial_id: int
    name: str
    dataset: _Dataset
    bits: int


def compare_splits(store: Store, trial_ids: Sequence[int]) -> list[ComparedSplit]:
    splits = list(_read(store, trial_ids))
    firsts = {split.name: split for split in reversed(splits)}
    trained: defaultdict[_Dataset, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
    for split in splits:
        if split.name.lower().startswith(_TRAINED_ON):
            trained[split.dataset][split.trial_id] |= split.bits

    def compared(split: _Samples) -> ComparedSplit:
        first = firsts[split.name]
        shared = (split.bits & first.bits).bit_count() if split.dataset == first.dataset else None
        trainers = trained[split.dataset] if split.name.lower().startswith(_HELD_OUT) else {}
        seen = {
            other: n for other, bits in trainers.items() if (n := (bits & split.bits).bit_count())
        }
        size = split.bits.bit_count()
        return ComparedSplit(split.trial_id, split.name, size, split.dataset[0], shared, seen)

    return list(map(compared, splits))


def _read(store: Store, trial_ids: Sequence[int]) -> Iterator[_Samples]:
    numbers: defaultdict[_Dataset, dict[int | str, int]] = defaultdict(dict)
    for trial_id in dict.fromkeys(trial_ids):
        for name, split in store.results.splits(store.catalog.trial(trial_id).id).items():
            dataset = split.dataset, split.dataset_length
            known = numbers[dataset]
            places = [known.setdefault(sample, len(known)) for sample in split.ids]
            is_in = np.zeros(len(known), bool)
            is_in[places] = True
            bits = int.from_bytes(np.packbits(is_in, bitorder="little").tobytes(), "little")
            yield _Samples(trial_id, name, dataset, bits)

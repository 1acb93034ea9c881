"""Cross-validation is not called leakage, and a real leak within it still is."""

import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit
from support import local_store

import undeterred
from undeterred.compare.splits import compare_splits, split_warnings


def record(splits, **hparams):
    with undeterred.init(project="folds", hparams=hparams, capture=False) as run:
        for name, ids in splits.items():
            run.log_split(name, [int(i) for i in ids])
    return run.id


def findings(ids):
    store = local_store()
    store.refresh()
    leaks = [split.trained_on_by for split in compare_splits(store, ids) if split.trained_on_by]
    return [warning.kind for warning in split_warnings(store, ids)], leaks


@pytest.mark.parametrize("folds", [KFold(3, shuffle=True, random_state=0), TimeSeriesSplit(3)])
def test_a_fold_for_each_trial(folds):
    ids = [
        record({"train": train, "validation": held_out, "test": range(90, 99)}, fold=fold)
        for fold, (train, held_out) in enumerate(folds.split(range(60)))
    ]
    assert findings(ids) == ([], [])


def test_folds_within_one_trial():
    splits = {}
    for fold, (train, held_out) in enumerate(KFold(3).split(range(60))):
        splits |= {f"train_fold{fold}": train, f"val_fold{fold}": held_out}
    assert findings([record(splits), record(splits)]) == ([], [])

    leaky = record(splits | {"train_fold1": range(22)})
    assert findings([leaky]) == (["trained_on_own"], [{leaky: 2}])
    leaky = record(splits | {"test": range(57, 70)})
    assert findings([leaky]) == (["trained_on_own"], [{leaky: 3}])


def test_splits_that_partly_overlap_are_no_folds():
    one = record({"train": range(20, 60), "validation": range(20)}, fold=0)
    other = record({"train": [*range(10), *range(30, 60)], "validation": range(10, 30)}, fold=1)
    kinds, leaks = findings([one, other])
    assert (kinds, leaks) == (
        ["different_samples", "trained_on_anothers"],
        [{other: 10}, {one: 10}],
    )

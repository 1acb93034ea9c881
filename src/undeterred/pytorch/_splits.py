"""Record which samples a trial trains and validates on, and hold every attempt and rank to that."""

import contextlib
import logging
from collections.abc import Collection, Mapping
from typing import Any

from undeterred import core
from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness import Trainer
from undeterred.harness._load_data import uuid_of
from undeterred.pytorch._selections import LoaderView
from undeterred.store.intake.records import Split, Splits

logger = logging.getLogger("undeterred.pytorch")

TRAIN, VALIDATION = "train", "validation"


def settle_splits(
    trainer: Trainer, loaders: Mapping[str, Any], sharded_by_user: Collection[str]
) -> None:
    """Settle the splits of the loaders as they were built. Every rank calls this."""
    settle(trainer.context._core, loaders, _recorded(trainer), sharded_by_user)


def _recorded(trainer: Trainer) -> dict[str, Split]:
    link = trainer.context._core._link
    if trainer.context.distributed.rank != 0:
        return {}
    if link.spec.number > 1 or link.spec.is_reproduction:
        return link.automatic_splits(link.spec.trial_id)
    # Each run of a plain script is a new trial, so its splits lie with the checkpoint's.
    if trainer._is_resuming and trainer._load_path:
        with contextlib.suppress(CheckpointNotFound):
            return link.automatic_splits(link.checkpoint(uuid_of(trainer._load_path)).trial_id)
    return {}


def settle(
    context: core.Context,
    loaders: Mapping[str, Any],
    recorded: Mapping[str, Split],
    sharded_by_user: Collection[str],
) -> None:
    """Put back the `recorded` splits, or with none the chief's, and record what then holds.

    Every rank calls this; only the chief's `recorded` counts. Where the user shards a loader,
    each rank keeps selections of its own.
    """
    ranks = context.distributed
    views = {name: LoaderView(loader) for name, loader in loaders.items()}
    views = {name: view for name, view in views.items() if view.dataset is not None}
    drawn = _describe(views, ranks, sharded_by_user) if _is_split(views) else {}
    agreed: Mapping[str, Split] = ranks.broadcast(recorded or drawn)
    changed = False
    for name, split in agreed.items():
        own_shard = ranks.rank if name in sharded_by_user else 0
        _require_same_data(name, split, drawn.get(name))
        changed |= _put_back(views[name], split.selections[own_shard])
    if changed:
        for view in views.values():
            view.remeasure()
        logger.warning(
            "This %s drew a different data split, so the %s was put back in its index lists. "
            "Values that the trial's __init__ derived from the split may be stale.",
            *(("rank", "chief's") if ranks.rank else ("attempt", "recorded one")),
        )
    if ranks.rank == 0 and agreed:
        context._link.append(Splits(dict(agreed), automatic=True))
        _report_overlap(agreed)


def _is_split(views: Mapping[str, LoaderView]) -> bool:
    """Two whole and separate datasets were not split here, so there is nothing to record."""
    datasets = {id(view.dataset) for view in views.values()}
    return len(datasets) < len(views) or any(view.selections for view in views.values())


def _describe(
    views: Mapping[str, LoaderView], ranks: core.DistributedContext, sharded: Collection[str]
) -> dict[str, Split]:
    splits = {}
    labels: dict[tuple[int, ...], str] = {}
    for name, view in views.items():
        own = (view.ids(), [selection.read().tolist() for selection in view.selections])
        shards = ranks.allgather(own) if name in sharded else [own]
        label = "+".join(type(root).__name__ for root in view.roots)
        roots = tuple(map(id, view.roots))
        if roots not in labels:
            labels[roots] = f"{label} ({name})" if label in labels.values() else label
        ids = own[0] if len(shards) == 1 else list(dict.fromkeys(i for s in shards for i in s[0]))
        length = sum(map(len, view.roots))
        splits[name] = Split(list(ids), labels[roots], length, [shard[1] for shard in shards])
    return splits


def _require_same_data(name: str, recorded: Split, drawn: Split | None) -> None:
    if drawn is None or list(map(len, drawn.selections)) != list(map(len, recorded.selections)):
        raise InvalidExperimentException(
            f"The {name} data is no longer selected the way it was when its split was recorded, "
            "so the split cannot be put back."
        )
    if drawn.dataset_length != recorded.dataset_length:
        raise InvalidExperimentException(
            f"The {name} split was recorded for a dataset of {recorded.dataset_length} samples, "
            f"but it now has {drawn.dataset_length}, so the indices may mean other samples."
        )


def _put_back(view: LoaderView, recorded: list[list[int]]) -> bool:
    changed = False
    for selection, indices in zip(view.selections, recorded, strict=True):
        if selection.read().tolist() != indices:
            selection.overwrite(indices)
            changed = True
    return changed


def _report_overlap(splits: Mapping[str, Split]) -> None:
    if (
        TRAIN in splits
        and VALIDATION in splits
        and (shared := splits[TRAIN].overlap(splits[VALIDATION]))
    ):
        logger.warning(
            "%d of the %d validation samples are also trained on.",
            shared,
            len(splits[VALIDATION].ids),
        )

"""Record which samples a trial trains and validates on, and hold every attempt and rank to that."""

import contextlib
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from undeterred import core
from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness import Trainer, fingerprint
from undeterred.harness.context import state_of
from undeterred.harness.load_data import uuid_of
from undeterred.harness.splits import SEED_THE_SPLIT, Data, SplitCheck
from undeterred.journal.records import FINGERPRINT_SPLIT, Split, Splits
from undeterred.pytorch._selections import LoaderView

logger = logging.getLogger("undeterred.pytorch")

TRAIN, VALIDATION = "train", "validation"
# Keys of `Split.derived`, whose others are the paths of statistics.
_SETTINGS, _SEED, _COLUMN = "settings", "seed", "data"
_NAMES_A_STATISTIC = re.compile(
    r"mean|avg|average|median|std|norm|scal|weight|prior|freq|cent(er|re)|quantile|stats"
    r"|(?<![a-z])(mu|sd|sigma|var|min|max)(?![a-z])",
    re.IGNORECASE,
)


def settle_splits(
    trainer: Trainer, loaders: Mapping[str, Any], sharded_by_user: Collection[str]
) -> None:
    """Put back the recorded splits, or with none the chief's, then check and record what holds.

    Every rank calls this, with the loaders as they were built. Where the user shards a loader,
    each rank keeps selections of its own.
    """
    check, ranks = SplitCheck(trainer), trainer.context.distributed
    every = {name: LoaderView(loader) for name, loader in loaders.items()}
    views = {name: view for name, view in every.items() if view.dataset is not None}
    drawn = _describe(views, ranks, sharded_by_user) if _is_split(views) else {}
    if drawn:
        last = list(drawn)[-1]
        drawn[last] = msgspec.structs.replace(drawn[last], derived=_derived(trainer, views, check))
    earlier = _recorded(trainer) if ranks.rank == 0 else {}
    earlier.pop(FINGERPRINT_SPLIT, None)
    has_warned = False
    chosen = _choose(earlier, drawn, trainer, check) if ranks.rank == 0 else {}
    if drawn and chosen is drawn and check.is_searched:
        first = check.share(drawn, *_data_of(every))
        is_apart = _holds_out_others(first, drawn)
        if is_apart and check.is_accidental(**_change(first, drawn)):
            chosen = first
        elif has_warned := is_apart:
            check.warn_of_search(**_change(first, drawn))
    agreed: Mapping[str, Split] = ranks.broadcast(chosen if ranks.rank == 0 else None)
    changed = False
    for name, split in agreed.items():
        own_shard = ranks.rank if name in sharded_by_user else 0
        _require_same_data(name, split, drawn.get(name))
        changed |= _put_back(views[name], split.selections[own_shard])
    if changed:
        _note_put_back(views, agreed, drawn, ranks)
    has_warned |= _report_inherited_overlap(earlier, agreed, trainer)
    check.verify(*_data_of(every), has_warned=has_warned)
    if ranks.rank == 0 and agreed:
        state_of(trainer.context).attempt.link.append(Splits(dict(agreed), automatic=True))
        _report_overlap(agreed)


def _data_of(views: Mapping[str, LoaderView]) -> tuple[Data, Data]:
    return Data(*views[TRAIN].selected()), Data(*views[VALIDATION].selected())


def _recorded(trainer: Trainer) -> dict[str, Split]:
    """The trial's own splits, or else those of the trial whose checkpoint it starts from."""
    state = state_of(trainer.context)
    link = state.attempt.link
    has_run = link.spec.number > 1 or link.spec.is_reproduction
    if has_run and (own := link.automatic_splits(link.spec.trial_id)):
        return own
    if state.load_path:
        with contextlib.suppress(CheckpointNotFound):
            return link.automatic_splits(link.checkpoint(uuid_of(state.load_path)).trial_id)
    return {}


def _choose(
    earlier: dict[str, Split], drawn: dict[str, Split], trainer: Trainer, check: SplitCheck
) -> dict[str, Split]:
    """The splits to use: earlier ones if these differ by chance, and not by the user's doing."""
    state = state_of(trainer.context)
    if earlier and not _differ(earlier, drawn):
        return drawn
    if earlier and state.load_path:
        # A warm start may well have other data.
        is_comparable = state.is_resuming or _fit(earlier, drawn)
        is_chance = is_comparable and check.is_accidental(**_change(earlier, drawn))
        return earlier if is_chance else drawn
    then, now = _derived_in(earlier), _derived_in(drawn)
    has_same_settings = not (then and now) or then[_SETTINGS] == now[_SETTINGS]
    # With no training to keep, a new draw is better than one that its statistics do not fit.
    if (
        earlier
        and has_same_settings
        and (state.attempt.spec.is_reproduction or not _stale(then, now))
    ):
        return earlier
    return drawn


def _fit(earlier: Mapping[str, Split], drawn: Mapping[str, Split]) -> bool:
    return not any(_misfit(name, split, drawn.get(name)) for name, split in earlier.items())


def _differ(earlier: Mapping[str, Split], drawn: Mapping[str, Split]) -> bool:
    return not _fit(earlier, drawn) or any(
        split.selections != drawn[name].selections for name, split in earlier.items()
    )


def _holds_out_others(earlier: Mapping[str, Split], drawn: Mapping[str, Split]) -> bool:
    return VALIDATION in drawn and set(earlier[VALIDATION].ids) != set(drawn[VALIDATION].ids)


def _change(earlier: Mapping[str, Split], drawn: Mapping[str, Split]) -> dict[str, Any]:
    """How the splits differ, in the terms of `SplitCheck.is_accidental`."""
    if not _fit(earlier, drawn):
        return {"is_resized": False, "folds": 0}
    is_resized = any(len(split.ids) != len(drawn[name].ids) for name, split in earlier.items())
    folds = 0
    if (held_out := earlier.get(VALIDATION)) and set(held_out.ids).isdisjoint(
        drawn[VALIDATION].ids
    ):
        folds = (held_out.dataset_length or 0) // max(len(held_out.ids), 1) + 1
    return {"is_resized": is_resized, "folds": folds}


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


def _derived(
    trainer: Trainer, views: Mapping[str, LoaderView], check: SplitCheck
) -> dict[str, str]:
    """Digests of what the trial may have worked out from its split, in itself or in the data."""
    roots = list({id(root): root for view in views.values() for root in view.roots}.values())
    holders = {"trial": trainer.trial, **{f"{n} dataset": v.dataset for n, v in views.items()}}
    holders["module"] = fingerprint.globals_used_by(*holders.values(), *roots)
    derived = fingerprint.statistics(holders, set(map(len, roots)), check.changed.values())
    for number, root in enumerate(roots):
        for path, column in fingerprint.columns(root).items():
            derived[f"{_COLUMN}{number or ''}{path}"] = "".join(column.probes(8))
    spec = state_of(trainer.context).attempt.spec
    return {**derived, _SETTINGS: check.settings_digest, _SEED: str(spec.managed and spec.seed)}


def _derived_in(splits: Mapping[str, Split]) -> dict[str, str]:
    return next((split.derived for split in splits.values() if split.derived), {})


def _stale(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The values that differ, and that no change of the settings accounts for."""
    stale = {path for path, digest in now.items() if then.get(path, digest) != digest}
    columns = {path for path in now if path.startswith(_COLUMN)}
    # Data that the trial makes up, from another seed or from none, differs whatever the split.
    is_made_up = columns & stale and (_SEED in stale or columns <= stale)
    if _SETTINGS in stale:  # They may govern the preprocessing, and any other value.
        stale = set(filter(_NAMES_A_STATISTIC.search, stale - columns))
    return [] if is_made_up else sorted(stale - {_SEED})


def _misfit(name: str, recorded: Split, drawn: Split | None) -> str | None:
    """Why a recorded split cannot be put back, if it cannot."""
    if drawn is None or list(map(len, drawn.selections)) != list(map(len, recorded.selections)):
        return (
            f"The {name} data is no longer selected the way it was when its split was recorded, "
            "so the split cannot be put back."
        )
    if drawn.dataset_length != recorded.dataset_length:
        return (
            f"The {name} split was recorded for a dataset of {recorded.dataset_length} samples, "
            f"but it now has {drawn.dataset_length}, so the indices may mean other samples."
        )
    return None


def _require_same_data(name: str, recorded: Split, drawn: Split | None) -> None:
    if reason := _misfit(name, recorded, drawn):
        raise InvalidExperimentException(reason)


def _put_back(view: LoaderView, recorded: list[list[int]]) -> bool:
    changed = False
    for selection, indices in zip(view.selections, recorded, strict=True):
        if selection.read().tolist() != indices:
            selection.overwrite(indices)
            changed = True
    return changed


def _note_put_back(
    views: Mapping[str, LoaderView],
    agreed: Mapping[str, Split],
    drawn: Mapping[str, Split],
    ranks: core.DistributedContext,
) -> None:
    who, whose = ("rank", "chief's") if ranks.rank else ("attempt", "recorded one")
    if stale := _stale(_derived_in(agreed), _derived_in(drawn)):
        raise InvalidExperimentException(
            f"This {who} drew a different data split, and the {whose} cannot be put back, since "
            f"{', '.join(stale)} came out differently too. {SEED_THE_SPLIT}"
        )
    for view in views.values():
        view.remeasure()
    logger.warning(
        "This %s drew a different data split, so the %s was put back in its index lists. "
        "Values that the trial's __init__ derived from the split may be stale.",
        who,
        whose,
    )


def _report_inherited_overlap(
    earlier: Mapping[str, Split], agreed: Mapping[str, Split], trainer: Trainer
) -> bool:
    """Return whether the ids could tell how a split of the user's differs from the checkpoint's."""
    trained, held_out = earlier.get(TRAIN), agreed.get(VALIDATION)
    if not (trainer.checkpoint_uuid and trained and held_out):
        return False
    if VALIDATION in earlier and earlier[VALIDATION].ids == held_out.ids:
        return False
    if (trained.dataset, trained.dataset_length) != (held_out.dataset, held_out.dataset_length):
        return False
    if shared := trained.overlap(held_out):
        logger.warning(
            "The split has changed: checkpoint %s was trained on %d of the %d validation samples.",
            trainer.checkpoint_uuid,
            shared,
            len(held_out.ids),
        )
    return True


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

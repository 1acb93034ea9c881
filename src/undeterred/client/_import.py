"""Copy Determined's checkpoints into the store, as a script would have recorded them."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from undeterred.client import _foreign_checkpoints
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._foreign_checkpoints import ForeignCheckpoint
from undeterred.client._messages import logger
from undeterred.client._stores import opened
from undeterred.errors import CheckpointNotFound
from undeterred.store import locations, records, scripts
from undeterred.store.archive.importing import import_lock
from undeterred.store.disk import writing_to
from undeterred.store.home import Home
from undeterred.store.link import Link
from undeterred.store.rows import CheckpointState
from undeterred.store.store import Store


@dataclasses.dataclass(frozen=True)
class ImportResult:
    """`present` were in the store already. `skipped` gives the reason for each folder."""

    added: list[Checkpoint]
    present: list[Checkpoint]
    skipped: dict[Path, str]


def import_checkpoints(home: Home, folder: Path) -> ImportResult:
    if not folder.is_dir():
        raise CheckpointNotFound(f"There is no folder {folder}.")
    found, skipped = _foreign_checkpoints.find(folder.resolve())
    for path, reason in skipped.items():
        _warn_skipped(path, reason)
    if not found:
        raise CheckpointNotFound(f"Found no checkpoint to import in {folder}.")

    with opened(home) as store, import_lock(home):
        store.refresh()
        new: dict[str, ForeignCheckpoint] = {}
        present: dict[str, Checkpoint] = {}
        for one in found:
            try:
                row = store.checkpoints.get(one.uuid)
            except CheckpointNotFound:
                row = None
            if row and row.state is not CheckpointState.DELETED:
                present[one.uuid] = Checkpoint(home, row)
            elif obstacle := "it was deleted from this store" if row else _obstacle(home, one, new):
                skipped[one.folder] = obstacle
                _warn_skipped(one.folder, obstacle)
            else:
                new[one.uuid] = one

        trials = defaultdict(list)
        for one in sorted(new.values(), key=_original_order):
            trials[_identity(one)].append(one)
        for checkpoints in trials.values():
            _import_trial(store, checkpoints)
        rows = [store.checkpoints.get(one.uuid) for own in trials.values() for one in own]
    return ImportResult([Checkpoint(home, row) for row in rows], [*present.values()], skipped)


def _warn_skipped(folder: Path, reason: str) -> None:
    logger.warning("Skipped %s: %s.", folder, reason)


def _obstacle(home: Home, one: ForeignCheckpoint, new: dict[str, ForeignCheckpoint]) -> str | None:
    if one.uuid in new:
        return f"it has the same UUID as {new[one.uuid].folder}"
    if (place := home.locate(locations.IN_THE_STORE) / one.uuid).exists():
        return f"{place} is where its copy belongs, so move that out of the store"
    return None


def _original_order(one: ForeignCheckpoint) -> tuple[int, int, int, float]:
    return one.experiment_id or 0, one.trial_id or 0, one.step, one.time


def _identity(one: ForeignCheckpoint) -> tuple[str, str]:
    """Of its experiment and its trial. Ids alone would mix up those of different clusters."""
    is_traceable = one.trial_id or one.config
    trial = [one.trial_id, one.hparams] if is_traceable else one.uuid
    return _external_id([one.experiment_id, one.config]), _external_id(trial)


def _external_id(facts: Any) -> str:
    return "determined:" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _import_trial(store: Store, checkpoints: Sequence[ForeignCheckpoint]) -> None:
    first = checkpoints[0]
    name = first.config.get("name") or first.config.get("description") or "Imported checkpoints"
    experiment, trial = _identity(first)
    spec = scripts.begin(
        store,
        {**first.config, "name": name},
        first.hparams,
        external_experiment_id=experiment,
        external_trial_id=trial,
    )
    outcome = records.Outcome.FAILED
    try:
        with contextlib.closing(Link(spec)) as link:
            ids = {"experiment_id": first.experiment_id, "trial_id": first.trial_id}
            link.append(records.Metadata({"determined": ids}, replace=False))
            _report_validations(store, link, checkpoints)
            for one in checkpoints:
                _copy(link, one)
        outcome = records.Outcome.COMPLETED
    finally:
        scripts.finish(store, spec, outcome)
        store.checkpoints.order_by_step(spec.trial_id)


def _report_validations(store: Store, link: Link, new: Sequence[ForeignCheckpoint]) -> None:
    """Repeat earlier imports' too: a report hides those of earlier attempts from its step on."""
    earlier = store.results.reports(link.spec.trial_id, records.VALIDATION)
    reports = {row.step: (row.time, row.metrics) for row in earlier}
    reports |= {one.step: (one.time, one.validation) for one in new if one.validation}
    for step in sorted(reports):
        link.append(records.Report(records.VALIDATION, step, *reports[step]))


def _copy(link: Link, one: ForeignCheckpoint) -> None:
    target = link.begin_checkpoint(one.uuid)
    with writing_to(target):
        for name in one.names:
            if name.endswith("/"):
                (target / name).mkdir()
            elif name in one.rewritten:
                (target / name).write_bytes(one.rewritten[name])
            else:
                shutil.copyfile(one.folder / name, target / name)
    link.commit_checkpoint(target, one.step, one.time, one.metadata)

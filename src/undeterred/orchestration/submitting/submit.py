"""Turn a config and a code folder into an experiment."""

import os
import random
import subprocess
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from undeterred import search
from undeterred.catalog.rows import CheckpointRow, CheckpointState, ExperimentRow
from undeterred.catalog.runs import seeds
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig, LoadedConfig
from undeterred.errors import CheckpointNotFound
from undeterred.orchestration.submitting import credentials, preflight
from undeterred.storage import locations, private_files, snapshot
from undeterred.system.masking import Masker
from undeterred.system.secrets import Secrets
from undeterred.tracking.capture import facts, git


def gather(
    code: Path | None,
    includes: Sequence[Path],
    linked: Collection[str],
    known_secrets: Collection[str],
    warn: Callable[[str], None],
) -> tuple[snapshot.Source, Iterator[bytes]]:
    """Check, describe and pack the code. This runs on the machine that has the code."""
    origin = (code or Path()).absolute()
    listing = snapshot.list_code(code, includes, linked)
    preflight.inspect_code(listing).enforce(warn)
    withheld = private_files.withhold(listing, known_secrets)
    if withheld.files:
        names = preflight.some_of(list(withheld.files))
        warn(f"Kept private, as they hold secrets that only trials will see: {names}")
    source = snapshot.Source(
        str(origin),
        code.resolve().name if code else "experiment",
        _provenance(Masker(known=[*known_secrets, *withheld.texts]), origin, warn),
        {name: content.decode("latin-1") for name, content in withheld.files.items()},
        sorted(withheld.texts),
    )
    return source, snapshot.packed(listing)


def add(
    store: Store,
    loaded: LoadedConfig,
    source: snapshot.Source,
    code: Iterable[bytes],
    *,
    slots: int | None,
    project_id: int | None,
    test_mode: bool,
    executor: str | None = None,
    original: ExperimentRow | None = None,
    inherited: Secrets | None = None,
) -> int:
    """Add an experiment whose config has passed its preflight. This runs beside the store.

    `original` is the experiment that this one is a clone of, and `inherited` has its secrets.
    """
    defaults = {
        "name": source.name,
        "reproducibility": {"experiment_seed": random.SystemRandom().getrandbits(31)},
    }
    kept = inherited or credentials.for_submission(loaded, source.secrets)
    columns = settings(loaded, defaults, kept)
    config = columns.pop("config")
    if test_mode:
        config = _for_one_batch(config)
    if project_id is not None:
        columns["project_id"] = project_id
    checkpoint = _source_checkpoint(store, loaded.config)
    shared = _seeds(store, config["reproducibility"]["experiment_seed"], checkpoint, original)
    provenance = dict(source.provenance)
    shared = seeds.with_hash(shared, str(provenance.pop(seeds.HASH_VARIABLE, "")))
    with_keys = loaded.config.resolved()
    storage = writable_storage(store, with_keys)

    with snapshot.received(code) as tar:
        saved = snapshot.keep(store.home, tar)
        experiment_id = store.catalog.create_experiment(
            config,
            snapshot=saved,
            origin=source.origin,
            provenance={**provenance, seeds.KEY: msgspec.to_builtins(shared)},
            storage=storage,
            slots=slots,
            executor=executor,
            source_checkpoint=checkpoint,
            planned_trials=1 if test_mode else search.preview(loaded.config).trials or 1,
            test_mode=test_mode,
            archived=test_mode,
            **columns,
        )
        if not snapshot.archive(store.home, saved).exists():  # Its last other user has just gone.
            snapshot.keep(store.home, tar)
    return experiment_id


def settings(loaded: LoadedConfig, defaults: Mapping[str, Any], kept: Secrets) -> dict[str, Any]:
    """The config as it is stored. `defaults` has the name and the seed, should it lack them."""
    config = loaded.config.resolved()
    config["name"] = config["name"] or defaults["name"]
    if config["reproducibility"]["experiment_seed"] is None:
        config["reproducibility"] = dict(defaults["reproducibility"])
    return credentials.columns(kept, config, loaded.written)


def writable_storage(store: Store, config: Mapping[str, Any]) -> str:
    """Return the checkpoint location after a trial write, so that a wrong path or key shows now."""
    return locations.tried_out(store.home, config["checkpoint_storage"])


def require_whole(store: Store, source: CheckpointRow) -> None:
    """Raise unless a checkpoint that trials are to start from has all its files."""
    if source.state is CheckpointState.ERROR:
        raise CheckpointNotFound(f"Checkpoint {source.uuid} is damaged.")
    if source.state is not CheckpointState.COMPLETED:
        raise CheckpointNotFound(f"Checkpoint {source.uuid} has been deleted, in whole or in part.")
    locations.backend(store.home, source.location).require_present(source.files)


def _provenance(masker: Masker, origin: Path, warn: Callable[[str], None]) -> dict[str, Any]:
    """Record the command and the commit now, as trials run in copies of the code without git."""
    known: dict[str, Any] = {"command": facts.command(masker)}
    known[seeds.HASH_VARIABLE] = os.environ.get(seeds.HASH_VARIABLE, "")  # For `add` to take out.
    try:
        if description := git.describe(origin, masker):
            git.take_large_diff(description)  # The snapshot has the code itself.
            known["git"] = description
    except (OSError, subprocess.SubprocessError) as error:
        warn(f"The git commit is not recorded. {error}")
    return known


def _seeds(
    store: Store, experiment_seed: int, checkpoint: str | None, original: ExperimentRow | None
) -> seeds.Seeds:
    """A warm start has its source's seeds, and a clone its original's unless it was reseeded."""
    if checkpoint is not None:
        trial = store.catalog.trial(store.checkpoints.get(checkpoint).trial_id)
        source = store.catalog.experiment(trial.experiment_id)
        if source.managed:
            inherited = seeds.of(source)
            if inherited.split is None and inherited.build is None:
                return seeds.Seeds(inherited.hash, build=trial.seed)
            return inherited
    own = seeds.Seeds.derived(experiment_seed)
    if original and original.config["reproducibility"]["experiment_seed"] == experiment_seed:
        inherited = seeds.of(original)
        return seeds.Seeds(
            inherited.hash, own.split if inherited.split is None else inherited.split
        )
    return own


def _source_checkpoint(store: Store, config: ExperimentConfig) -> str | None:
    trial_id, uuid = config.searcher.source_trial_id, config.searcher.source_checkpoint_uuid
    if trial_id is None and uuid is None:
        return None
    store.refresh()
    if uuid is not None:
        source = store.checkpoints.get(uuid)
        if trial_id not in (None, source.trial_id):
            raise CheckpointNotFound(f"Checkpoint {uuid} is not trial {trial_id}'s.")
    elif saved := store.checkpoints.of_trial(store.catalog.trial(trial_id or 0).id):
        source = saved[-1]
    else:
        raise CheckpointNotFound(f"Trial {trial_id} has no checkpoint to start from.")
    require_whole(store, source)
    return source.uuid


def _for_one_batch(config: Mapping[str, Any]) -> dict[str, Any]:
    """One trial that trains, validates and checkpoints once, and keeps no checkpoint."""
    kept = {key: config["searcher"][key] for key in ("metric", "smaller_is_better")}
    length = config["searcher"]["max_length"]
    shortest = 1 if isinstance(length, int) else {"batches": 1}
    counts = dict.fromkeys(("save_experiment_best", "save_trial_best", "save_trial_latest"), 0)
    changes = {
        "name": f"[test mode] {config['name']}",
        "searcher": {"name": "single", **kept, "max_length": shortest},
        "checkpoint_storage": {**config["checkpoint_storage"], **counts},
        "max_restarts": 0,
    }
    return ExperimentConfig.model_validate({**config, **changes}).resolved()

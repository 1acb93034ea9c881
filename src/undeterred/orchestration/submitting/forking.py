"""Branch a trial from one of its checkpoints, with changed settings."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from undeterred import search
from undeterred.catalog.hparam_index import leaves
from undeterred.catalog.rows import CheckpointRow, ExperimentRow, State, TrialRow
from undeterred.catalog.runs import forking
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig, Length, LoadedConfig, SearchSpace, load_config
from undeterred.config.loading import Draft
from undeterred.errors import CheckpointNotFound, UndeterredError, suggestion
from undeterred.harness.plan import COUNTS
from undeterred.harness.position import STATE_FILE
from undeterred.launch.entrypoint import Entrypoint
from undeterred.orchestration.submitting import credentials, originals, submit
from undeterred.storage import snapshot

_STEPS_LISTED = 20
# The frameworks for which a changed optimizer setting wins over the checkpoint's.
_RETUNED = ("torch-", "keras-")
# A script may name its framework too, but only the harness and Keras's callback write these.
_OWN_STATE_FILES = frozenset({STATE_FILE, "callback_state"})
_LIGHTNING_FILES = frozenset({"lightning.ckpt", "optimizer_settings.json"})
# With another value, the same number of steps would be another place in the data.
_CHANGES_DATA_ORDER = re.compile(
    r"resources\.slots_per_trial|hyperparameters\.(.*\.)?((global|per_slot|train\w*)_)?batch_size"
)
_FIXED = re.compile(r"reproducibility\..*|searcher\.(?!max_length).*")


def fork(
    store: Store,
    trial_id: int,
    step: int | None,
    overrides: Sequence[str],
    *,
    served: bool = False,
    warn: Callable[[str], None],
) -> int:
    """Add a paused experiment and return the id of its trial. With no step, the latest is used."""
    trial = store.catalog.trial(trial_id)
    original = store.catalog.experiment(trial.experiment_id)
    if not original.managed or original.snapshot is None:
        raise UndeterredError(
            f"Trial {trial.id} was not started from a config, so it cannot be forked."
        )
    snapshot.require_sound(store.home, original.snapshot)
    source = _checkpoint_at(store, trial, step)

    alone = _config_for_itself(trial, original)
    loaded, secrets = credentials.load(store.home, original, Draft.read(alone, overrides))
    unchanged = load_config(secrets.revealed(alone))
    before, after = _settings(unchanged, original), _settings(loaded, original)
    changed = list(_differing(before, after))
    _require_allowed(changed, trial)
    originals.inspect(loaded, original, served=served).enforce(warn)
    for warning in (
        *_new_names(before["hyperparameters"], after["hyperparameters"]),
        *_warnings(loaded, changed, trial, source),
    ):
        warn(warning)

    columns = submit.settings(loaded, original.config, secrets)
    is_moved = any(re.match(r"checkpoint_storage\.(?!save_)", key) for key in changed)
    lineage = {
        "trial": trial.id,
        "trial_uuid": trial.uuid,
        "step": source.step,
        "checkpoint": source.uuid,
        "changed": changed,
    }
    return forking.copy_trial(
        store,
        source,
        columns["secrets"].hidden(after["hyperparameters"], "hyperparameters"),
        **columns,
        snapshot=original.snapshot,
        origin=original.origin,
        provenance={**originals.provenance_of_run(original), forking.KEY: lineage},
        storage=submit.writable_storage(store, after) if is_moved else original.storage,
        slots=original.slots,
        executor=original.executor,
    )


def _checkpoint_at(store: Store, trial: TrialRow, step: int | None) -> CheckpointRow:
    if not (saved := store.checkpoints.of_trial(trial.id)):
        raise CheckpointNotFound(f"Trial {trial.id} has no checkpoint to fork from.")
    if found := [checkpoint for checkpoint in saved if step in (None, checkpoint.step)]:
        return found[-1]
    steps = {checkpoint.step for checkpoint in saved}
    nearest = sorted(sorted(steps, key=lambda other: abs(other - (step or 0)))[:_STEPS_LISTED])
    which = "Steps that have one" if len(nearest) == len(steps) else "The nearest that have one"
    raise CheckpointNotFound(
        f"Trial {trial.id} has no checkpoint at step {step}. "
        f"{which}: {', '.join(map(str, nearest))}."
    )


def _config_for_itself(trial: TrialRow, experiment: ExperimentRow) -> dict[str, Any]:
    """The config that would have run this trial and no other."""
    config, searcher = originals.present_config(experiment), experiment.config["searcher"]
    single = {"name": "single", **{k: searcher[k] for k in ("metric", "smaller_is_better")}}
    if (length := config["searcher"].get("max_length")) is not None:
        single["max_length"] = length
    elif searcher.get("time_metric") in COUNTS:
        single["max_length"] = {searcher["time_metric"]: searcher["max_time"]}
    elif searcher.get("max_time"):
        single["max_length"] = searcher["max_time"]
    searched = load_config(experiment.written_config).config
    return {
        **config,
        **_validation_at_rungs(searched),
        "name": f"{experiment.name} (fork of trial {trial.id})",
        "searcher": single,
        "hyperparameters": _as_constants(trial.hparams, searched.hyperparameters),
    }


def _validation_at_rungs(config: ExperimentConfig) -> dict[str, Any]:
    """Return a period that validates at the rungs, if only the searcher made the trial validate."""
    unit = getattr(config.searcher, "time_metric", None)
    runs_a_class = config.entrypoint and Entrypoint.parse(config.entrypoint).trial_class
    if not runs_a_class or unit not in COUNTS or config.min_validation_period.value:
        return {}
    return {"min_validation_period": {unit: search.Search(config, 0, alone=True).milestones}}


def _as_constants(hparams: Mapping[str, Any], space: SearchSpace) -> dict[str, Any]:
    written = dict(hparams)
    for name, value in hparams.items():
        if isinstance(group := space.get(name), dict) and isinstance(value, dict):
            written[name] = _as_constants(value, group)
        elif isinstance(value, dict):
            written[name] = {"type": "const", "val": value}
    return written


def _settings(loaded: LoadedConfig, original: ExperimentRow) -> dict[str, Any]:
    """The resolved config, with the hyperparameters' values in place of their descriptions."""
    seed = original.config["reproducibility"]["experiment_seed"]
    hparams = search.sample(loaded.config.hyperparameters, seed, 0)
    return {**loaded.config.resolved(), "hyperparameters": hparams}


def _differing(before: Any, after: Any, key: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            own = f"{key}.{name}" if key else name
            yield from _differing(before.get(name), after.get(name), own)
    elif repr(before) != repr(after):  # NaN differs from itself.
        yield key


def _require_allowed(changed: Sequence[str], trial: TrialRow) -> None:
    for pattern, reason in (
        (_CHANGES_DATA_ORDER, "it would lose its place in the data"),
        (_FIXED, "it keeps the trial's random state and its ranked results"),
    ):
        if keys := [key for key in changed if pattern.fullmatch(key)]:
            raise UndeterredError(
                f"A fork cannot change {' or '.join(keys)}, as {reason}. To start from this "
                f"trial's weights, run a config with searcher.source_trial_id: {trial.id}."
            )


def _new_names(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Warn of new hyperparameters: a misspelt one would leave the fork just like its original."""
    known = dict(leaves(before))
    for name, _ in leaves(after):
        if name not in known:
            yield f"The trial had no hyperparameter {name!r}. {suggestion(name, known)}"


def _warnings(
    loaded: LoadedConfig, changed: Sequence[str], trial: TrialRow, source: CheckpointRow
) -> Iterator[str]:
    length = loaded.config.searcher.max_length
    if isinstance(length, Length) and length.unit == "batches":
        is_at_the_end = source.step >= length.value
    else:
        ran_to_the_end = trial.state is State.COMPLETED and trial.stop_step is None
        is_as_long = not any(key.startswith("searcher.") for key in changed)
        is_at_the_end = ran_to_the_end and is_as_long and source.step >= trial.steps_completed
    if is_at_the_end:
        yield (
            f"At step {source.step} there may be nothing left to train. "
            "Fork from an earlier step, or raise searcher.max_length."
        )
    hparams = [key for key in changed if key.startswith("hyperparameters.")]
    if hparams and not _takes_new_settings(source):
        is_trainers = any(name.endswith("/trainer_state.json") for name in source.files)
        takes_a_rate = is_trainers and source.metadata.get("learning_rate")
        yield (
            f"The change of {', '.join(hparams)} has no effect on what the trial restores from "
            f"its checkpoint, {'apart from' if takes_a_rate else 'such as'} a saved optimizer's "
            "learning rate."
        )


def _takes_new_settings(source: CheckpointRow) -> bool:
    is_retuned = str(source.metadata.get("framework")).startswith(_RETUNED)
    files = source.files.keys()
    is_trainers = any(name.endswith("/optimizer_settings.json") for name in files)
    if is_trainers or "estimator_state.pkl" in files:
        return True
    return bool(is_retuned and _OWN_STATE_FILES & files) or files >= _LIGHTNING_FILES

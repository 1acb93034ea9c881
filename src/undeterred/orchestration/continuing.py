"""Change an experiment's config: while it runs, or in order to continue it."""

from collections.abc import Callable, Sequence
from typing import Any

from undeterred import search
from undeterred.catalog.rows import State
from undeterred.catalog.runs.reproductions import reproduction_in
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.config import Length, LoadedConfig, SingleSearcher, load_config
from undeterred.config.loading import Draft
from undeterred.errors import UndeterredError
from undeterred.orchestration.control import managed_experiment, wait_for_pause
from undeterred.orchestration.submitting import credentials, originals, submit


def configure(store: Store, experiment_id: int, overrides: Sequence[str]) -> None:
    """Change the settings that a running supervisor follows: slots, priority and retention."""
    experiment = managed_experiment(store, experiment_id)
    loaded = load_config(experiment.written_config, overrides)
    secrets = credentials.inherited(store.home, experiment, loaded.written)
    columns = submit.settings(loaded, experiment.config, secrets)
    Supervision(store, experiment_id).reconfigure(**columns)


def reopen(
    store: Store,
    experiment_id: int,
    *,
    overrides: Sequence[str] = (),
    replacement: Draft | None = None,
    served: bool = False,
    warn: Callable[[str], None],
) -> None:
    """Make an experiment that is not running ready to go on, from its trials' checkpoints.

    `replacement` is a config that was read elsewhere, and has its overrides already.
    """
    wait_for_pause(store, experiment_id)
    experiment = managed_experiment(store, experiment_id)
    if mark := reproduction_in(experiment):
        raise UndeterredError(
            f"Experiment {experiment_id} reproduces trial {mark.trial_id}, so its settings are "
            "fixed. Continue or fork that trial instead."
        )
    draft = replacement or Draft.read(experiment.written_config, overrides)
    loaded, secrets = credentials.load(store.home, experiment, draft)
    originals.inspect(loaded, experiment, served=served).enforce(warn)
    columns = submit.settings(loaded, experiment.config, secrets)
    before = secrets.hidden(experiment.config)  # An older store has the secrets in it.
    _require_same_search(before, columns["config"])
    with_keys = loaded.config.resolved()
    if with_keys["checkpoint_storage"] != experiment.config["checkpoint_storage"]:
        columns["storage"] = submit.writable_storage(store, with_keys)

    # Or one that has just finished would be taken for finished again, with its new settings.
    Supervision(store, experiment_id).complete_finished()
    trials = store.catalog.trials(experiment_id)
    if isinstance(loaded.config.searcher, SingleSearcher):
        hparams = _new_hparams(loaded, columns["config"])
        chosen = {t.id: columns["secrets"].hidden(hparams, "hyperparameters") for t in trials}
    else:
        is_longer = columns["config"]["searcher"] != before["searcher"]
        chosen = {
            trial.id: secrets.hidden(trial.hparams, "hyperparameters")
            for trial in trials
            if trial.state is not State.COMPLETED or (is_longer and trial.stop_step is None)
        }
    length = loaded.config.searcher.max_length
    if isinstance(length, Length) and length.unit == "batches":
        for trial in trials:
            if trial.id in chosen and trial.state.is_final and trial.steps_completed > length.value:
                warn(f"Trial {trial.id} is already past searcher.max_length.")
    Supervision(store, experiment_id).reopen(chosen, **columns)


def _new_hparams(loaded: LoadedConfig, config: dict[str, Any]) -> dict[str, Any]:
    """Sample a single trial's hyperparameters again. An unchanged range gives the same value."""
    seed = config["reproducibility"]["experiment_seed"]
    return search.sample(loaded.config.hyperparameters, seed, 0)


def _require_same_search(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuse changes under which replaying the searcher's events would give another search."""
    keys = old["searcher"].keys() | new["searcher"].keys()
    fixed = [
        f"searcher.{key}"
        for key in sorted(keys - {"max_length"})
        if old["searcher"].get(key) != new["searcher"].get(key)
    ]
    sections = [
        "reproducibility",
        *(["hyperparameters"] if old["searcher"]["name"] != "single" else []),
    ]
    fixed += [name for name in sections if old[name] != new[name]]
    if "searcher.max_time" in fixed and new["searcher"]["max_length"] is not None:
        fixed[fixed.index("searcher.max_time")] = "length (it sets ASHA's rungs)"
    if fixed:
        raise UndeterredError(
            f"An experiment cannot continue with another {' or '.join(fixed)}. Start a new one, "
            "with searcher.source_trial_id if it should begin from this one's weights."
        )

"""Differences in hyperparameters, configs, packages and the conditions that trials ran in."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from undeterred.catalog.hparam_index import leaves
from undeterred.catalog.results.environments import packages_of, provenance_of
from undeterred.catalog.store import Store
from undeterred.config import masked


class Difference(msgspec.Struct, frozen=True):
    """A dotted name, and its value by trial. A trial that lacks the name has no entry."""

    name: str
    values: dict[int, Any]


class Differences(msgspec.Struct, frozen=True):
    """Among `trial_ids`: the names whose values differ, and the value of each that does not."""

    trial_ids: list[int]
    different: list[Difference]
    same: dict[str, Any]


class SettingsComparison(msgspec.Struct, frozen=True):
    """How trials' settings differ.

    Secrets in configs are masked. A trial that recorded no packages is left out of those.
    """

    hparams: Differences
    config: Differences
    packages: Differences


def compare_settings(store: Store, trial_ids: Sequence[int]) -> SettingsComparison:
    trials = [store.catalog.trial(trial_id) for trial_id in dict.fromkeys(trial_ids)]
    experiments = {i: store.catalog.experiment(i) for i in {t.experiment_id for t in trials}}
    configs = {i: masked(experiment.config) for i, experiment in experiments.items()}
    packages = {
        trial.id: packages_of(experiments[trial.experiment_id], store.attempts.of_trial(trial.id))
        for trial in trials
    }
    return SettingsComparison(
        _among({trial.id: trial.hparams for trial in trials}),
        _among({trial.id: configs[trial.experiment_id] for trial in trials}),
        _among({i: versions for i, versions in packages.items() if versions is not None}),
    )


def compare_conditions(store: Store, trial_ids: Sequence[int]) -> list[Difference]:
    """Compare the conditions that trials ran in. An unknown one is no difference."""
    found = _among({trial_id: _conditions(store, trial_id) for trial_id in trial_ids})
    return [d for d in found.different if len(d.values) == len(found.trial_ids)]


def _conditions(store: Store, trial_id: int) -> dict[str, Any]:
    trial = store.catalog.trial(trial_id)
    experiment = store.catalog.experiment(trial.experiment_id)
    provenance = provenance_of(experiment, store.attempts.of_trial(trial_id))
    machine = dict(provenance.get("machine") or {})
    # A script's own Python is with its command. A managed trial's command only submitted it.
    python = machine.pop("python", None) or (provenance.get("command") or {}).get("python")
    counts = {name: machine.pop(name, None) for name in ("ranks", "threads")}
    known = {"python": python, "machine": machine or None, **counts}
    if experiment.managed:  # A script's seed is never applied to it.
        known |= {
            "seed": trial.seed,
            "threads": trial.threads,
            "ranks": counts["ranks"] or max(experiment.config["resources"]["slots_per_trial"], 1),
            "executor": experiment.executor or "local",
        }
    return {name: value for name, value in known.items() if value is not None}


def _among(by_trial: Mapping[int, Mapping[str, Any]]) -> Differences:
    by_name: dict[str, dict[int, Any]] = {}
    for trial_id, section in by_trial.items():
        for name, value in leaves(section):
            by_name.setdefault(name, {})[trial_id] = value
    found = Differences(list(by_trial), [], {})
    for name, values in sorted(by_name.items()):
        first, *others = values.values()
        if len(values) == len(by_trial) and all(_is_same(first, other) for other in others):
            found.same[name] = first
        else:
            found.different.append(Difference(name, values))
    return found


def _is_same(one: Any, other: Any) -> bool:
    """NaN is the same as NaN, and 1 as 1.0, but not as True."""
    if isinstance(one, bool) != isinstance(other, bool):
        return False
    return bool(one == other) or json.dumps(one) == json.dumps(other)

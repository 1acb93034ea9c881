"""Optuna's tree-structured Parzen estimator, as a source of hyperparameters.

This module imports Optuna, so it is itself imported only by a search that asks for it.
"""

import json
import math
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from undeterred import config
from undeterred.config.searchers import WORST, Halving, loss_of, time_of
from undeterred.search._plan import STARTUP_TRIALS
from undeterred.search._searcher import Exited, TrialExit, Validated
from undeterred.search._space import Dimension, Path, dimensions, nested, trial_seed

_STUDY = "search"


class Tpe:
    """A sampler whose suggestions depend only on a trial's number and on its observations.

    A suggestion is learnt only when it comes back through `observe_creation`, as a recorded
    trial's values do, so a search that was replayed holds the same bits as one that was not.
    """

    def __init__(self, settings: config.Searcher, space: config.SearchSpace, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        # Optuna wants flat names, and joining with dots would confuse `a.b` with `a: {b: ...}`.
        self._dimensions = {json.dumps(path): (path, entry) for path, entry in dimensions(space)}
        self._distributions = {
            name: distribution
            for name, (_, entry) in self._dimensions.items()
            if not (distribution := _distribution(entry)).single()
        }
        self._storage = optuna.storages.InMemoryStorage()
        self._study_id = _create_study_quietly(self._storage)
        self._ids: dict[int, int] = {}
        self._curves: dict[int, dict[int, float]] = {}

    def suggest(self, trial: int) -> dict[str, Any]:
        """Return a trial's hyperparameters, or none until enough trials have ended."""
        sampler = optuna.samplers.TPESampler(
            seed=trial_seed(self._seed, trial), n_startup_trials=STARTUP_TRIALS, constant_liar=True
        )
        # A study caches its list of trials, so each suggestion takes a new view of the storage.
        study = optuna.load_study(study_name=_STUDY, storage=self._storage, sampler=sampler)
        blank = self._storage.get_trial(self._id(trial))
        positions = sampler.sample_relative(study, blank, self._distributions)
        return nested(
            (path, _value(entry, positions[name]))
            for name, (path, entry) in self._dimensions.items()
            if name in positions
        )

    def observe_creation(self, trial: int, hparams: dict[str, Any]) -> None:
        self._curves[trial] = {}
        trial_id = self._id(trial)
        for name, distribution in self._distributions.items():
            position = _position(*self._dimensions[name], hparams)
            if position is not None:
                self._storage.set_trial_param(trial_id, name, position, distribution)

    def observe_validation(self, event: Validated) -> None:
        settings = self._settings
        time = (
            time_of(settings, event.step, event.metrics)
            if isinstance(settings, Halving)
            else event.step
        )
        if time is not None:
            self._curves[event.trial][time] = loss_of(settings, event.metrics)

    def observe_exit(self, event: Exited, was_stopped: bool) -> None:
        curve, trial_id = self._curves.pop(event.trial), self._ids.pop(event.trial)
        settings, end = self._settings, max(curve, default=0)
        state, values = TrialState.PRUNED, None
        if event.how == TrialExit.CANCELED:
            state = TrialState.FAIL  # Optuna learns nothing from these.
        elif event.how != TrialExit.COMPLETED or curve.get(end, WORST) == WORST:
            pass  # Pruned with no values ranks last, which steers later trials away.
        elif was_stopped and isinstance(settings, Halving) and end < settings.max_time:
            for time, loss in curve.items():
                self._storage.set_trial_intermediate_value(trial_id, time, loss)
        else:
            state, values = TrialState.COMPLETE, [min(curve.values())]
        self._storage.set_trial_state_values(trial_id, state, values)

    def _id(self, trial: int) -> int:
        if trial not in self._ids:
            self._ids[trial] = self._storage.create_new_trial(self._study_id)
        return self._ids[trial]


def _create_study_quietly(storage: optuna.storages.InMemoryStorage) -> int:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return storage.create_new_study([optuna.study.StudyDirection.MINIMIZE], _STUDY)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _distribution(entry: Dimension) -> BaseDistribution:
    """Optuna sees a category's index, which lets the values be anything, and a log's exponent."""
    match entry:
        case config.Categorical():
            return CategoricalDistribution(range(len(entry.vals)))
        case config.Int():
            return IntDistribution(entry.minval, entry.maxval)
        case config.Log(base=1):
            return FloatDistribution(0, 0)
        case _:
            return FloatDistribution(entry.minval, entry.maxval)


def _value(entry: Dimension, position: Any) -> Any:
    match entry:
        case config.Categorical():
            return entry.vals[position]
        case config.Log():
            return entry.base**position
        case _:
            return position


def _position(path: Path, entry: Dimension, hparams: dict[str, Any]) -> float | None:
    """The inverse of `_value`. None for a recorded value that this space cannot give."""
    value: Any = hparams
    for name in path:
        if not isinstance(value, dict) or name not in value:
            return None
        value = value[name]
    if isinstance(entry, config.Categorical):
        # As text, because Python holds 1, 1.0 and True to be equal.
        *choices, chosen = (json.dumps(each, sort_keys=True) for each in (*entry.vals, value))
        return choices.index(chosen) if chosen in choices else None
    if not isinstance(value, int | float):
        return None
    if isinstance(entry, config.Log):
        if value <= 0:
            return None
        value = math.log(value, entry.base)
    return float(min(max(value, entry.minval), entry.maxval))

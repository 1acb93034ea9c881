"""Notice a search that never sees its metric, and say what its trials report instead."""

import collections
import math
from collections.abc import Sequence
from numbers import Real

from undeterred import config, search
from undeterred.catalog.rows import ExperimentRow, TrialRow
from undeterred.catalog.runs.reproductions import reproduction_in
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.config.searchers import WORST, Halving, loss_of, time_of
from undeterred.errors import suggestion
from undeterred.journal.records import SYSTEM, VALIDATION

# Two trials that validate and complete without the metric settle it. Three are needed of those
# that never validate or that fail, as their hyperparameters may be to blame.
_ENOUGH_EVIDENCE, _STRONG, _WEAK = 6, 3, 2
_LEAST_DIVERGED = 10
_MOST_UNTIMED_VALIDATIONS = 100
# A script that never asks has an end of its own, and may validate by epoch while it logs by batch.
_MOST_STEPS_PER_TIME = 100_000
_MOST_SHOWN = 20


class MetricMonitor:
    """Counts evidence that trials never report the search's metric, until one does report it.

    A script may report the metric only as it ends. So running trials are left to finish, and
    meanwhile no more are started than it takes to be sure.
    """

    def __init__(self, store: Store, experiment: ExperimentRow, settings: config.Searcher) -> None:
        self._store = store
        self._experiment_id = experiment.id
        self._settings = settings
        self._halving = settings if isinstance(settings, Halving) else None
        is_alone = isinstance(settings, config.SingleSearcher) or reproduction_in(experiment)
        self._is_satisfied = bool(is_alone)  # Its one trial is ranked against nothing.
        self._has_time = self._halving is None
        self._has_number = self._has_completed_trial = self._is_endless = False
        self._validations: collections.Counter[int] = collections.Counter()
        self._diverged: set[int] = set()
        self._evidence = self._completed = 0
        # Only among sampled trials does a run of divergences say anything about the rest.
        self._most_diverged = math.inf
        if isinstance(settings, config.RandomSearcher | Halving):
            self._most_diverged = max(_LEAST_DIVERGED, settings.max_trials // 4)

    def observe(self, event: search.Event) -> None:
        """Take an event of the search, but no validation that follows its trial's stop."""
        if self._is_satisfied:
            return
        if isinstance(event, search.Validated):
            self._validations[event.trial] += 1
            if self._halving and time_of(self._halving, event.step, event.metrics) is None:
                return
            self._has_time = True
            self._has_number |= isinstance(event.metrics.get(self._settings.metric), Real)
            self._is_satisfied = loss_of(self._settings, event.metrics) != WORST
        elif event.how is search.TrialExit.COMPLETED:
            self._has_completed_trial = True
            self._completed += 1
            if event.trial not in self._diverged:
                self._evidence += _STRONG if self._validations[event.trial] else _WEAK
        elif event.how is search.TrialExit.FAILED and event.trial not in self._diverged:
            self._evidence += _WEAK if self._validations[event.trial] else 0

    def begin(self) -> None:
        """Forget the evidence of replayed events, so that a search that is continued runs again."""
        self._evidence = self._completed = 0
        self._validations.clear()
        if not self._halving:  # Searchers are not told of the trials that are retried.
            best = self._store.results.best_validation(self._experiment_id)
            self._is_satisfied |= best is not None

    def check_ended(self, trial: TrialRow) -> None:
        """Excuse a trial whose curve ends in NaN or infinity. Call it before its exit is told."""
        if not self._is_satisfied:
            for series in self._store.results.series_summaries(trial.id):
                if series.group != SYSTEM and (series.last is None or math.isinf(series.last)):
                    self._diverged.add(trial.number)

    def check_running(self, trial: TrialRow, asks: bool) -> None:
        """Look for a trial that waits for ASHA to end it, while ASHA cannot tell its time."""
        if self._is_satisfied or self._has_time or self._halving is None:
            return
        if validations := self._validations[trial.number]:
            self._is_endless |= validations >= _MOST_UNTIMED_VALIDATIONS
            return
        unit, limit = self._halving.time_metric, 2 * self._halving.max_time
        most_steps = limit if asks else _MOST_STEPS_PER_TIME * self._halving.max_time
        for series in self._store.results.series_summaries(trial.id):
            if series.name == unit:
                self._is_endless |= (series.max or 0) > limit
            elif unit == "batches" and series.group != SYSTEM:
                self._is_endless |= min(series.points, series.max_step) > most_steps

    @property
    def is_endless(self) -> bool:
        """Whether the running trials are not to be waited for."""
        return self._is_endless and not self._has_time

    @property
    def most_running(self) -> float:
        """How many trials may run at once. It is 0 once the evidence is enough."""
        if self._is_satisfied:
            return math.inf
        if self._completed >= self._most_diverged:
            return 0
        if self._has_number:
            return math.inf
        missing = max(_ENOUGH_EVIDENCE - self._evidence, 0)
        return math.ceil(missing / _STRONG) if self._evidence else math.inf

    def has_failed(self, is_over: bool) -> bool:
        """Whether the search must end in error. Ask when no trial is running."""
        is_unranked = is_over and self._has_completed_trial and not self._is_satisfied
        return is_unranked or not self.most_running

    def explain(self) -> str:
        """Say what the searcher lacked, what the trials logged, and the likely remedy."""
        series = Supervision(self._store, self._experiment_id).series_names()
        key, name = "metric", self._settings.metric
        if self._halving and not self._has_time and (self._validations or _has(series, name)):
            key, name = "time_metric", self._halving.time_metric
        if self._has_number:
            problem = f"every value of searcher.metric, {name!r}, was NaN or infinite"
            remedy = "Look for the cause in a trial's log, or narrow the hyperparameters' ranges."
        else:
            problem = f"it never saw its searcher.{key}, {name!r}"
            remedy = _remedy(key, name, series)
        shown = [f"{group}.{one}" for group, one in series[:_MOST_SHOWN]]
        shown += [f"and {len(series) - _MOST_SHOWN} more"] * (len(series) > _MOST_SHOWN)
        logged = f"these series: {', '.join(shown)}" if series else "no series"
        return f"The search cannot rank its trials, as {problem}. They logged {logged}.\n{remedy}"


def _has(series: Sequence[tuple[str, str]], metric: str) -> bool:
    return (VALIDATION, metric) in series or any(".".join(one) == metric for one in series)


def _remedy(key: str, name: str, series: Sequence[tuple[str, str]]) -> str:
    if _has(series, name):
        return (
            f"Report {name!r} in every validation, at the same step as the searcher's other value: "
            "a trial is judged at its first validation in each rung."
        )
    report = f"Report {name!r} as one number in the group {VALIDATION!r}"
    if key == "metric" and (groups := [group for group, one in series if one == name]):
        return f"{report}, or set searcher.metric to {groups[0]}.{name}."
    validated = [one for group, one in series if group == VALIDATION]
    others = [".".join(one) for one in series if key == "metric"]
    hint = suggestion(name, validated or others) if validated or others else ""
    return f"{report}, or change searcher.{key}. {hint}".strip()

"""Tell a searcher what its trials do, and carry out what it decides."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from undeterred import search
from undeterred.catalog.rows import ExperimentRow, State, TrialRow
from undeterred.catalog.runs.reproductions import reproduction_in
from undeterred.catalog.runs.supervision import NewTrial, SearchEvent, Supervision
from undeterred.catalog.store import Store
from undeterred.config import CustomSearcher, ExperimentConfig, Length, Searcher
from undeterred.config.searchers import Halving, time_of
from undeterred.errors import StorageError
from undeterred.journal.records import Outcome
from undeterred.orchestration.submitting import credentials
from undeterred.orchestration.supervising.metric_watch import MetricMonitor
from undeterred.storage import private_files, snapshot
from undeterred.system import secrets as vault
from undeterred.system.importing import import_from_path, load_qualified
from undeterred.system.secrets import Secrets
from undeterred.tracking.endings import ending

_HOLDING_SECONDS = 1
_EXITS = {
    State.COMPLETED: search.TrialExit.COMPLETED,
    State.ERROR: search.TrialExit.FAILED,
    State.CANCELED: search.TrialExit.CANCELED,
}


class SearcherFailed(Exception):
    """The searcher raised an error. The message is that error, as the user needs to see it."""


class SearchDriver:
    """Feeds the catalog's validations to a searcher, and records the actions that it returns.

    Events commit together with the actions they led to. After a crash, replaying them puts a new
    searcher exactly where the old one was.
    """

    def __init__(
        self,
        store: Store,
        experiment: ExperimentRow,
        config: ExperimentConfig,
        secrets: Secrets,
        stack: contextlib.ExitStack,
        clock: Callable[[], float],
    ) -> None:
        self.secrets = secrets
        self._clock = clock
        self._uuid = experiment.uuid
        self._store = store
        self._log = Supervision(store, experiment.id)
        trials = store.catalog.trials(experiment.id)
        self._stop_steps = {t.number: t.stop_step for t in trials if t.stop_step is not None}
        self._told: dict[int, set[int]] = {}  # The steps of each trial that has not exited.
        self._exited: set[int] = set()
        self._reached: dict[int, int] = {}  # Each trial's last validation in its current attempt.
        self._pending: list[SearchEvent] = []
        self._held: dict[int, SearchEvent] = {}
        self._held_since: dict[int, float] = {}
        self._settings = config.searcher
        self.monitor = MetricMonitor(store, experiment, config.searcher)
        self._full_steps: dict[int, int] = {}  # Where each trial first had its full length.
        metric = config.searcher.metric
        self._needed = {metric, getattr(config.searcher, "time_metric", metric)}

        events = self._log.search_events()
        self._cursor = max((event.report_id or 0 for event in events), default=0)
        with _wrapping_searcher_errors():
            self.search = search.Search(
                config,
                config.reproducibility.experiment_seed or 0,
                _custom_class(store, experiment, config, secrets, stack),
                {t.number: secrets.revealed(t.hparams, "hyperparameters") for t in trials},
                alone=reproduction_in(experiment) is not None,
            )
            first_actions = self.search.start()
            for event in events:
                self._observe(event)
                self._admit(event)
                self.search.tell(_for_searcher(event))
        self.monitor.begin()
        self._unrecorded = [] if trials else list(first_actions)
        for trial in trials:
            if trial.state.is_final and trial.number not in self._exited:
                attempts = store.attempts.of_trial(trial.id)
                self.note_exit(trial, trial.state, attempts[-1].outcome if attempts else None)

    def note_start(self, trial: TrialRow, step: int) -> None:
        self._reached[trial.number] = step

    def note_exit(self, trial: TrialRow, state: State, outcome: Outcome | None) -> None:
        how = search.TrialExit.INVALID_HP if outcome is Outcome.INVALID_HP else _EXITS[state]
        self._pending.append(SearchEvent(trial.number, exit=how.value))

    def has_stopped(self, trial: TrialRow) -> bool:
        """Whether the searcher stopped a trial, and the trial has come as far as it was then.

        One that crashed before saving is trained up to there again, so that its checkpoint exists.
        """
        reached = self._reached.get(trial.number, 0)
        return trial.number in self._stop_steps and reached >= self._stop_steps[trial.number]

    def is_past_stop(self, trial: TrialRow) -> bool:
        """Whether a stopped trial has validated again since the step at which it was stopped."""
        return self._reached.get(trial.number, 0) > self._stop_steps[trial.number]

    def is_at_full_length(self, trial: TrialRow) -> bool:
        """Whether a trial has validated at the searcher's `max_time` or `max_length`."""
        return trial.number in self._full_steps

    def is_past_full_length(self, trial: TrialRow) -> bool:
        """Whether it has validated again since then."""
        reached = self._reached.get(trial.number, 0)
        return reached > self._full_steps.get(trial.number, reached)

    def advance(self, waiting: Sequence[TrialRow] = ()) -> list[int]:
        """Tell the searcher what is new in the store. Return the ids of the trials it created."""
        validations, self._cursor = self._log.validations_after(self._cursor)
        actions, self._unrecorded = self._unrecorded, []
        told = []
        stops: dict[int, int] = {}
        for event in self._settled([*validations, *self._pending], waiting):
            if event.step is not None:
                self._reached[event.trial_number] = event.step
            self._observe(event)
            if self._admit(event):
                told.append(event)
                with _wrapping_searcher_errors():
                    decided = self.search.tell(_for_searcher(event))
                stops |= self._take_stops(decided)
                actions += decided
        self._pending = []
        stops |= self._take_stops(actions)
        created = [
            NewTrial(a.trial, self._hidden(dict(a.hparams or {})), self.search.trial_seed(a.trial))
            for a in actions
            if isinstance(a, search.Create)
        ]
        return self._log.record_search(told, created, stops) if told or actions else []

    def _hidden(self, hparams: dict[str, Any]) -> Any:
        """Mask a new trial's hyperparameters. A user's searcher may bring secrets of its own."""
        if isinstance(self._settings, CustomSearcher):
            more = credentials.lifted(self.secrets, {"hyperparameters": hparams}, are_whole=False)
            if more.settings != self.secrets.settings:
                vault.save(self._store.home, self._uuid, more)
                self.secrets = more
        return self.secrets.hidden(hparams, "hyperparameters")

    def _settled(
        self, events: Sequence[SearchEvent], waiting: Sequence[TrialRow]
    ) -> Iterator[SearchEvent]:
        """Yield the events that the searcher can be told now.

        A script may report one step in several calls, so an incomplete validation is held back
        until it is whole, or its trial moves on, exits or asks whether to stop. Its step can stand
        for `batches`, so that is not awaited for long: a script that never asks would train on.
        """
        for event in events:
            held = self._held.pop(event.trial_number, None)
            if held is not None and held.step != event.step:
                yield held
            if event.metrics is None or self._needed <= event.metrics.keys():
                yield event
            else:
                self._held[event.trial_number] = event
                self._held_since[event.trial_number] = self._clock()
        yield from (self._held.pop(t.number) for t in waiting if t.number in self._held)
        for number, event in [*self._held.items()]:
            is_usable = self._needed - {"batches"} <= (event.metrics or {}).keys()
            if is_usable and self._clock() - self._held_since[number] > _HOLDING_SECONDS:
                yield self._held.pop(number)

    def _take_stops(self, actions: Sequence[search.Action]) -> dict[int, int]:
        stops = {
            action.trial: max(self._told.get(action.trial, ()), default=0)
            for action in actions
            if isinstance(action, search.Stop) and action.trial not in self._stop_steps
        }
        self._stop_steps |= stops
        return stops

    def _observe(self, stored: SearchEvent) -> None:
        event = _for_searcher(stored)
        if isinstance(event, search.Validated):
            if _has_full_length(event, self._settings):
                self._full_steps.setdefault(event.trial, event.step)
            if event.step > self._stop_steps.get(event.trial, event.step):
                return
        self.monitor.observe(event)

    def _admit(self, event: SearchEvent) -> bool:
        """Return whether an event is new: each step counts once, and nothing follows an exit."""
        number = event.trial_number
        if number in self._exited or event.step in self._told.get(number, ()):
            return False
        if event.step is None:
            self._exited.add(number)
            self._told.pop(number, None)
        else:
            self._told.setdefault(number, set()).add(event.step)
        return True


def _for_searcher(event: SearchEvent) -> search.Validated | search.Exited:
    if event.step is None:
        return search.Exited(event.trial_number, search.TrialExit(event.exit))
    return search.Validated(event.trial_number, event.step, dict(event.metrics or {}))


def _has_full_length(event: search.Validated, settings: Searcher) -> bool:
    if isinstance(settings, Halving):
        return (time_of(settings, event.step, event.metrics) or 0) >= settings.max_time
    length = settings.max_length
    if not isinstance(length, Length):
        return length is not None and event.step >= length
    if isinstance(count := event.metrics.get(length.unit), int | float):
        return count >= length.value
    # A script's steps may count the length's unit, or something finer.
    return event.step >= length.value if length.unit == "batches" else event.step == length.value


def _custom_class(
    store: Store,
    experiment: ExperimentRow,
    config: ExperimentConfig,
    secrets: Secrets,
    stack: contextlib.ExitStack,
) -> type | None:
    """Import a custom searcher from the snapshot, which is on the path until `stack` closes."""
    if not isinstance(config.searcher, CustomSearcher) or experiment.snapshot is None:
        return None
    code = store.home.experiment(experiment.id) / "code"
    snapshot.extract(store.home, experiment.snapshot, code)
    stack.callback(private_files.take_away, code)
    private_files.put_back(code, secrets.files)
    stack.enter_context(import_from_path(code))
    custom: type = load_qualified(experiment.config["searcher"]["class"])
    return custom


@contextlib.contextmanager
def _wrapping_searcher_errors() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        raise SearcherFailed(ending(error).error) from error

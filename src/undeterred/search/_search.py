"""A searcher and a sampler behind one checked interface."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from undeterred.config import CustomSearcher, ExperimentConfig
from undeterred.config.searchers import Halving
from undeterred.errors import InvalidExperimentException
from undeterred.search._builtin import Asha, SingleTrial, Sweep
from undeterred.search._plan import Plan, plan_of, require_optuna, uses_tpe
from undeterred.search._searcher import (
    Action,
    Create,
    Event,
    SearchContext,
    Searcher,
    Stop,
    Validated,
)
from undeterred.search._space import overlaid, sample, trial_seed

if TYPE_CHECKING:
    from undeterred.search._tpe import Tpe


class Search:
    """One experiment's search. To rebuild it, start a new one and tell it the same events.

    Args:
        config: The experiment's checked config.
        seed: The experiment's seed.
        custom_class: The subclass of `Searcher` that a custom search uses.
        known: Hyperparameters already recorded, by trial number, which are used and not sampled.
        alone: Whether to run only the first trial, and never stop it.

    Attributes:
        planned_trials: How many trials it has. None for a custom searcher.
        max_concurrent: The most trials that run at once. A custom searcher's others wait.
        stops_trials: Whether it may stop a trial early.
        milestones: The times of ASHA's rungs, in order.
    """

    def __init__(
        self,
        config: ExperimentConfig,
        seed: int,
        custom_class: type | None = None,
        known: Mapping[int, dict[str, Any]] = MappingProxyType({}),
        *,
        alone: bool = False,
    ) -> None:
        settings, space = config.searcher, config.hyperparameters
        plan = plan_of(settings, space)
        self.planned_trials = 1 if alone else plan.trials
        self.max_concurrent = plan.max_concurrent
        self.stops_trials = isinstance(settings, Halving | CustomSearcher)
        self.milestones = sorted({rung for bracket in plan.brackets for rung in bracket.rungs})
        self._space, self._seed, self._known = space, seed, known
        self._hparams: dict[int, dict[str, Any]] = {}
        self._running: set[int] = set()
        """Neither stopped nor exited."""
        self._tpe = None if alone else _tpe(config, seed)
        # Copies, so that a user's searcher cannot change the config by accident.
        context = SearchContext(
            copy.deepcopy(settings), copy.deepcopy(space), seed, MappingProxyType(self._hparams)
        )
        self._searcher = SingleTrial(context) if alone else _searcher(context, plan, custom_class)

    def trial_seed(self, number: int) -> int:
        """Return the seed of the trial with this `number`."""
        return trial_seed(self._seed, number)

    def start(self) -> list[Action]:
        """Return the first actions, which create at least one trial."""
        actions = list(self._accepted(self._searcher.start()))
        if not actions:
            raise self._error("created no trial in start()")
        return actions

    def tell(self, event: Event) -> list[Action]:
        """Pass `event` to the searcher, and return its actions.

        Every `Create` comes with full hyperparameters, and a trial gets one `Stop` at most.
        """
        was_stopped = event.trial not in self._running
        if isinstance(event, Validated):
            if was_stopped:
                return []
            if self._tpe:
                self._tpe.observe_validation(event)
            return list(self._accepted(self._searcher.on_validation(event)))
        self._running.discard(event.trial)
        if self._tpe:
            self._tpe.observe_exit(event, was_stopped)
        return list(self._accepted(self._searcher.on_exit(event)))

    def _accepted(self, actions: Iterable[object] | None) -> Iterator[Action]:
        if not isinstance(actions, Iterable | None):
            raise self._error(f"returned {actions!r}, not a list of actions")
        for action in actions or ():
            if isinstance(action, Create):
                yield self._created(action)
            elif not isinstance(action, Stop):
                raise self._error(f"returned {action!r}, which is neither a Create nor a Stop")
            elif type(action.trial) is not int or action.trial not in self._hparams:
                raise self._error(f"stopped trial {action.trial!r}, which it has not created")
            elif action.trial in self._running:
                self._running.remove(action.trial)
                yield action

    def _created(self, action: Create) -> Create:
        trial = len(self._hparams)
        if type(action.trial) is not int or action.trial != trial:
            raise self._error(
                f"created trial {action.trial!r} when {trial} was next; "
                "call context.next_trial() once for each Create"
            )
        hparams = self._known[trial] if trial in self._known else self._completed(action)
        self._hparams[trial] = copy.deepcopy(hparams)
        self._running.add(trial)
        if self._tpe:
            self._tpe.observe_creation(trial, hparams)
        return Create(trial, hparams)

    def _completed(self, action: Create) -> dict[str, Any]:
        chosen = self._tpe.suggest(action.trial) if self._tpe else action.hparams
        if not isinstance(chosen, dict | None):
            raise self._error(f"gave trial {action.trial} hparams that are not a dict: {chosen!r}")
        try:
            # Through JSON and back, they are now what they will be when read from the store.
            plain = json.loads(json.dumps(chosen or {}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise self._error(
                f"gave trial {action.trial} hparams that cannot be stored as JSON: {error}"
            ) from None
        return overlaid(sample(self._space, self._seed, action.trial), plain, self._space)

    def _error(self, text: str) -> InvalidExperimentException:
        return InvalidExperimentException(f"the searcher {type(self._searcher).__name__} {text}")


def _searcher(context: SearchContext, plan: Plan, custom_class: type | None) -> Searcher:
    settings = context.settings
    if isinstance(settings, Halving):
        return Asha(context, settings, plan)
    if not isinstance(settings, CustomSearcher):
        return Sweep(context, plan)
    name = f"searcher.class {settings.class_path}"
    if not (isinstance(custom_class, type) and issubclass(custom_class, Searcher)):
        raise InvalidExperimentException(f"{name} must be a subclass of undeterred.search.Searcher")
    if missing := sorted(custom_class.__abstractmethods__):
        raise InvalidExperimentException(f"{name} must define {', '.join(missing)}")
    return custom_class(context)


def _tpe(config: ExperimentConfig, seed: int) -> "Tpe | None":
    if not uses_tpe(config.searcher):
        return None
    require_optuna()
    from undeterred.search._tpe import Tpe

    return Tpe(config.searcher, config.hyperparameters, seed)

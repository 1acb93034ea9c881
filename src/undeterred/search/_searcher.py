"""The interface of a searcher: the events that it is told, and the actions that it returns.

Trials are numbered from 0, in order of creation.
"""

import abc
import enum
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from undeterred import config
from undeterred.config.searchers import loss_of


class TrialExit(str, enum.Enum):
    COMPLETED = "COMPLETED"
    """It ran to its end, or obeyed a `Stop`."""
    FAILED = "FAILED"
    INVALID_HP = "INVALID_HP"
    CANCELED = "CANCELED"
    """The user killed this one trial."""


@dataclass(frozen=True)
class Validated:
    trial: int
    step: int
    metrics: Mapping[str, Any]


@dataclass(frozen=True)
class Exited:
    trial: int
    how: TrialExit


@dataclass(frozen=True)
class Create:
    trial: int
    hparams: dict[str, Any] | None = None
    """Whatever is left out is sampled from the search space."""


@dataclass(frozen=True)
class Stop:
    trial: int


Event = Validated | Exited
Action = Create | Stop


class SearchContext:
    """All that a searcher may depend on, apart from the events."""

    def __init__(
        self,
        settings: config.Searcher,
        space: config.SearchSpace,
        seed: int,
        hparams: Mapping[int, dict[str, Any]],
    ) -> None:
        self.settings = settings
        self.space = space
        self.seed = seed
        self.hparams = hparams
        """Each trial's full hyperparameters, once its `Create` has been handed over."""
        self._numbers = itertools.count()

    def next_trial(self) -> int:
        """Take the number for a new trial. Every number taken must go into a `Create`."""
        return next(self._numbers)

    def loss(self, event: Validated) -> float:
        """The search's metric, signed so that smaller is better; `inf` if missing or not finite."""
        return loss_of(self.settings, event.metrics)


class Searcher(abc.ABC):
    """Decides which trials run. The search is over when no trial is unfinished.

    A resumed search is rebuilt by replaying its events, so the same context and events must
    always give the same actions.
    """

    def __init__(self, context: SearchContext) -> None:
        self.context = context

    @abc.abstractmethod
    def start(self) -> Iterable[Action]:
        """Create the first trials."""

    def on_validation(self, event: Validated) -> Iterable[Action]:
        """Called once for each validation of a trial that has not been stopped."""
        return ()

    def on_exit(self, event: Exited) -> Iterable[Action]:
        """Called once for each trial, stopped ones too, when it has ended for good."""
        return ()

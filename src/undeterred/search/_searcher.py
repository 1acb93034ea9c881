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
    """How a trial ended."""

    COMPLETED = "COMPLETED"
    """It ran to its end, or obeyed a `Stop`."""
    FAILED = "FAILED"
    INVALID_HP = "INVALID_HP"
    CANCELED = "CANCELED"
    """The user killed this one trial."""


@dataclass(frozen=True)
class Validated:
    """The event that a trial has reported a validation.

    Attributes:
        trial: The trial's number.
        step: The step of the validation.
        metrics: Its metrics, by name.
    """

    trial: int
    step: int
    metrics: Mapping[str, Any]


@dataclass(frozen=True)
class Exited:
    """The event that a trial has ended, and will not be restarted.

    Attributes:
        trial: The trial's number.
        how: How it ended.
    """

    trial: int
    how: TrialExit


@dataclass(frozen=True)
class Create:
    """The action that creates a trial.

    Attributes:
        trial: The number that `SearchContext.next_trial` gave.
        hparams: Its hyperparameters. Whatever is left out is sampled from the search space.
    """

    trial: int
    hparams: dict[str, Any] | None = None


@dataclass(frozen=True)
class Stop:
    """The action that stops a trial early.

    Attributes:
        trial: The trial's number.
    """

    trial: int


Event = Validated | Exited
Action = Create | Stop


class SearchContext:
    """All that a searcher may depend on, apart from the events.

    Args:
        settings: The config's `searcher` section.
        space: The config's `hyperparameters`.
        seed: The experiment's seed.
        hparams: Each trial's full hyperparameters by number, once its `Create` is accepted.
    """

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
        self._numbers = itertools.count()

    def next_trial(self) -> int:
        """Take the number for a new trial. Every number taken must go into a `Create`."""
        return next(self._numbers)

    def loss(self, event: Validated) -> float:
        """Return the metric of `event`, signed so that smaller is better.

        It is `inf` if the metric is missing or not finite.
        """
        return loss_of(self.settings, event.metrics)


class Searcher(abc.ABC):
    """The base class of searchers, which decide which trials run and which stop.

    The search is over when every trial has ended. A resumed search is rebuilt by replaying its
    events, so the same context and events must always give the same actions.

    Args:
        context: The search's settings, space and seed.
    """

    def __init__(self, context: SearchContext) -> None:
        self.context = context

    @abc.abstractmethod
    def start(self) -> Iterable[Action]:
        """Create the first trials."""

    def on_validation(self, event: Validated) -> Iterable[Action]:
        """Return the actions that follow from `event`, a validation of a trial not yet stopped."""
        return ()

    def on_exit(self, event: Exited) -> Iterable[Action]:
        """Return the actions that follow from `event`, the end of a trial, stopped or not."""
        return ()

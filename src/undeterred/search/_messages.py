"""What a search is told, and what it answers. Trials are numbered from 0 in order of creation."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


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

"""Points in a search space: random draws, and the points of a grid."""

import copy
import math
import random
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from undeterred.config import Categorical, Const, Double, Hyperparameter, Int, Log, SearchSpace
from undeterred.errors import InvalidExperimentException

Path = tuple[str, ...]
Dimension = Categorical | Int | Double | Log
_MOST_POINTS = 1_000_000


def dimensions(space: SearchSpace, within: Path = ()) -> Iterator[tuple[Path, Dimension]]:
    """Yield the path and range of each hyperparameter that varies, sorted by name."""
    for name, entry in sorted(space.items()):
        if isinstance(entry, dict):
            yield from dimensions(entry, (*within, name))
        elif not isinstance(entry, Const):
            yield (*within, name), entry


def nested(values: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    hparams: dict[str, Any] = {}
    for (*groups, name), value in values:
        group = hparams
        for step in groups:
            group = group.setdefault(step, {})
        group[name] = value
    return hparams


def overlaid(drawn: dict[str, Any], chosen: dict[str, Any], space: SearchSpace) -> dict[str, Any]:
    """Lay chosen values over drawn ones. Groups merge, but a mapping that is a value does not."""
    hparams = {**drawn, **chosen}
    for name, value in chosen.items():
        if isinstance(group := space.get(name), dict) and isinstance(value, dict):
            hparams[name] = overlaid(drawn[name], value, group)
    return hparams


def trial_seed(experiment_seed: int, number: int) -> int:
    """Return the seed of the trial with this `number`, derived from `experiment_seed`."""
    return random.Random(f"{experiment_seed}/{number}").getrandbits(31)


def sample(space: SearchSpace, experiment_seed: int, number: int) -> dict[str, Any]:
    """Draw one trial's hyperparameters.

    Each value depends only on the seed, the trial's number and its own name, so reordering or
    adding hyperparameters does not change the others.

    Args:
        space: The search space.
        experiment_seed: The experiment's seed.
        number: The trial's number.
    """
    return _sample_group(space, f"{experiment_seed}/{number}")


def _sample_group(space: SearchSpace, path: str) -> dict[str, Any]:
    return {
        name: _sample_group(entry, f"{path}/{name}")
        if isinstance(entry, dict)
        else _draw(entry, random.Random(f"{path}/{name}"))
        for name, entry in space.items()
    }


def _draw(hyperparameter: Hyperparameter, generator: random.Random) -> Any:
    match hyperparameter:
        case Const(val=value):
            return copy.deepcopy(value)
        case Categorical(vals=values):
            return copy.deepcopy(generator.choice(values))
        case Int(minval=low, maxval=high):
            return generator.randint(low, high)
        case Double(minval=low, maxval=high):
            return generator.uniform(low, high)
        case Log(base=base, minval=low, maxval=high):
            return base ** generator.uniform(low, high)


class Grid:
    """The points of a grid search, computed one at a time."""

    def __init__(self, space: SearchSpace) -> None:
        self._axes = list(dimensions(space))
        self.size = 1
        for _, axis in self._axes:
            self.size *= _length(axis)
            if self.size > _MOST_POINTS:
                raise InvalidExperimentException(
                    f"the grid has more than {_MOST_POINTS:,} points; "
                    "lower the counts, or use the random searcher"
                )

    def point(self, trial: int) -> dict[str, Any]:
        """As in Determined, the last name varies fastest and trials start from the last point."""
        index = self.size - 1 - trial
        values = []
        for path, axis in reversed(self._axes):
            index, position = divmod(index, _length(axis))
            values.append((path, _value(axis, position)))
        return nested(values)


def _length(axis: Dimension) -> int:
    if isinstance(axis, Categorical):
        return len(axis.vals)
    assert axis.count is not None, "the config requires it of a grid"
    return min(axis.count, axis.maxval - axis.minval + 1) if isinstance(axis, Int) else axis.count


def _value(axis: Dimension, position: int) -> Any:
    if isinstance(axis, Categorical):
        return axis.vals[position]
    gaps = _length(axis) - 1
    share = Fraction(position, gaps) if gaps else Fraction(1, 2)
    # Exact decimals keep both ends as written, and put 0.2 halfway between 0.1 and 0.3.
    low, high = Fraction(str(axis.minval)), Fraction(str(axis.maxval))
    exact = low + share * (high - low)
    match axis:
        case Int():
            magnitude = math.floor(abs(exact) + Fraction(1, 2))
            return -magnitude if exact < 0 else magnitude
        case Double():
            return float(exact)
        case Log():
            return axis.base ** float(exact)

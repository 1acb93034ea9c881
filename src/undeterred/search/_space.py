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
    """Names are sorted at every level, so the order in which they were written does not matter."""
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
    """Groups are merged. A mapping that is one hyperparameter's value is replaced whole."""
    hparams = {**drawn, **chosen}
    for name, value in chosen.items():
        if isinstance(group := space.get(name), dict) and isinstance(value, dict):
            hparams[name] = overlaid(drawn[name], value, group)
    return hparams


def trial_seed(experiment_seed: int, number: int) -> int:
    return random.Random(f"{experiment_seed}/{number}").getrandbits(31)


def sample(space: SearchSpace, experiment_seed: int, number: int) -> dict[str, Any]:
    """Each value depends on the seed, the trial's number and its own name, and on nothing else.

    So neither the order of the keys nor adding a hyperparameter changes the others' draws.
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

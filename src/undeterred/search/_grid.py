"""The points of a grid search, computed one at a time."""

import math
from fractions import Fraction
from typing import Any

from undeterred.config import Categorical, Double, Int, Log, SearchSpace
from undeterred.errors import InvalidExperimentException
from undeterred.search._space import Dimension, dimensions, nested

_MOST_POINTS = 1_000_000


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

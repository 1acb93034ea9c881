"""Random draws from a search space."""

import copy
import random
from typing import Any

from undeterred.config import Categorical, Const, Double, Hyperparameter, Int, Log, SearchSpace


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

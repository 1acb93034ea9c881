"""Read, set and seed the random generators that a trial keeps for itself."""

import random
import sys
from typing import Any

import numpy as np

_ACCESSORS = (("getstate", "setstate"), ("get_state", "set_state"))
_NUMPY = (np.random.Generator, np.random.BitGenerator)


def is_generator(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, random.SystemRandom):
        return False
    if issubclass(kind, (random.Random, np.random.RandomState, *_NUMPY)):
        return True
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Generator):
        return True
    # Another library's is written in C. One in Python is found through what it holds.
    is_seedable = hasattr(kind, "seed") and not kind.__dictoffset__
    return is_seedable and any(all(hasattr(kind, name) for name in pair) for pair in _ACCESSORS)


def state_of(generator: Any) -> Any:
    if isinstance(generator, _NUMPY):
        return _bits(generator).state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, _accessors(generator)[0])()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, _NUMPY):
        _bits(generator).state = state
    else:
        getattr(generator, _accessors(generator)[1])(state)


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, _NUMPY):
        bits = _bits(generator)
        bits.state = type(bits)(value).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(value)
    else:
        generator.seed(value % 2**32)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _accessors(generator: Any) -> tuple[str, str]:
    return next(pair for pair in _ACCESSORS if hasattr(generator, pair[0]))

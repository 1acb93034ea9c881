"""Random state: a model's seed generators, and the global generators around it."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

# What `keras.random` draws from when it is given no seed. Keras has no public name for it.
from keras.src.random.seed_generator import global_seed_generator

from undeterred.harness.found import generators
from undeterred.harness.found.walk import generators_in


def capture(model: keras.Model) -> dict[str, Any]:
    state = _capture_host()
    state["keras"] = [np.array(keras.ops.convert_to_numpy(seed)) for seed in _seeds(model)]
    if keras.backend.backend() == "torch" and (cuda := sys.modules["torch"].cuda).is_initialized():
        state["cuda"] = cuda.get_rng_state().numpy()
    return state


def restore(model: keras.Model, state: Mapping[str, Any]) -> None:
    for seed, value in zip(_seeds(model), state["keras"], strict=False):
        seed.assign(value)
    if "cuda" in state and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.tensor(state["cuda"]))
    _restore_host(state)


@contextlib.contextmanager
def isolated(*key: int) -> Iterator[None]:
    """Give the code inside draws that depend on the key alone, and leave others' untouched."""
    outer = _capture_host()
    seed = _seed_from(*key)
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    if eager := _eager_generator():
        eager.seed(seed)
    try:
        yield
    finally:
        _restore_host(outer)


def signature() -> bytes:
    """A value that differs once anything has drawn from a global generator."""
    return pickle.dumps([np.array(global_seed_generator().state.numpy()), _capture_host()])


def reseed(data: Any, *key: int) -> None:
    """Seed the generators that the data holds, each differently."""
    for place, generator in enumerate(generators_in({"data": data}).values()):
        generators.seed(generator, _seed_from(*key, place))


def _seed_from(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def _seeds(model: keras.Model) -> list[Any]:
    weights = set(map(id, model.weights))
    own = [variable for variable in model.variables if id(variable) not in weights]
    return [global_seed_generator().state, *own]


def _capture_host() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy()
    if eager := _eager_generator():
        state["tensorflow"] = eager.getstate()
    return state


def _restore_host(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(state["torch"]))
    if "tensorflow" in state and (eager := _eager_generator()):
        eager.setstate(state["tensorflow"])


def _eager_generator() -> Any:
    """What seeds each of TensorFlow's random operations outside a graph, once it has a seed."""
    eager = sys.modules.get("tensorflow.python.eager.context")
    return eager and getattr(eager.context(), "_rng", None)

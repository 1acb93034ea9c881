"""The global random number generators of Python, NumPy and PyTorch."""

import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_HOST = torch.device("cpu")
_END = object()


def derive(*parts: int | str) -> int:
    """A seed that depends on its parts alone, and is unrelated to that of any others."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_with_devices(seed: int) -> None:
    seed_host(seed)
    torch.manual_seed(seed)


def is_global(generator: Any) -> bool:
    return any(
        generator is own
        for own in (torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"])  # noqa: SLF001
    )


def capture(device: torch.device = _HOST) -> dict[str, Any]:
    state = {
        "cpu_rng_state": torch.get_rng_state(),
        "np_rng_state": np.random.get_state(),
        "random_rng_state": random.getstate(),
    }
    if device.type == "cuda":
        state["gpu_rng_state"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: Mapping[str, Any], device: torch.device = _HOST) -> None:
    torch.set_rng_state(state["cpu_rng_state"])
    np.random.set_state(state["np_rng_state"])
    random.setstate(state["random_rng_state"])
    if device.type == "cuda" and "gpu_rng_state" in state:
        torch.cuda.set_rng_state(state["gpu_rng_state"], device)


def storable(state: Mapping[str, Any]) -> dict[str, Any]:
    """The same state with no NumPy array, which `torch.load` refuses by default."""
    kind, keys, *rest = state["np_rng_state"]
    return {**state, "np_rng_state": (kind, np.asarray(keys).tolist(), *rest)}


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Give the code inside draws of its own, and leave the training's untouched."""
    outer = capture()
    seed_host(seed)
    try:
        yield
    finally:
        restore(outer)


def isolated_pass(source: Iterable[Any], seed: int, first_number: int) -> Iterator[Any]:
    """An item's draws depend only on the seed and its number, so a pass can be replayed."""
    # Apart from the first item, since a pass that resumes midway begins at another.
    with isolated(derive(seed, "pass", first_number)):
        items = iter(source)
    for number in itertools.count(first_number):
        with isolated(derive(seed, "item", number)):
            item = next(items, _END)
        if item is _END:
            return
        yield item

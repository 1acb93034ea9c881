"""Pickle an iterator over a PyTorch loader that a trial reads itself, such as its unlabelled data.

PyTorch refuses to, as it holds a running sampler. But the rest of a stock sampler's pass is
settled by its first draw, so that can be listed. What workers hold is out of reach.
"""

# PyTorch keeps an iterator's place in private attributes.
# ruff: noqa: SLF001

from typing import Any

_STOCK = (
    *("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"),
    "DistributedSampler",
)
CLASS_NAME = "_SingleProcessDataLoaderIter"
# What an iterator shares with its loader, and a new process builds again.
PARTS = ("_dataset", "_index_sampler", "_collate_fn")


def is_loader_iterator(thing: Any) -> bool:
    return type(thing).__name__ == CLASS_NAME


def reduced(iterator: Any) -> Any:
    """What `__reduce__` would return, or `NotImplemented` for a sampler of the user's own."""
    sampler = iterator._index_sampler
    kinds = [type(sampler)]
    if kinds[0].__name__ == "BatchSampler":
        kinds.append(type(sampler.sampler))
    if kinds[-1].__name__ not in _STOCK or not all(
        k.__module__.startswith("torch.") for k in kinds
    ):
        return NotImplemented
    rest = None
    if iterator._num_yielded:  # Before that, listing would draw from the training's generator.
        rest = list(iterator._sampler_iter)
        iterator._sampler_iter = iter(rest)
    return rebuilt, (type(iterator), {**vars(iterator), "_sampler_iter": None}, rest)


def rebuilt(kind: type, attributes: dict[str, Any], rest: list[Any] | None) -> Any:
    """Checkpoints name this function."""
    iterator: Any = object.__new__(kind)
    vars(iterator).update(attributes)
    iterator._sampler_iter = iter(iterator._index_sampler if rest is None else rest)
    return iterator

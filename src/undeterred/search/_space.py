"""A nested search space as a flat list of the things that vary."""

from collections.abc import Iterable, Iterator
from typing import Any

from undeterred.config import Categorical, Const, Double, Int, Log, SearchSpace

Path = tuple[str, ...]
Dimension = Categorical | Int | Double | Log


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

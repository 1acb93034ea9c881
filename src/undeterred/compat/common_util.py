"""The helpers that projects take from `determined.common.util`."""

import functools
import io
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, ParamSpec, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

__all__ = [
    "chunks",
    "preserve_random_state",
    "safe_load_yaml_with_exceptions",
    "sizeof_fmt",
    "yaml_safe_dump",
    "yaml_safe_load",
]

_Arguments = ParamSpec("_Arguments")
_T = TypeVar("_T")
_SIZE_PREFIXES = ("", *"KMGTPEZY")


def yaml_safe_load(stream: str | bytes | IO[Any]) -> Any:
    return YAML(typ="safe", pure=True).load(stream)


def yaml_safe_dump(data: Any, stream: IO[Any] | None = None, **options: Any) -> str | None:
    """Write to `stream`, or else return the text. `options` are attributes of ruamel's `YAML`."""
    yaml = YAML(typ="safe", pure=True)
    for name, value in options.items():
        if not hasattr(yaml, name):
            raise TypeError(f"yaml_safe_dump has no option {name}.")
        setattr(yaml, name, value)
    text = io.StringIO()
    yaml.dump(data, text if stream is None else stream)
    return text.getvalue() if stream is None else None


def safe_load_yaml_with_exceptions(yaml_file: str | IO[Any]) -> Any:
    """For scripts: invalid YAML ends the process with a message and no traceback."""
    try:
        return yaml_safe_load(yaml_file)
    except YAMLError as error:
        sys.exit(f"The config is not valid YAML: {error}")


def chunks(lst: Sequence[_T], chunk_size: int) -> Iterator[Sequence[_T]]:
    return (lst[start : start + chunk_size] for start in range(0, len(lst), chunk_size))


def sizeof_fmt(val: float) -> str:
    """A number of bytes, as in `1.5KB`."""
    powers = range(len(_SIZE_PREFIXES))
    power = max((power for power in powers if abs(val) >= 1024**power), default=0)
    return f"{val / 1024**power:.1f}{_SIZE_PREFIXES[power]}B"


def preserve_random_state(fn: Callable[_Arguments, _T]) -> Callable[_Arguments, _T]:
    """Keep a function's draws from advancing the `random` module."""

    @functools.wraps(fn)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _T:
        before = random.getstate()
        try:
            return fn(*arguments, **keywords)
        finally:
            random.setstate(before)

    return call

"""Describe a trial's data by what its objects hold, so that two builds of it can be compared.

No sample is loaded, and none of the user's code is run but `len`. So random augmentation and
preprocessing that is done on loading change nothing here, and no file or generator is touched.
"""

import contextlib
import hashlib
import itertools
import math
import numbers
import os
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from undeterred.harness.arrays import is_plain_tensor
from undeterred.harness.pins import is_library

_DEEPEST = 5
_DEEPEST_IN_A_ROW = 3
_MOST_OBJECTS = 5000
# A longer list or dictionary holds data, and a shorter one may hold the places where data is.
_LONGEST_CONTAINER = 16
_PROBES = 128
_NUMBERS_IN_A_ROW = 256
_LONGEST_ORDERING = 2**18
_DIGEST_ROWS, _DIGEST_DEPTH = 16, 6
_EARLIEST_TIME = 1e9
_LONGEST_BUILD_SECONDS = 3600
_NAMES_A_DURATION = re.compile(r"(time|secs|seconds|elapsed|duration)\W*$")


@dataclass(frozen=True)
class Column:
    """An array, list or table with one row for each sample. `rows` are those that are selected."""

    values: Any
    rows: Sequence[int]

    @property
    def holds_integers(self) -> bool:
        first = self._essence_at(0)
        return all(type(part) is int for part in (first if isinstance(first, list) else [first]))

    @property
    def holds_positions(self) -> bool:
        """Whether it only numbers the rows, which says nothing of which samples they are."""
        last = len(self.rows) - 1
        return all(self._essence_at(place) in (place, [place]) for place in (0, last // 2, last))

    def probes(self, most: int = _PROBES) -> list[str]:
        """The digests of evenly spaced rows."""
        count = len(self.rows)
        places = range(count) if count <= most else (i * count // most for i in range(most))
        return [_digest(self._essence_at(place)) for place in places]

    def total(self) -> int | None:
        """A sum that does not depend on the rows' order, if each row is a whole number."""
        values = self.values
        if isinstance(values, list | tuple):
            if not isinstance(values[0], numbers.Integral):
                return None
        elif getattr(values, "ndim", 0) != 1:
            return None
        with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError):
            whole = _as_array(values)
            if whole.dtype.kind in "iub":
                selected = whole[np.asarray(self.rows)].astype(np.int64)
                return int(((selected * 2654435761 % 1000003) ** 2 % 1000003).sum())
        return None

    def _essence_at(self, place: int) -> Any:
        try:
            return _essence(_row(self.values, int(self.rows[place])), _DEEPEST_IN_A_ROW)
        except Exception:  # A row of a kind that cannot be read is no reason to fail the trial.
            return None


def columns(dataset: Any, rows: Sequence[int] | None = None) -> dict[str, Column]:
    """A dataset's columns by their paths in it. `rows` is a sampler's selection, if any."""
    while _has_subset_attributes(dataset):
        indices = _as_array(dataset.indices)
        dataset, rows = dataset.dataset, indices if rows is None else indices[np.asarray(rows)]
    if _is_column(dataset):
        held = {"": dataset}
    elif len(inner := [part for _, part in _parts(dataset) if _has_subset_attributes(part)]) == 1:
        # A wrapper, such as one that adds a transform.
        return columns(inner[0], rows if _length(inner[0]) == _length(dataset) else None)
    else:
        held = {path: value for path, value in _held(dataset, "") if _is_column(value)}
    lengths = set(map(len, held.values()))
    if _length(dataset) in lengths:
        return {
            path: Column(values, range(len(values)) if rows is None else rows)
            for path, values in held.items()
            if len(values) == _length(dataset) and (rows is None or len(rows))
        }
    # It counts batches or windows, or joins other datasets.
    return {path: Column(values, range(len(values))) for path, values in held.items()}


def statistics(
    roots: dict[str, Any], lengths: Collection[int], settings: Iterable[Any] = ()
) -> dict[str, str]:
    """Digests of the floats and vectors of floats that these objects hold, such as a mean.

    A vector with one of the `lengths` is a dataset's column, and is left out. So are weights,
    times, and numbers that look typed or worked out from one of the `settings`.
    """
    found = {}
    factors = [1, *(each for each in settings if isinstance(each, int | float) and each)]
    for name, root in roots.items():
        held = dict(_held(root, name))
        # Weights that the trial keeps a copy of come in containers, among matrices.
        copies = {_container(path) for path, value in held.items() if _rank(value) > 1} - {None}
        for path, value in held.items():
            is_floats = _is_array(value) and "float" in str(value.dtype)
            is_vector = is_floats and _rank(value) <= 1 and _length(value) not in lengths
            is_number = isinstance(value, np.floating) or (
                type(value) is float and not (_is_time(path, value) or _is_setting(value, factors))
            )
            is_weight = is_vector and getattr(value, "requires_grad", False)
            if (is_number or is_vector) and not is_weight and _container(path) not in copies:
                found[path] = _digest(_essence(value, 0))
    return found


def _is_time(path: str, value: float) -> bool:
    uptime = time.monotonic()
    is_recent = uptime - min(uptime / 2, _LONGEST_BUILD_SECONDS) < value <= uptime
    return is_recent or abs(value) >= _EARLIEST_TIME or bool(_NAMES_A_DURATION.search(path))


def _is_setting(value: float, factors: Sequence[float]) -> bool:
    """Whether three digits give it, by themselves or with one of the `factors`."""
    forms = (form for each in factors for form in (value / each, value * each, value + each))
    return any(math.isclose(form, float(f"{form:.3g}"), rel_tol=1e-12) for form in forms)


def globals_used_by(*instances: Any) -> SimpleNamespace:
    """The module variables that the methods of these objects' own classes refer to."""
    used: dict[str, Any] = {}
    for kind in (base for instance in instances for base in type(instance).__mro__):
        for method in vars(kind).values():
            if isinstance(method, FunctionType) and not is_library(method.__code__):
                names = _names_in(method.__code__) & method.__globals__.keys()
                used |= {name: method.__globals__[name] for name in sorted(names)}
    return SimpleNamespace(**used)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def orderings(roots: dict[str, Any]) -> dict[str, Any]:
    """The lists and dictionaries that number words, as they would if made from a `set` of them."""
    return {
        path: value
        for name, root in roots.items()
        for path, value in _held(root, name)
        if (words := words_of(value)) and _follows_hashes(words)
    }


def words_of(value: Any) -> list[str]:
    """The words of a list, or of a dictionary to or from their numbers, in their order."""
    if not isinstance(value, list | tuple | dict) or not 1 < len(value) <= _LONGEST_ORDERING:
        return []
    if not isinstance(value, dict):
        return list(value) if all(type(word) is str for word in value) else []
    for words, places in ((value.keys(), value.values()), (value.values(), value.keys())):
        if all(type(w) is str for w in words) and all(type(p) is int for p in places):
            return [word for _, word in sorted(zip(places, words, strict=True))]
    return []


def _has_subset_attributes(dataset: Any) -> bool:
    """Recognise a `Subset` or its like by its `__dict__`, so that no property of it runs."""
    held = getattr(dataset, "__dict__", {})
    indices: Any = held.get("indices")
    if isinstance(indices, list | tuple | range):
        holds_indices = all(hasattr(first, "__index__") for first in indices[:1])
    else:
        holds_indices = _is_array(indices) and "int" in str(indices.dtype) and indices.ndim == 1
    has_source = isinstance(held.get("dataset"), Sized)
    return holds_indices and has_source and _length(indices) == _length(dataset)


def _follows_hashes(words: list[str]) -> bool:
    """Return whether words are in the order that a set would give them.

    A set lists its members by the low bits of their hashes, but for those that collide.
    """
    hashes = np.array([hash(word) for word in words])
    smallest = len(words).bit_length()
    descents = (np.sum(np.diff(hashes % 2**bits) < 0) for bits in range(smallest, smallest + 4))
    return len(words) <= _LONGEST_CONTAINER or min(descents) < 0.4 * len(words)


def _held(root: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Everything within a few attributes or items of an object, nearest first."""
    level, seen = [(path, root)], {id(root)}
    for _ in range(_DEEPEST):
        deeper = []
        for outer, holder in level:
            for name, value in _parts(holder):
                if len(seen) > _MOST_OBJECTS:
                    return
                yield outer + name, value
                if id(value) not in seen:
                    seen.add(id(value))
                    deeper.append((outer + name, value))
        level = deeper


def _parts(holder: Any) -> list[tuple[str, Any]]:
    if isinstance(holder, list | tuple | dict):
        if len(holder) > _LONGEST_CONTAINER:
            return []
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return [(f"[{key!r}]", value) for key, value in items if isinstance(key, str | int)]
    if isinstance(holder, FunctionType):  # Such as a lambda that normalises.
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            return [(f".{name}", cell.cell_contents) for name, cell in cells]
    package = str(type(holder).__module__).partition(".")[0]
    is_opaque = (
        isinstance(holder, type | ModuleType | FunctionType | MethodType)
        or package in ("undeterred", "keras", "tensorflow", "pandas", "datasets")
        or (package in sys.stdlib_module_names and package not in ("types", "argparse"))
    )
    held = {} if is_opaque else getattr(holder, "__dict__", {})
    # Models and optimizers get their state from the checkpoint.
    is_module = "_parameters" in held and "_modules" in held
    if "param_groups" in held or (is_module and any(True for _ in holder.parameters())):
        return []
    return [(f".{name}", value) for name, value in held.items()]


def _container(path: str) -> str | None:
    return path[: path.rindex("[")] if path.endswith("]") else None


def _is_table(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return package in ("pandas", "datasets") and (hasattr(value, "iloc") or _has_rows(value))


def _has_rows(value: Any) -> bool:
    return isinstance(getattr(value, "num_rows", None), int)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (is_plain_tensor(value) and not value.is_meta)


def _is_column(value: Any) -> bool:
    is_rows = isinstance(value, list | tuple) or _is_array(value) or _is_table(value)
    return is_rows and _length(value) > _LONGEST_CONTAINER


def _rank(value: Any) -> int:
    """How many of an array's dimensions are longer than 1. What is no array counts as 0."""
    return sum(size > 1 for size in value.shape) if _is_array(value) else 0


def _length(value: Any) -> int:
    try:
        return len(value)
    except Exception:  # A stream may refuse in any way.
        return -1


def _row(values: Any, index: int) -> Any:
    if hasattr(values, "iloc"):
        row = values.iloc[index]
        return row.tolist() if hasattr(row, "tolist") else row
    if _is_table(values):  # Its stored row, which is not decoded or transformed.
        stored = index if values._indices is None else values._indices.column(0)[index].as_py()  # noqa: SLF001
        return values.data.fast_slice(stored, 1).to_pylist()
    return values[index]


def _as_array(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    return np.asarray(value)


def _digest(essence: Any) -> str:
    return hashlib.blake2b(ascii(essence).encode(), digest_size=6).hexdigest()


def _essence(value: Any, depth: int) -> Any:
    """A bounded part of a row, which is the same in every process."""
    if isinstance(value, str | os.PathLike):  # A download's folder may differ between attempts.
        return str(value).rpartition("/")[2]
    if isinstance(value, numbers.Number | bytes | np.generic):
        return value.item() if isinstance(value, np.generic) else value
    if _is_array(value):
        flat = (np.asarray(value) if isinstance(value, np.ndarray) else value).reshape(-1)
        flat = _as_array(flat[:: len(flat) // _NUMBERS_IN_A_ROW + 1])
        if flat.dtype.kind == "f" and len(flat) > 1:  # Floats are slow to print.
            return hashlib.blake2b(flat.astype(np.float64).tobytes(), digest_size=8).hexdigest()
        return _essence(flat.tolist(), depth) if flat.dtype.kind == "O" else flat.tolist()
    if not depth:
        return None
    if isinstance(value, list | tuple):
        return [_essence(each, depth - 1) for each in value[:_NUMBERS_IN_A_ROW]]
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    items = itertools.islice(held.items(), _NUMBERS_IN_A_ROW)
    return sorted(repr(_essence(item, depth - 1)) for item in items)


def data_digest(*holders: Any) -> str:
    """Digest loaders, datasets or their holders, to tell whether a restart built the same data.

    A few rows of each array and list are enough to tell two splits or two folds apart.
    """
    digest = hashlib.sha256()
    for holder in holders:
        for part in _samples(holder, _DIGEST_DEPTH, is_data=False):
            digest.update(repr(part).encode())
    return digest.hexdigest()[:16]


def _samples(value: Any, depth: int, *, is_data: bool) -> Iterator[Any]:
    """Yield a few of an object's values. `is_data` marks a row or part of one, not a setting."""
    torch = sys.modules["torch"]
    if depth < 0:
        return
    if isinstance(value, str | os.PathLike):
        # A folder may be temporary, or differ between machines.
        yield from [os.path.basename(value)] * is_data  # noqa: PTH119
    elif isinstance(value, numbers.Number):
        yield from [value] * is_data
    elif isinstance(value, np.ndarray) or type(value) is torch.Tensor:
        yield from _samples_of_array(value, depth)
    elif isinstance(value, list | tuple | range):
        for place in _spaced_rows(len(value)):
            yield from _samples(
                value[place], min(depth - 1, 3) if is_data else depth - 1, is_data=True
            )
    elif isinstance(value, Mapping):
        # One with other keys is likely to be a cache.
        for key in sorted(key for key in value if isinstance(key, str))[:_DIGEST_ROWS]:
            yield from _samples(value[key], depth - 1, is_data=is_data)
    elif hasattr(type(value), "iloc"):
        yield from _samples(value.index.to_numpy(), depth, is_data=True)
    elif hasattr(type(value), "with_format") and hasattr(type(value), "__len__"):
        rows = value.with_format(None)  # Hugging Face's, without its transform.
        for place in _spaced_rows(len(rows)):
            yield from _samples(rows[place], 3, is_data=True)
    elif isinstance(value, torch.utils.data.DataLoader):
        yield from _samples(value.dataset, depth - 1, is_data=False)
        yield from _samples(getattr(value.sampler, "indices", None), depth - 1, is_data=False)
    elif isinstance(value, torch.nn.Module):
        # Its own tensors, such as the noise that a GAN draws samples from, are no data.
        kinds = (torch.utils.data.Dataset, torch.utils.data.DataLoader)
        for _, held in sorted(vars(value).items()):
            if isinstance(held, kinds):
                yield from _samples(held, depth - 1, is_data=False)
    elif depth == _DIGEST_DEPTH or _is_dataset(value):
        for name, held in sorted(getattr(value, "__dict__", {}).items()):
            if "cache" not in name:
                yield from _samples(held, depth - 1, is_data=False)


def _samples_of_array(array: Any, depth: int) -> Iterator[Any]:
    if getattr(array, "is_sparse", False) or getattr(array, "is_meta", False):
        return
    for row in range(_DIGEST_ROWS if all(array.shape) else 0):
        # Spread over every axis, as the corners of images are all alike.
        shares = (row * (2 * axis + 1) % _DIGEST_ROWS for axis in range(array.ndim))
        place = tuple(
            size * share // _DIGEST_ROWS for size, share in zip(array.shape, shares, strict=True)
        )
        item = array[place]
        yield from _samples(item.item() if hasattr(item, "item") else item, depth - 1, is_data=True)


def _spaced_rows(length: int) -> Sequence[int]:
    return sorted({length * row // _DIGEST_ROWS for row in range(_DIGEST_ROWS)}) if length else []


def _is_dataset(value: Any) -> bool:
    torch = sys.modules["torch"]
    is_indexed = hasattr(type(value), "__getitem__") or hasattr(type(value), "flattened")
    return is_indexed or isinstance(value, torch.utils.data.Dataset)

"""Pickle changed state so that it points at the objects which a new process builds again."""

import hashlib
import io
import itertools
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from undeterred.errors import InvalidExperimentException
from undeterred.harness import arrays, state_secrets
from undeterred.harness.found import loaders

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, range))
# A container with more items is handled whole, at the speed of C, and never item by item.
LONG = 1000


def dumps(
    state: Any, paths: Mapping[int, str], *, copy: bool
) -> tuple[bytes, list[Any], set[type]]:
    """Return a pickle, the arrays that it refers to, and the classes of the objects in it.

    `paths` names the built objects by their ids.
    """
    file = io.BytesIO()
    pickler = _Saver(file, paths, copy)
    pickler.dump(state)
    return file.getvalue(), pickler.arrays, pickler.classes


def loads(
    data: bytes, held: Sequence[Any], objects: Mapping[str, Any], *, as_a_test: bool = False
) -> Any:
    """Undo `dumps`. A test copies no array, and what it returns must be dropped."""
    return _Loader(data, held, objects, as_a_test).load()


def fingerprint(state: Any, paths: Mapping[int, str]) -> bytes | None:
    """A digest to compare within one process, or None for what cannot be pickled."""
    file = io.BytesIO()
    try:
        _Digester(file, paths).dump(state)
    except Exception:  # Pickling runs the objects' own code, which may raise anything.
        return None
    return hashlib.blake2b(file.getbuffer(), digest_size=16).digest()


class IdOf:
    """A key that is the `id` of a built object. It is loaded as that of the new one."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __reduce__(self) -> tuple[Any, ...]:
        return id, (self._thing,)


def refill(target: set[Any], items: Sequence[Any]) -> set[Any]:
    """Give a set the layout that these items, in this order, give any set.

    A set's order depends on its history. So a set that is saved is laid out afresh, just as the
    restored one will be, and the two are then iterated alike.
    """
    target.clear()
    target.update(items)
    return target


def _is_bulk(thing: Any) -> bool:
    """Whether this is a long container of values that refer to nothing, judging by a sample."""
    if type(thing) not in (list, tuple, dict) or len(thing) <= LONG:
        return False
    items = itertools.islice(thing.items(), 100) if type(thing) is dict else thing[::LONG]
    return all(map(_is_plain, items))


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in ATOMS or isinstance(value, np.generic)


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        return loaders.reduced(thing) if loaders.is_loader_iterator(thing) else NotImplemented


class _Saver(_Pickler):
    def __init__(self, file: io.BytesIO, paths: Mapping[int, str], copy: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Any] = []
        self.classes: set[type] = set()
        self._paths = paths
        self._copy = copy
        self._hide = state_secrets.hider()
        # With each object itself, so that no other can take its id.
        self._described: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) in ATOMS:
            if type(thing) is str and self._hide and (shown := self._hide(thing)) != thing:
                return None, "secret", shown.encode(errors="surrogatepass")
            return None
        if (path := self._paths.get(id(thing))) is not None:
            return path
        if id(thing) not in self._described:
            if (description := self._describe(thing)) is None:
                return None
            self._described[id(thing)] = thing, (len(self._described), *description)
        return self._described[id(thing)][1]

    def _describe(self, thing: Any) -> tuple[Any, ...] | None:
        self.classes.add(type(thing))
        if arrays.is_tensor(thing):
            if type(thing).__name__ == "DTensor":
                raise pickle.PicklingError("it is one rank's part of a sharded tensor")
            is_parameter = isinstance(thing, sys.modules["torch"].nn.Parameter)
            learns = thing.requires_grad and thing.is_leaf
            return "tensor", self._hold(thing.detach()), thing.device.type, is_parameter, learns
        if isinstance(thing, np.ndarray) and arrays.is_mapped(thing):
            raise pickle.PicklingError("it is a view of a file")
        if type(thing) is np.ndarray and not thing.dtype.hasobject:
            return "array", self._hold(thing)
        if type(thing) is set and all(map(_is_plain, items := list(thing))):
            refill(thing, items)
            return self._whole("set", items)
        return self._whole("bulk", thing) if _is_bulk(thing) else None

    def _whole(self, kind: str, items: Any) -> tuple[str, bytes] | None:
        """Pickle items in one piece, or return None if they hold a secret, which must be masked."""
        data = pickle.dumps(items)
        has_secret = self._hide and self._hide(text := data.decode(errors="replace")) != text
        return None if has_secret else (kind, data)

    def _hold(self, array: Any) -> int:
        # PyTorch would write all the memory that a tensor is a view of.
        is_view = arrays.is_tensor(array) and arrays.is_dense(array) and not array.is_nested
        is_part = is_view and array.untyped_storage().nbytes() > 2 * arrays.size_of(array)
        self.arrays.append(arrays.copy_of(array) if self._copy or is_part else array)
        return len(self.arrays) - 1


class _Loader(pickle.Unpickler):
    def __init__(
        self, data: bytes, held: Sequence[Any], objects: Mapping[str, Any], is_test: bool
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._is_test = is_test
        self._held = held
        self._objects = objects
        self._made: dict[int, Any] = {}

    def persistent_load(self, described: Any) -> Any:
        if isinstance(described, str):
            if described not in self._objects:
                raise InvalidExperimentException(
                    f"The checkpoint's state refers to {described}, which the trial no longer "
                    "builds, so it cannot be restored."
                )
            return self._objects[described]
        if described[0] is None or described[0] not in self._made:
            self._made[described[0]] = self._make(*described[1:])
        return self._made[described[0]]

    def _make(self, kind: str, content: Any, *details: Any) -> Any:
        if kind == "secret":
            return state_secrets.restored(content.decode(errors="surrogatepass"))
        if kind == "bulk":
            return pickle.loads(content)
        if kind == "set":
            return refill(set(), pickle.loads(content))
        if self._is_test:
            return self._held[content]
        if kind == "array":
            return self._held[content].copy(order="K")
        torch, (device, is_parameter, learns) = sys.modules["torch"], details
        is_there = device != "cuda" or torch.cuda.is_available()
        tensor = self._held[content].to(device if is_there else "cpu", copy=True)
        return torch.nn.Parameter(tensor, learns) if is_parameter else tensor.requires_grad_(learns)


class _Digester(_Pickler):
    def __init__(self, file: io.BytesIO, paths: Mapping[int, str]) -> None:
        def digest(buffer: pickle.PickleBuffer) -> None:
            file.write(arrays.checksum(np.frombuffer(buffer.raw(), np.uint8)))

        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=digest)
        self._paths = paths

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) in ATOMS:
            return None
        if (path := self._paths.get(id(thing))) is not None:
            return path
        if arrays.is_array(thing):
            return b"" if arrays.is_mapped(thing) else arrays.checksum(thing)
        if type(thing) is set:
            return hash(frozenset(thing))
        return pickle.dumps(thing) if _is_bulk(thing) else None

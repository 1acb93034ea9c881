"""Read settings from whatever holds them, into JSON's types.

The result is equal between identical runs, so it has no addresses and no hash order. Reading must
change nothing for the script: it runs no property, advances no iterator and loads no sample.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import io
import linecache
import logging
import math
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping, MutableSequence, Sequence, Set, Sized
from typing import Any

from undeterred.system.extras import is_a
from undeterred.system.missing import is_missing
from undeterred.tracking import omegaconf
from undeterred.tracking.values import by_name, plain

logger = logging.getLogger("undeterred")

# Stands for a value that is there but cannot be read, as it does in OmegaConf.
UNREADABLE = "???"
# The most values that are read from an array, or from within an object that may not be settings.
MOST_VALUES = 10_000
_DEEPEST = 100
_LONGEST_TEXT = 2_000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SET_OF_TEXTS = re.compile(r"(?<=\{)'[^',]*'(?:, '[^',]*')+(?=\})")
# Dataclasses, attrs, msgspec, and pydantic 2 and 1.
_RECORD_MARKS = (
    "__dataclass_fields__",
    "__attrs_attrs__",
    "__struct_fields__",
    "__pydantic_fields__",
    "__fields_set__",
)


def as_dict(holder: Any) -> dict[str, Any]:
    """All that a settings object holds. Raises `TypeError` if it is no such object."""
    found = entries(holder)
    if found is None and not (_is_data(holder) or isinstance(holder, Sequence)):
        found = _attributes(holder) or ([] if _is_blank(holder) else None)
    if found is None:
        raise TypeError(
            "Settings come as a dict, a Namespace, a dataclass or an object with attributes, "
            f"not as {type(holder).__name__}."
        )
    return _Reader(holder).section(found)


def stored(value: Any) -> Any:
    """One setting in JSON's types. What is no setting, such as a model, is described in text."""
    return _Reader().read(value)


def entries(holder: Any) -> list[tuple[Any, Any]] | None:
    """The names and values in a mapping or a record, or None for anything else."""
    kind = type(holder)  # An instance may make up any attribute that it is asked for.
    if is_a(holder, "omegaconf", "DictConfig"):
        return omegaconf.entries(holder)
    if is_a(holder, "absl.flags", "FlagValues"):
        return _flags(holder)
    if is_a(holder, "transformers.configuration_utils", "PretrainedConfig"):
        return list(holder.to_dict().items())
    if isinstance(holder, dict):  # A subclass may have attributes too.
        own = getattr(holder, "__dict__", {}).items() if kind is not dict else ()
        return [*holder.items(), *((n, v) for n, v in own if n not in holder and str(n)[:1] != "_")]
    if isinstance(holder, tuple) and hasattr(kind, "_fields"):
        return list(zip(holder._fields, holder, strict=True))  # type: ignore[attr-defined]
    if is_a(holder, "numpy", "void") and holder.dtype.names:
        return [(name, holder[name]) for name in holder.dtype.names]
    is_namespace = isinstance(holder, types.SimpleNamespace) or is_a(
        holder, "argparse", "Namespace"
    )
    if is_namespace or any(hasattr(kind, mark) for mark in _RECORD_MARKS):
        return _attributes(holder)
    if not hasattr(kind, "keys") or hasattr(kind, "state_dict"):
        return None
    with contextlib.suppress(Exception):
        return list(holder.items())
    with contextlib.suppress(Exception):  # One entry may fail, as a required placeholder does.
        return list(items_of(holder).items())
    return None


def items_of(holder: Any) -> dict[Any, Any]:
    """A mapping's values as the script would get them, where it can."""
    return {key: item_of(holder, key) for key in holder.keys()}  # noqa: SIM118


def item_of(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except Exception:
        return UNREADABLE


def served(holder: Any) -> Mapping[Any, Any]:
    """The private dict from which an object serves its attributes or items, if it has one."""
    kind = type(holder)
    serves = any(hasattr(kind, method) for method in ("__getattr__", "__getitem__", "to_dict"))
    own = getattr(holder, "__dict__", {}) if serves and not hasattr(kind, "state_dict") else {}
    dicts = [v for name, v in own.items() if name[:1] == "_" and isinstance(v, Mapping) and v]
    return dicts[0] if len(dicts) == 1 else {}


class _Reader:
    """One walk through some settings."""

    def __init__(self, *within: Any) -> None:
        self._within = [id(holder) for holder in within]
        # What is left of MOST_VALUES. Outside a plain object, lists and dicts have no limit.
        self._room = math.inf

    def section(self, pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
        return {name: self.read(value) for name, value in by_name(pairs, _key).items()}

    def read(self, value: Any) -> Any:
        self._room -= 1
        if value is None or issubclass(type(value), str | int | float):  # Which wakes no proxy.
            return plain(value)
        if id(value) in self._within:
            return "<cycle>"
        self._within.append(id(value))
        try:
            if len(self._within) <= _DEEPEST:
                return self._converted(value)
        except Exception:  # Any object may be here, and none may stop the script.
            pass
        finally:
            self._within.pop()
        return f"<{_name(type(value))}>"

    def _converted(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, list, tuple) and len(value) <= self._room:  # A shortcut, for datasets.
            return self.section([*value.items()]) if kind is dict else [*map(self.read, value)]
        if is_missing(value):
            return None
        if isinstance(value, type) and (found := _class_settings(value)):
            return self._object(value, found)
        if isinstance(value, type | types.ModuleType) or _is_function(value):
            return self._function(value)
        if isinstance(value, io.IOBase):
            name = getattr(value, "name", None)
            return plain(name) if isinstance(name, str) else f"<{_name(kind)}>"
        if is_a(value, "absl.flags", "FlagHolder"):
            return self.read(value.value)
        if is_a(value, "ml_collections", "FieldReference"):
            return self.read(value.get())
        if is_a(value, "omegaconf", "ListConfig"):
            return [self.read(item) for _, item in omegaconf.entries(value)]
        if self._is_too_large(value):
            summary = _summary(value)
            if self._room == math.inf and not isinstance(value, range):
                _warn_of(summary)
            return summary
        if is_a(value, "pandas", "Series") and is_a(value.index, "pandas", "RangeIndex"):
            return self.read(value.tolist())
        if (pairs := entries(value)) is not None:
            return self.section(pairs) if pairs or hasattr(kind, "keys") else _text(value)
        if isinstance(value, Set):
            return sorted(map(self.read, value), key=_order)
        if isinstance(value, tuple | range | MutableSequence) and kind is not bytearray:
            return [self.read(item) for item in value]
        if _is_array(value) and value.shape:
            return self._array(value)
        with contextlib.suppress(TypeError):
            return plain(value)
        if hasattr(kind, "get_config") and hasattr(kind, "from_config"):
            # The attributes of Keras's objects lack some arguments, and have seeds drawn at random.
            is_model = hasattr(kind, "fit")
            return _text(value) if is_model else self._object(kind, [*value.get_config().items()])
        if _is_data(value) or _is_best_as_text(value) or self._room <= 0:
            return _text(value)
        found = _attributes(value)
        if not found and callable(value) and not _has_repr(value):  # It is like a closure.
            found = list(getattr(value, "__dict__", {}).items())
        return self._object(kind, found) if found else _text(value)

    def _array(self, array: Any) -> Any:
        from undeterred.tracking import foreign  # Which imports NumPy.

        if hasattr(array, "to_list"):
            return self.read(array.to_list())
        if hasattr(array, "tolist"):
            return plain(array, self.read)
        if (frame := foreign.as_frame(array)) is not None:
            return self.read(frame.to_dict(as_series=False))
        return self.read(array.toarray()) if hasattr(array, "toarray") else _text(array)

    def _is_too_large(self, value: Any) -> bool:
        if is_a(value, "torch.nn", "Parameter"):  # Weights differ between identical runs.
            return True
        limit = self._room if isinstance(value, dict | list | tuple | set) else MOST_VALUES
        return size_of(value) > max(min(limit, self._room), 0)

    def _object(self, kind: type, attributes: list[tuple[Any, Any]]) -> dict[str, Any]:
        return {"class": _name(kind), **self._bounded(attributes)}

    def _bounded(self, pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
        before, self._room = self._room, min(self._room, MOST_VALUES)
        try:
            return self.section(pairs)
        finally:
            self._room = before if before == math.inf else self._room

    def _function(self, function: Any) -> Any:
        """Its name, with any values that were bound to it."""
        if isinstance(function, functools.partial):
            parts = {"func": function.func, "args": function.args, "keywords": function.keywords}
            return self.section([pair for pair in parts.items() if pair[1] not in ((), {})])
        name = _name(function)
        if not (inspect.isfunction(function) and "<" in function.__qualname__):
            return name
        bound = dict(inspect.getclosurevars(function).nonlocals)
        for parameter in inspect.signature(function).parameters.values():
            if parameter.default is not parameter.empty:
                bound[parameter.name] = parameter.default
        name = _lambda_source(function.__code__) or name
        return {"func": name, "closure": self._bounded(list(bound.items()))} if bound else name


def _attributes(holder: Any) -> list[tuple[Any, Any]]:
    """An object's public attributes and declared fields, with the defaults on its class."""
    kind = holder if isinstance(holder, type) else type(holder)
    own = {} if holder is kind else dict(getattr(holder, "__dict__", {}))
    if hasattr(kind, "__pydantic_fields__") or hasattr(kind, "__fields_set__"):
        if holder is not kind:
            computed = getattr(kind, "model_computed_fields", ())
            own |= getattr(holder, "model_extra", None) or {}
            return [*own.items(), *((name, _computed(holder, name)) for name in computed)]
        fields = getattr(kind, "model_fields", None) or kind.__fields__
        return [(name, field.default) for name, field in fields.items()]
    declared = _declared(kind) if holder is not kind else []
    found = {name: getattr(holder, name) for name in declared if hasattr(holder, name)}
    for owner in reversed(kind.__mro__[:-1]):
        for name, value in vars(owner).items():
            if name.startswith("_") or name in declared:
                continue
            if not _is_method(value):
                found[name] = value
            elif inspect.ismemberdescriptor(value) and holder is not kind:
                with contextlib.suppress(AttributeError):  # A slot may be empty.
                    found[name] = value.__get__(holder)
            elif isinstance(value, property):
                for private in (f"_{name}", f"_{owner.__name__}__{name}"):
                    if private in own:
                        found[name] = own[private]
    found |= {name: value for name, value in own.items() if not str(name).startswith("_")}
    if is_a(holder, "torch.nn", "Module"):
        found = {name: value for name, value in found.items() if name in own.keys() - {"training"}}
        found |= dict(holder.named_buffers())
    if not found and hasattr(type(holder), "to_dict"):
        return list(holder.to_dict().items())
    return list({**({} if declared else served(holder)), **found}.items())


def _declared(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    names = [field.name for field in getattr(kind, "__attrs_attrs__", ())]
    return names or list(getattr(kind, "__struct_fields__", ()))


def _computed(holder: Any, name: str) -> Any:
    """A pydantic model's computed field. It is asked of a copy, as it may cache its value."""
    try:
        return getattr(holder.model_copy(), name)
    except Exception:
        return UNREADABLE


def _class_settings(kind: type) -> list[tuple[Any, Any]]:
    """The attributes of a class that only groups settings, as one with no methods does."""
    members = (value for owner in kind.__mro__[:-1] for value in vars(owner).values())
    has_methods = any(inspect.isroutine(member) and _is_method(member) for member in members)
    return [] if has_methods else _attributes(kind)


def _flags(flags: Any) -> list[tuple[Any, Any]]:
    """The flags under their long names, parsed or not, without those that absl defines."""
    modules = flags.flags_by_module_dict().items()
    absls = {flag.name for name, own in modules if name.split(".")[0] == "absl" for flag in own}
    names = sorted({flags[name].name for name in flags} - absls)
    return [(name, flags[name].value) for name in names]


def _is_blank(holder: Any) -> bool:
    """Whether an object with no attributes is yet to be filled, and does not just hide them."""
    kind = holder if isinstance(holder, type) else type(holder)
    has_members = any(name[0] != "_" for owner in kind.__mro__ for name in vars(owner))
    is_empty = holder is kind or getattr(holder, "__dict__", None) == {}
    return is_empty and not has_members and not inspect.isroutine(holder)


def _is_method(member: Any) -> bool:
    """Whether a class's member is a method or a property, and not a value such as `act = relu`."""
    if inspect.isfunction(member):
        return member.__name__ != "<lambda>" and "." in member.__qualname__
    return hasattr(type(member), "__get__") and not isinstance(member, functools.partial)


def _is_data(value: Any) -> bool:
    """Whether it is what settings are for, or made from: a model, an optimizer or a dataset."""
    if is_a(value, "torch.nn", "Module"):  # One with no parts, such as a loss, is its settings.
        return any(True for parts in (value.children(), value.parameters()) for _ in parts)
    is_torchs = is_a(value, "torch.utils.data", "Dataset") or is_a(
        value, "torch.optim", "Optimizer"
    )
    is_keras = hasattr(type(value), "get_weights")
    return _is_array(value) or is_torchs or is_keras or isinstance(value, Iterator)


def _is_best_as_text(value: Any) -> bool:
    """Whether its `repr` says more than its attributes would, or hides a secret on purpose."""
    library = type(value).__module__.partition(".")[0]
    if library in sys.stdlib_module_names or library in ("numpy", "pandas"):
        return True
    return _has_repr(value) and (isinstance(value, Sized) or "***" in repr(value))


def _is_array(value: Any) -> bool:
    """Whether it is an array, a tensor or a frame, as a config with a `shape` is not."""
    kind = type(value)
    return hasattr(kind, "shape") and any(
        hasattr(kind, m) for m in ("__array__", "tolist", "toarray")
    )


def _is_function(value: Any) -> bool:
    is_wrapper = callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
    return inspect.isroutine(value) or isinstance(value, functools.partial) or is_wrapper


def size_of(value: Any) -> int:
    """How many values an array or a container holds, where asking for that is harmless."""
    if _is_array(value):
        return math.prod(value.shape)
    is_container = isinstance(value, Mapping | Set | MutableSequence | tuple | range)
    return len(value) if is_container else 0


def _name(thing: Any) -> str:
    module = getattr(thing, "__module__", None)
    name = getattr(thing, "__qualname__", None) or thing.__name__
    return name if module in (None, "builtins", "__main__", "__mp_main__") else f"{module}.{name}"


def _lambda_source(code: types.CodeType) -> str | None:
    if code.co_name != "<lambda>":
        return None
    found = {
        ast.unparse(node): node
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    }
    if len(found) > 1 and sys.version_info >= (3, 11):  # Several share the line.
        places = {(line, column) for line, _, column, end in code.co_positions() if end}
        found = {s: n for s, n in found.items() if (n.body.lineno, n.body.col_offset) in places}
    return next(iter(found)) if len(found) == 1 else None


def _has_repr(value: Any) -> bool:
    return any("__repr__" in vars(owner) for owner in type(value).__mro__[:-1])


def _text(value: Any) -> str:
    kind = type(value)
    if not _has_repr(value) or isinstance(value, Iterator):
        return f"<{_name(kind)}>"
    text: str = plain(_stable(repr(value)))
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... #{zlib.crc32(text.encode()):08x}"


def _stable(text: str) -> str:
    """The text without what changes between processes: addresses, and the order of sets."""
    text = _ADDRESS.sub("", text)
    return _SET_OF_TEXTS.sub(lambda found: ", ".join(sorted(found[0].split(", "))), text)


def _summary(value: Any) -> str:
    """The size of a large value. A checksum of a sample tells it from others of that size."""
    if isinstance(value, range):
        return repr(value)
    if not _is_array(value):
        return f"<{_name(type(value))} of length {len(value)}>"
    described = f"{_name(type(value))} of shape {tuple(value.shape)}"
    if not is_a(value, "torch.nn", "Parameter"):
        with contextlib.suppress(Exception):
            flat = value.flat if is_a(value, "numpy", "ndarray") else value.reshape(-1)
            sample = plain(flat[:: max(len(flat) // 1000, 1)])
            described += f" #{zlib.crc32(repr(sample).encode()):08x}"
    return f"<{described}>"


@functools.cache
def _warn_of(summary: str) -> None:
    logger.warning("Only this description is recorded: %s. log_artifact keeps values.", summary)


def _key(key: Any) -> str:
    is_stable = not (isinstance(key, Set) or _ADDRESS.search(str(key)))
    return _stable(str(key)) if is_stable else str(stored(key))


def _order(item: Any) -> tuple[bool, Any]:
    is_number = isinstance(item, int | float) and item == item
    return not is_number, item if is_number else str(item)

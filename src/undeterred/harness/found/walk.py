"""Walk through what a trial holds, within bounds, and set a watcher on all that can change."""

import collections
import ctypes
import functools
import inspect
import logging
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from undeterred.harness import arrays
from undeterred.harness.found import loaders, watchers
from undeterred.harness.found.generators import is_generator
from undeterred.harness.found.hooks import Hooks
from undeterred.harness.found.pickling import ATOMS, LONG

logger = logging.getLogger("undeterred.harness")

# From each root: the objects entered at most, and how many may be the items of sizeable containers.
_MOST_OBJECTS, _MOST_ITEMS, _SIZEABLE = 50_000, 5_000, 32
_CONTAINERS = (dict, list, set, collections.deque)
# These connect, display, or keep data that never changes. None holds a trial's state.
_CLOSED_PACKAGES = (
    *("undeterred", "determined", "wandb", "mlflow", "clearml", "comet_ml", "neptune"),
    *("tensorboard", "tensorboardX", "tqdm", "rich", "loguru", "matplotlib", "PIL"),
    *("h5py", "lmdb", "zarr", "pyarrow", "polars", "datasets", "fsspec", "tokenizers"),
    *("boto3", "botocore", "requests", "httpx", "urllib3", "sqlalchemy", "_pytest"),
    *("torch.utils.tensorboard", "torch.profiler", "torch.autograd", "torch.distributed"),
    *("torch.cuda.streams", "pandas"),
)
_OPEN_MODULES = ("argparse", "types", "collections", "undeterred.pytorch.samplers")
_OPEN_CLASSES = (
    "undeterred.pytorch._data.DataLoader",
    "undeterred.pytorch._parallel.ParallelModel",
)
_SAVED_WHOLE = ("itertools", "array", "pandas", "numpy.random")
# PyTorch's own bookkeeping, by the name of the class that keeps it.
_BOOKKEEPING = {
    "Module": (
        *("_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook", "_forward_hooks"),
        *("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks"),
        *("_forward_pre_hooks_with_kwargs", "_state_dict_hooks", "_state_dict_pre_hooks"),
        *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_compiled_call_impl"),
        "_initialize_hook",
        "_load_hook",
    ),
    "RNNBase": ("_flat_weights", "_flat_weight_refs"),
    "DataLoader": ("_iterator", "_IterableDataset_len_called"),
}
_NOT_OF_DDP = ("_modules", "require_forward_param_sync")

Views = Mapping[type, Callable[[Any], Any]]
Bookkeeping = Callable[[Any], Iterable[str]]


class Walk:
    """The objects reached so far, each under the first path that led to it, and their watchers."""

    def __init__(
        self,
        known: Iterable[Any] = (),
        declared: Iterable[Any] = (),
        opaque: tuple[type, ...] = (),
        excluded: Collection[str] = (),
        *,
        views: Views | None = None,
        bookkeeping: Bookkeeping | None = None,
        only_generators: bool = False,
    ) -> None:
        self._known = {id(thing): thing for thing in known}
        self._declared = {id(thing): thing for thing in declared}
        self._opaque = opaque
        self._excluded = [name.removeprefix("self.").rpartition(".") for name in excluded]
        self._views = views or {}
        self._bookkeeping = bookkeeping
        self._only_generators = only_generators
        self._replaced: dict[int, watchers.Replaced] = {}
        self._tuples: set[int] = set()
        self.objects: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.watchers: list[watchers.Watcher] = []

    def enter(self, path: str, root: Any, stop_at: Collection[int] = ()) -> bool:
        """Walk from a root, and return whether it leads to an object whose id is in `stop_at`.

        It goes breadth first, so that paths are short and a bound cuts off only what lies deep.
        """
        has_stopped = False
        self._items_left, objects_left = _MOST_ITEMS, _MOST_OBJECTS
        queue: collections.deque[tuple[str, Any, watchers.Holder | None]]
        queue = collections.deque([(path, root, None)])
        while queue:
            where, thing, holder = queue.popleft()
            if id(thing) in stop_at:
                has_stopped = True
            elif id(thing) not in self.paths and id(thing) not in self._replaced:
                if not (objects_left := objects_left - 1):
                    logger.warning("No state is looked for in %s or beyond: it is too deep.", where)
                    break
                try:
                    queue += [
                        each for each in self._visit(where, thing) if type(each[1]) not in ATOMS
                    ]
                except Exception as error:  # A proxy may claim to be anything, and raise anything.
                    logger.info("No state is looked for in %s: %r", plain(where), error)
            if holder is not None and id(thing) in self._replaced:
                self._replaced[id(thing)].holders.append(holder)
        return has_stopped

    def _visit(self, path: str, thing: Any) -> Iterator[tuple[str, Any, watchers.Holder | None]]:
        kind: type = type(thing)
        if issubclass(kind, tuple):
            if id(thing) not in self._tuples and self._has_room(thing):
                self._tuples.add(id(thing))
                yield from ((f"{path}[{n}]", item, None) for n, item in enumerate(thing))
            return
        if _is_saved_whole(thing) and id(thing) not in self._known:
            self._replaced[id(thing)] = watchers.Replaced(path, thing, self.paths)
            self.watchers.append(self._replaced[id(thing)])
            for name in loaders.PARTS if loaders.is_loader_iterator(thing) else ():
                yield f"{path}.{name}", getattr(thing, name), None
            return
        while path in self.objects:  # Two classes or functions may have one name.
            path += "'"
        self.objects[path], self.paths[id(thing)] = thing, path
        is_known = id(thing) in self._known
        if arrays.is_array(thing):
            if not self._only_generators:
                self.watchers.append(watchers.Array(path, thing, is_saved=is_known))
            if type(thing).__name__ == "Parameter":
                self.watchers.append(Hooks(path, thing, is_tensor=True))
        elif is_known or issubclass(kind, self._opaque):
            return
        elif view := next((make for k, make in self._views.items() if issubclass(kind, k)), None):
            self.watchers.append(watchers.Declared(path, view(thing), self.paths))
        elif value := _value_watcher(thing):
            self.watchers.append(value(path, thing, self.paths))
        elif issubclass(kind, type | types.FunctionType):
            yield from _named_by(thing)
        elif kind is types.MethodType:
            yield from ((f"{path}.{n}", getattr(thing, n), None) for n in ("__self__", "__func__"))
        elif kind is functools.partial:
            yield from (
                (f"{path}.{n}", getattr(thing, n), None) for n in ("func", "args", "keywords")
            )
        else:
            if issubclass(kind, _CONTAINERS):
                yield from self._visit_container(path, thing)
            if _is_open(kind):  # type: ignore[arg-type]
                yield from self._visit_object(path, thing)

    def _visit_container(self, path: str, thing: Any) -> Iterator[tuple[str, Any, watchers.Holder]]:
        base = next(kind for kind in _CONTAINERS if isinstance(thing, kind))
        is_entered = base.__len__(thing) <= LONG and self._has_room(
            list(dict.values(thing) if base is dict else base.__iter__(thing))
        )
        if self._only_generators and not is_entered:
            return
        holder: watchers.Holder
        if base is dict and is_entered:
            holder = watchers.Entries(path, thing)
        else:
            holder = items = watchers.Items(path, thing)
            if not is_entered:
                items.watch_rows()
        self.watchers.append(holder)
        for place, (key, child) in enumerate(holder.children() if is_entered else ()):
            is_plain = type(key) in ATOMS and not (type(key) is int and key in self.paths)
            name = repr(key) if is_plain else f"#{place}"
            yield f"{path}[{name}]", child, holder

    def _visit_object(self, path: str, thing: Any) -> Iterator[tuple[str, Any, Any]]:
        kind = type(thing)
        holder = watchers.Attributes(path, thing, self._left_out(path, thing))
        self.watchers.append(holder)
        yield from ((f"{path}.{name}", child, holder) for name, child in holder.children())
        # PyTorch's own state dicts hold nothing but what is found, and restored in place, anyway.
        is_torchs = _is_torchs(kind, "Module") or _is_in(str(kind.__module__), ["torch"])
        is_declared = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
        is_opaque = not is_torchs or _is_torchs(kind, "ScriptModule")
        if _is_torchs(kind, "Module"):
            self.watchers.append(Hooks(path, thing, is_tensor=False))
        if is_declared and is_opaque and id(thing) not in self._declared:
            self.watchers.append(watchers.Declared(path, thing, self.paths))
        yield f"{kind.__module__}:{kind.__qualname__}", kind, None

    def _left_out(self, path: str, thing: Any) -> frozenset[str]:
        kind: type = type(thing)
        names = _bookkeeping_of(kind)
        if _is_torchs(kind, "ScriptModule"):
            names = frozenset(vars(thing))
        if _is_torchs(kind, "DistributedDataParallel"):
            names = frozenset(vars(thing)).difference(_NOT_OF_DDP)
        if self._bookkeeping is not None:
            names = names.union(self._bookkeeping(thing))
        if not self._excluded:
            return names
        where = f".{plain(path)}"
        own = (n for owner, _, n in self._excluded if not owner or where.endswith(f".{owner}"))
        return names.union(own)

    def _has_room(self, items: Collection[Any]) -> bool:
        if len(items) > LONG:
            return False
        if len(items) > _SIZEABLE:
            count = sum(type(item) not in ATOMS for item in items) * _weight(next(iter(items)))
            if count > self._items_left:
                return False
            self._items_left -= count
        return True


def _weight(item: Any, depth: int = 4) -> int:
    """About how many objects a record is made of, judging by the first of each list in it."""
    if depth and type(item) is dict and len(item) <= _SIZEABLE:
        return 1 + sum(_weight(v, depth - 1) for v in item.values() if type(v) not in ATOMS)
    if depth and type(item) in (list, tuple) and item and type(item[0]) not in ATOMS:
        return 1 + len(item) * _weight(item[0], depth - 1)
    return 1


def plain(path: str) -> str:
    """A path as a user would write it, without the dicts in which a model keeps its parts."""
    for registry in ("_modules", "_parameters", "_buffers"):
        pieces = path.split(f".{registry}['")
        path = ".".join([pieces[0], *(piece.replace("']", "", 1) for piece in pieces[1:])])
    return path


def generators_in(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The random generators that these objects hold, by path."""
    walk = Walk(only_generators=True)
    for name, root in roots.items():
        walk.enter(name, root)
    return {w.path: w.target for w in walk.watchers if isinstance(w, watchers.Generator)}


def _value_watcher(thing: Any) -> type[watchers.Value] | None:
    kind = type(thing)
    if is_generator(thing):
        return watchers.Generator
    if kind.__module__ == "multiprocessing.sharedctypes" and hasattr(kind, "get_obj"):
        return watchers.SharedMemory
    if issubclass(kind, ctypes.Array | ctypes._SimpleCData) and "_wrapper" in vars(thing):  # noqa: SLF001
        return watchers.SharedMemory
    is_variable = all(hasattr(kind, name) for name in ("assign", "assign_add", "numpy"))
    return watchers.Variable if is_variable else None


def _is_saved_whole(thing: Any) -> bool:
    """Whether an object changes out of sight of its attributes, as an iterator or a table does."""
    kind = type(thing)
    if is_generator(thing) or issubclass(kind, type):
        return False
    module = str(kind.__module__)
    is_iterator = hasattr(kind, "__next__") and module.startswith(("builtins", "torch.utils.data"))
    return is_iterator or kind is bytearray or _is_in(module, _SAVED_WHOLE)


@functools.lru_cache(maxsize=4096)
def _is_open(kind: type) -> bool:
    """Whether the instances of a class are entered. Those of a user's own class always are."""
    module = str(kind.__module__)
    if not (kind.__dictoffset__ or watchers.slots_of(kind)) or kind is types.ModuleType:
        return False
    if module in _OPEN_MODULES or f"{module}.{kind.__qualname__}" in _OPEN_CLASSES:
        return True
    if is_users(kind):
        return True
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    is_tokenizer = any(base.__name__ == "PreTrainedTokenizerBase" for base in kind.__mro__)
    return not (is_standard or is_tokenizer or _is_in(module, _CLOSED_PACKAGES))


def _is_in(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def is_users(kind: type) -> bool:
    """Whether a class, or one that it derives from, is the user's own."""
    return any(_is_users_module(str(base.__module__)) for base in kind.__mro__)


def _is_users_module(module: str) -> bool:
    """Whether a module is the user's own and not installed. It may share a package's name."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:  # A notebook, a file that was loaded by its path, or something compiled.
        is_compiled = (
            module.startswith(("_", "pybind11")) or module.partition(".")[0] in sys.modules
        )
        return module == "__main__" or not is_compiled
    return not (file.startswith(_installed()) or _is_in(module, ("undeterred",)))


@functools.cache
def _installed() -> tuple[str, ...]:
    layers = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    return sysconfig.get_path("stdlib"), site.getusersitepackages(), *layers


def _is_torchs(kind: type, name: str) -> bool:
    return any(b.__name__ == name and b.__module__.startswith("torch.") for b in kind.__mro__)


@functools.lru_cache(maxsize=4096)
def _bookkeeping_of(kind: type) -> frozenset[str]:
    names = {name for base, kept in _BOOKKEEPING.items() if _is_torchs(kind, base) for name in kept}
    return frozenset(names)


def _named_by(code: Any) -> Iterator[tuple[str, Any, None]]:
    """What a user's class or function reaches by name, past any attribute.

    That is any random generator, and the objects that it closes over, such as the trial. Other
    variables are left alone, as they may belong to a script that outlives the trial.
    """
    if not (is_users(code) if isinstance(code, type) else _is_users_module(str(code.__module__))):
        return
    spaces: dict[str, Mapping[str, Any]] = {}
    functions = [code]
    if isinstance(code, type):
        bases = [base for base in code.__mro__ if is_users(base)]
        spaces = {base.__qualname__: vars(base) for base in bases}
        members = (member for base in bases for member in vars(base).values())
        functions = [getattr(m, "__func__", m) for m in members if inspect.isroutine(m)]
    for function in filter(inspect.isfunction, functions):
        spaces[str(function.__module__)] = function.__globals__
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            value = _contents(cell)
            if is_generator(value) or is_users(type(value)):
                yield f"{function.__qualname__}:{name}", value, None
    for space, values in spaces.items():
        yield from ((f"{space}:{n}", v, None) for n, v in list(values.items()) if is_generator(v))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable is not set yet.
        return None

"""Route the draws of `random`, NumPy and PyTorch through `Pins` while a trial is being built.

scikit-learn, pandas and Hugging Face Datasets draw from NumPy. A generator that the user has seeded
is left alone, and so is everything once `end` has been called.
"""

# The global generators and the callers' frames have no public names.
# ruff: noqa: SLF001

import contextlib
import copy
import functools
import math
import os
import pickle
import pkgutil
import random
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from undeterred.harness.pins import Pins, derive, is_library, is_library_file, is_ours, own_frames
from undeterred.journal.spec import managed_spec
from undeterred.tracking.patching import Guard, Patch, once_imported

# Fewer random numbers than this are likelier to be a parameter than a mask over samples.
_FEWEST_SAMPLES = 16
# `torch.seed` and `Generator.seed` cannot be watched, but their seeds have 64 bits.
_SMALLEST_ENTROPY = 2**48
_USES_TRAINER = re.compile(rb"\A(?=.*\bpytorch\.init\()(?=.*\bTrainer\()", re.DOTALL)
_INHERITED = object()

# Each takes a function's arguments, and gives the number of samples that its draw is over: 0 for a
# single number, and None for a draw that is no split.
_Measure = Callable[..., int | None]


def _measured(measure: _Measure, args: Any, kwargs: Any) -> int | None:
    try:
        return measure(*args, **kwargs)
    except Exception:  # Arguments that are wrong, or symbolic, are for the library to judge.
        return None


def _population(x: Any = None, *_: Any, **named: Any) -> int | None:
    x = next((named[name] for name in ("a", "population", "seq", "n") if name in named), x)
    if isinstance(x, str):  # Letters for a name, which must differ between trials.
        return None
    return (int(x) if isinstance(x, int | np.integer) else _length(x)) or None


def _length(x: Any) -> int:
    return len(x) if isinstance(x, Sized) and getattr(x, "ndim", None) != 0 else 0


def _vector(size: Any = None, *_: Any, **__: Any) -> int | None:
    shape = () if size is None else tuple(size) if isinstance(size, tuple | list) else (size,)
    if math.prod(shape) == 1:
        return 0
    return int(shape[0]) if len(shape) == 1 and shape[0] >= _FEWEST_SAMPLES else None


def _dimensions(*shape: Any, size: Any = None, **_: Any) -> int | None:
    return _vector(shape[0] if len(shape) == 1 else shape or size)


def _integers(low: Any = 0, high: Any = 0, size: Any = None, *_: Any, **__: Any) -> int | None:
    return _vector(size)


def _uniform(low: Any = 0, high: Any = 1, size: Any = None) -> int | None:
    is_unit = np.isscalar(low) and np.isscalar(high) and (low, high) == (0, 1)
    return _vector(size) if is_unit else None  # Weights are drawn from other ranges.


def _choice(a: Any = None, size: Any = None, *_: Any, **__: Any) -> int | None:
    return _population(a) and (0 if size is None else _population(a))


def _torch_integers(*bounds_and_size: Any, size: Any = None, **_: Any) -> int | None:
    return _vector(bounds_and_size[-1] if size is None else size)


def _torch_chances(input: Any, *_: Any, **__: Any) -> int | None:
    return (_vector(tuple(input.shape)) or None) if input.device.type == "cpu" else None


_PYTHON: dict[str, _Measure] = {
    **dict.fromkeys(("shuffle", "sample", "choices"), _population),
    **dict.fromkeys(("random", "randint", "randrange"), lambda *_, **__: 0),
    "uniform": lambda a, b: _uniform(a, b),
    "choice": lambda seq: _choice(seq),
}
_NUMPY: dict[str, _Measure] = {
    **dict.fromkeys(("permutation", "shuffle"), _population),
    **dict.fromkeys(("random", "random_sample"), _vector),
    **dict.fromkeys(("randint", "integers", "binomial"), _integers),
    "rand": _dimensions,
    "uniform": _uniform,
    "choice": _choice,
}
_TORCH: dict[str, _Measure] = {
    "randperm": _population,
    "rand": _dimensions,
    "randint": _torch_integers,
    "bernoulli": _torch_chances,
    "multinomial": _torch_chances,
}

_RandomState, _default_rng = np.random.RandomState, np.random.default_rng
_PYTHON_GLOBAL, _NUMPY_GLOBAL = vars(random)["_inst"], np.random.mtrand._rand
# By the class of generator, a method that draws a float and is never replaced.
_PROBES: dict[type, Callable[[Any], Any]] = {
    random.Random: random.Random.random,
    _RandomState: _RandomState.random_sample,
    np.random.Generator: np.random.Generator.random,
}
_current: "_Pinning | None" = None


def begin(split_seed: int, trial_seed: int) -> None:
    """Start pinning in this thread, unless it has begun. Global generators count as unseeded."""
    global _current
    if _current is None:
        _current = _Pinning(Pins(split_seed, trial_seed))


def begin_for_script(path: str) -> bool:
    """Start pinning if this file is an experiment's script, and will call `pytorch.init` itself.

    So its draws are pinned before that call too. Any other script would never end the pinning.
    """
    spec = managed_spec() if _current is None and Path(path).is_file() else None
    if spec is None or spec.split_seed is None or not _USES_TRAINER.search(Path(path).read_bytes()):
        return False
    begin(spec.split_seed, spec.seed)
    return True


def end() -> Pins | None:
    """Stop pinning, and return its record, if it had begun."""
    global _current
    pinning, _current = _current, None
    return None if pinning is None else pinning.close()


def seed_for_import() -> None:
    """Seed the global generators, so that what importing a trial draws is alike in each attempt."""
    assert _current is not None
    _current.seed_globals(derive(_current.pins.trial_seed, "import"))


@contextlib.contextmanager
def rebuilding(split_seed: int, trial_seed: int) -> Iterator[Callable[[], None]]:
    """Draw as a trial did when it was built, and leave the caller's generators as they were.

    Call the function that this gives between importing the trial and building it.
    """
    global _current
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        outer = _current  # A trial may load a teacher while it is being built itself.
        pinning = _current = _Pinning(Pins(split_seed, trial_seed))
        try:
            seed_for_import()
            yield functools.partial(pinning.seed_globals, trial_seed)
        finally:
            pinning.close()
            _current = outer


def _active() -> "_Pinning | None":
    return _current if _current is not None and _current.pins.is_active else None


def _stop_in_child() -> None:
    """Workers would count their draws apart, and so repeat one another's."""
    if _current is not None:
        _current.pins.close()


os.register_at_fork(after_in_child=_stop_in_child)


class _Call(NamedTuple):
    """A call of the method `name` of a generator of class `kind`. `function` makes it unwatched."""

    kind: type
    generator: Any
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType

    @property
    def first_argument(self) -> Any:
        return next(iter((*self.args, *self.kwargs.values())), None)

    def as_asked(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def probe(self) -> float:
        if isinstance(self.generator, random.SystemRandom):  # It has no state to draw from.
            return self.generator.random()
        return float(_PROBES[self.kind](self.generator))


class _Pinning:
    """The replacements that are in place, and which generators have an arbitrary seed."""

    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        # NumPy's generators take no weak references.
        self._offsets = {id(each): (each, 0) for each in (_PYTHON_GLOBAL, _NUMPY_GLOBAL)}
        self._offsets_of_states: dict[int, int] = {}
        self._own: dict[tuple[type, bool], Any] = {}
        self._torch_seed: int | None = None
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(_replaced())
        self._undo.enter_context(once_imported("torch", Guard("splits"), self._watch_torch))

    def close(self) -> Pins:
        self.pins.close()
        self._undo.close()
        return self.pins

    def seed_globals(self, seed: int) -> None:
        self.pins.note_given(seed)
        random.seed(seed)
        np.random.seed(seed)
        self._torch_seed = seed
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)

    def offset_of(self, generator: Any) -> int | None:
        """The offset of a generator's seed, if that is arbitrary."""
        return self._offsets.get(id(generator), (None, None))[1]

    def mark(self, generator: Any, offset: int | None) -> None:
        if offset is None:
            self._offsets.pop(id(generator), None)
        else:
            self._offsets[id(generator)] = (generator, offset)
            self.pins.note_rewind()

    def draw(self, call: _Call) -> Any:
        offset = 0 if _deals_by_system(call) else self.offset_of(call.generator)
        if offset is None:
            return call.as_asked()
        measures = _PYTHON if call.kind is random.Random else _NUMPY
        size = _measured(measures[call.name], call.args, call.kwargs)
        library = _stream(call.kind.__name__, offset)
        seed = (
            self.pins.seed_for(library, call.name, size, call.caller, call.probe) if size else None
        )
        if seed is not None:
            own = self._own_generator(call.kind, seed, for_scalars=False)
        elif size == 0 and self.pins.pins_scalar(call.caller, call.args):
            seed = self.pins.scalar_seed(library, call.probe())
            own = self._own_generator(call.kind, seed, for_scalars=True)
        else:
            result = call.as_asked()
            if size == 0:
                self.pins.note_arbitrary(result, offset)
            return result
        return getattr(own, call.name)(*call.args, **call.kwargs)

    def seed(self, call: _Call) -> Any:
        seed, caller = call.first_argument, call.caller
        if caller.f_code is random.Random.__init__.__code__:
            caller = caller.f_back or caller
        if is_ours(caller) and call.generator not in (_PYTHON_GLOBAL, _NUMPY_GLOBAL):
            return call.as_asked()  # Its seed is none that the user chose.
        self.mark(call.generator, self.pins.offset_of(seed))
        if seed is None and (instead := self.pins.instead_of_entropy(caller)) is not None:
            return call.function(instead)
        return call.as_asked()

    def get_state(self, call: _Call) -> Any:
        if (offset := self.offset_of(call.generator)) is None:
            return call.as_asked()
        # Hugging Face Datasets takes its seeds from the global generator's state.
        if str(call.caller.f_globals.get("__name__")).startswith("datasets."):
            library = _stream("datasets", offset)
            seed = self.pins.seed_for(library, "shuffle", 0, call.caller, call.probe)
            return call.as_asked() if seed is None else _RandomState(seed).get_state()
        self.pins.note_rewind()
        state = call.as_asked()
        self._offsets_of_states[hash(pickle.dumps(state))] = offset
        return state

    def set_state(self, call: _Call) -> Any:
        state = hash(pickle.dumps(call.first_argument))
        self.mark(call.generator, self._offsets_of_states.get(state))
        return call.as_asked()

    def _own_generator(self, kind: type, seed: int | None, *, for_scalars: bool) -> Any:
        """With no seed, it goes on from its last draw. Reseeding one is faster than making one."""
        key = (kind, for_scalars)
        if key not in self._own or (seed is not None and kind is np.random.Generator):
            make = _default_rng if kind is np.random.Generator else kind
            self._own[key] = make(self.pins.split_seed if seed is None else seed)
        elif seed is not None:
            self._own[key].seed(seed)
        return self._own[key]

    def _watch_torch(self, torch: Any) -> list[Patch]:
        """Watch PyTorch by a function mode, as its compilers need its functions left in place."""
        if self._torch_seed is not None:
            torch.default_generator.manual_seed(self._torch_seed)
        measures = {getattr(torch, name): measure for name, measure in _TORCH.items()}
        pinning = self

        class PinnedDraws(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(
                self, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                kwargs = kwargs or {}
                is_draw = function in measures and "out" not in kwargs
                # What needs a gradient is a weight.
                is_draw = is_draw and not kwargs.get("requires_grad")
                if not is_draw or _is_transforming(torch) or _active() is not pinning:
                    return function(*args, **kwargs)
                size = _measured(measures[function], args, kwargs)
                draw = functools.partial(function, *args, **kwargs)
                return _draw_in_torch(torch, pinning.pins, draw, size, sys._getframe(1))

        return [PinnedDraws()]


def _stream(library: str, offset: int) -> str:
    return f"{library}{offset:+}" if offset else library


def _is_transforming(torch: Any) -> bool:
    """Whether a draw is being compiled, traced or vectorised, and so is part of a computation."""
    is_captured = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return bool(is_captured or torch._C._are_functorch_transforms_active())


def _is_torch_entropy(seed: int, caller: FrameType) -> bool:
    """A seed of that size may also be the user's, where their code calls only `manual_seed`."""
    if seed < _SMALLEST_ENTROPY:
        return False
    names = {name for frame in own_frames(caller) for name in frame.f_code.co_names}
    return "seed" in names or "manual_seed" not in names


def _deals_by_system(call: _Call) -> bool:
    """Whether the user's code orders samples with `SystemRandom`. Secrets are left to it."""
    if not isinstance(call.generator, random.SystemRandom) or is_library(call.caller.f_code):
        return False
    items = call.first_argument
    is_many = call.name in ("shuffle", "sample") and _length(items) >= _FEWEST_SAMPLES
    # Letters or words may be those of a password.
    return is_many and isinstance(items, list | range) and not isinstance(items[0], str)


def _draw_in_torch(
    torch: Any, pins: Pins, draw: "functools.partial[Any]", size: int | None, caller: FrameType
) -> Any:
    generator = draw.keywords.get("generator") or torch.default_generator
    seed = generator.initial_seed()
    if size is None:
        return draw()
    if (offset := 0 if _is_torch_entropy(seed, caller) else pins.offset_of(seed)) is None:
        return draw()
    if size == 0 and not pins.pins_scalar(caller, draw.args):
        result = draw()
        if not result.is_meta:
            pins.note_arbitrary(result.item(), offset)
        return result

    def probe() -> float:
        where = {"dtype": torch.float64, "device": generator.device}
        return float(torch.rand((), generator=generator, **where))

    name = draw.func.__name__
    if (pinned := pins.seed_for(_stream("torch", offset), name, size, caller, probe)) is None:
        return draw()
    own = torch.Generator().manual_seed(pinned)
    if _TORCH[name] is _torch_chances:  # It draws where its input is.
        return draw(generator=own)
    drawn = draw(generator=own, device="cpu")
    return drawn.to(draw.keywords.get("device") or torch.get_default_device())


_HANDLERS: dict[str, Callable[[_Pinning, _Call], Any]] = {
    **dict.fromkeys((*_PYTHON, *_NUMPY), _Pinning.draw),
    **dict.fromkeys(("getstate", "get_state"), _Pinning.get_state),
    **dict.fromkeys(("setstate", "set_state"), _Pinning.set_state),
    "seed": _Pinning.seed,
}


def _watched_methods(kind: type) -> dict[str, Any]:
    def watched(name: str, method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (pinning := _active()) is None:
                return method(self, *args, **kwargs)
            bound = functools.partial(method, self)
            call = _Call(kind, self, name, bound, args, kwargs, sys._getframe(1))
            return _HANDLERS[name](pinning, call)

        return wrapper

    return {name: watched(name, getattr(kind, name)) for name in _HANDLERS if hasattr(kind, name)}


class _Watched:
    """Stands in for a module's function, and may be kept by the user's code for good.

    A Python function would not do: in a class it would take `self`, which a bound method or a
    builtin does not, and it could not be pickled for a worker once the original is back.
    """

    def __init__(
        self, module: ModuleType, name: str, handle: Callable[..., Any], function: Any = None
    ) -> None:
        """`handle` takes the pinning, the function, its arguments and the caller's frame."""
        self._path, self._handle = f"{module.__name__}:{name}", handle
        self._function = function or getattr(module, name)
        functools.update_wrapper(self, self._function, updated=())
        self.__module__, self.__name__ = module.__name__, name
        if hasattr(self._function, "__self__"):
            self.__self__ = self._function.__self__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (pinning := _active()) is None:
            return self._function(*args, **kwargs)
        return self._handle(pinning, self._function, args, kwargs, sys._getframe(1))

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)

    @property
    def _numba_type_(self) -> Any:
        """Numba knows the original, and not this, if it compiled something before the pinning."""
        registry = sys.modules.get("numba.core.registry")
        return registry and registry.cpu_target.typing_context._get_global_type(self._function)


def _watched_functions(module: ModuleType, kind: type, generator: Any) -> dict[str, Any]:
    def handle(name: str, pinning: _Pinning, *call: Any) -> Any:
        return _HANDLERS[name](pinning, _Call(kind, generator, name, *call))

    return {
        name: _Watched(module, name, functools.partial(handle, name), getattr(generator, name))
        for name in _HANDLERS
        if hasattr(module, name) and hasattr(generator, name)
    }


def _watched_class(kind: type) -> Any:
    """NumPy's classes cannot be changed. Instances of this subclass pickle as the class itself."""

    def deep_copy(self: Any, memo: Any) -> Any:
        twin = type(self)(
            copy.deepcopy(getattr(self, "bit_generator", None) or self._bit_generator)
        )
        if (pinning := _active()) is not None:
            pinning.mark(twin, pinning.offset_of(self))
        return twin

    return type(kind.__name__, (kind,), {**_watched_methods(kind), "__deepcopy__": deep_copy})


_WATCHED_CLASSES: dict[type, Any] = {
    kind: _watched_class(kind) for kind in (_RandomState, np.random.Generator)
}


def _new_generator(kind: type, seed: Any, caller: FrameType) -> Any:
    """One with a seed of the user's is NumPy's own, and is never looked at again."""
    make: Any = _default_rng if kind is np.random.Generator else kind
    if (pinning := _active()) is None or (offset := pinning.pins.offset_of(seed)) is None:
        return make(seed)
    seed = pinning.pins.instead_of_entropy(caller) if seed is None else seed
    generator = _WATCHED_CLASSES[kind](np.random.PCG64(seed) if make is _default_rng else seed)
    pinning.mark(generator, offset)
    return generator


def _new_default_rng(_: _Pinning, make: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
    seed = next(iter((*args, *kwargs.values())), None)
    return _new_generator(np.random.Generator, seed, caller)


class _StandIn(type):
    """The class of the class that stands in for `RandomState`, in calls and in `isinstance`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _RandomStateStandIn:
            return super().__call__(*args, **kwargs)
        seed = next(iter((*args, *kwargs.values())), None)
        return _new_generator(_RandomState, seed, sys._getframe(1))

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return (_RandomState if cls is _RandomStateStandIn else cls) in other.__mro__


_RandomStateStandIn = _StandIn("RandomState", (_RandomState,), {"__module__": "numpy.random"})
_GLOBAL_METHODS = _watched_functions(np.random, _RandomState, _NUMPY_GLOBAL)


class _GlobalStandIn(np.random.RandomState):
    """Forwards to NumPy's global generator, which scikit-learn takes from `mtrand._rand`."""

    def __getattribute__(self, name: str) -> Any:
        return _GLOBAL_METHODS.get(name) or getattr(_NUMPY_GLOBAL, name)


def _draw_entropy(pinning: _Pinning, source: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
    """Its numbers count as arbitrary if they become seeds."""
    drawn = source(*args, **kwargs)
    pinning.pins.note_entropy(caller)
    is_bytes = isinstance(drawn, bytes)
    orders: Any = ("big", "little")
    for number in [int.from_bytes(drawn[:17], o) for o in orders] if is_bytes else [drawn]:
        pinning.pins.note_arbitrary(number)
    return drawn


def _entropy_for_numpy(bits: int) -> int:
    """For a bit generator that the user's code makes itself, as in `Generator(PCG64())`."""
    if (pinning := _active()) is None or is_library((caller := sys._getframe(1)).f_code):
        return secrets.randbits(bits)
    seed = pinning.pins.seed_for(
        "entropy", "randbits", bits, caller, lambda: secrets.randbits(bits)
    )
    return secrets.randbits(bits) if seed is None else seed


_REPLACEMENTS: dict[Any, dict[str, Any]] = {
    random: {
        **_watched_functions(random, random.Random, _PYTHON_GLOBAL),
        "_urandom": _Watched(random, "_urandom", _draw_entropy),
    },
    random.Random: _watched_methods(random.Random),
    np.random: {
        **_GLOBAL_METHODS,
        "default_rng": _Watched(np.random, "default_rng", _new_default_rng),
        "RandomState": _RandomStateStandIn,
    },
    np.random.mtrand: {"_rand": _GlobalStandIn(_NUMPY_GLOBAL._bit_generator)},
    np.random.bit_generator: {"randbits": _entropy_for_numpy},
    os: {"urandom": _Watched(os, "urandom", _draw_entropy)},
    secrets: {name: _Watched(secrets, name, _draw_entropy) for name in ("randbits", "randbelow")},
}


@contextlib.contextmanager
def _replaced() -> Iterator[None]:
    """Replace in the libraries, and in the user's modules that have imported a function by name."""
    swaps = [
        (owner, name, vars(owner).get(name, _INHERITED), new)
        for owner, replacements in _REPLACEMENTS.items()
        for name, new in replacements.items()
    ]
    for owner, name, _, new in swaps:
        setattr(owner, name, new)
    functions = [(old, new) for owner, _, old, new in swaps if owner is not random.Random]
    _rebind({id(old): new for old, new in functions})
    try:
        yield
    finally:
        # Numba knows the functions that it compiles by identity, from when it first saw them.
        if "numba" not in sys.modules:
            for owner, name, old, _ in swaps:
                delattr(owner, name) if old is _INHERITED else setattr(owner, name, old)
            _rebind({id(new): old for old, new in functions})


def _rebind(by_id: Mapping[int, Any]) -> None:
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        if (path := names.get("__file__")) and not is_library_file(path):
            names.update({name: by_id[id(v)] for name, v in names.items() if id(v) in by_id})

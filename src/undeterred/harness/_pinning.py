"""Route the draws of `random`, NumPy and PyTorch through `Pins` while a trial is being built.

scikit-learn, pandas and Hugging Face Datasets draw from NumPy. A generator that the user has seeded
is left alone, and so is everything once `end` has been called.
"""

import contextlib
import copy
import functools
import math
import os
import pickle
import random
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from undeterred.harness._pins import Pins, derive, is_library, is_library_file
from undeterred.store.spec import managed_spec
from undeterred.tracking.capture._patching import Guard, Patch, once_imported

# Fewer random numbers than this are likelier to be a parameter than a mask over samples.
_FEWEST_SAMPLES = 16
# `torch.seed` and `Generator.seed` cannot be watched, but their seeds have 64 bits.
_SMALLEST_ENTROPY = 2**48
_USES_TRAINER = re.compile(rb"\A(?=.*\bpytorch\.init\()(?=.*\bTrainer\()", re.DOTALL)
_INHERITED = object()

# Each takes a function's arguments, and gives the number of samples that its draw is over: 0 for a
# single number, and None for a draw that is no split.
_Measure = Callable[..., int | None]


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
        self._arbitrary = {id(each): each for each in (_PYTHON_GLOBAL, _NUMPY_GLOBAL)}
        self._arbitrary_states: set[int] = set()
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
        self.pins.note_arbitrary(seed)
        random.seed(seed)
        np.random.seed(seed)
        self._torch_seed = seed
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)

    def is_arbitrary(self, generator: Any) -> bool:
        return id(generator) in self._arbitrary

    def mark(self, generator: Any, is_arbitrary: bool) -> None:
        if is_arbitrary:
            self._arbitrary[id(generator)] = generator
            self.pins.note_rewind()
        else:
            self._arbitrary.pop(id(generator), None)

    def draw(self, call: _Call) -> Any:
        if not (self.is_arbitrary(call.generator) or _deals_by_system(call)):
            return call.as_asked()
        measures = _PYTHON if call.kind is random.Random else _NUMPY
        size, library = measures[call.name](*call.args, **call.kwargs), call.kind.__name__
        seed = (
            self.pins.seed_for(library, call.name, size, call.caller, call.probe) if size else None
        )
        if seed is not None:
            own = self._own_generator(call.kind, seed, for_scalars=False)
        elif size == 0 and self.pins.pins_scalar(call.caller):
            seed = self.pins.scalar_seed(library, call.probe())
            own = self._own_generator(call.kind, seed, for_scalars=True)
        else:
            result = call.as_asked()
            if size == 0:
                self.pins.note_arbitrary(result)
            return result
        return getattr(own, call.name)(*call.args, **call.kwargs)

    def seed(self, call: _Call) -> Any:
        seed, caller = call.first_argument, call.caller
        self.mark(call.generator, self.pins.is_arbitrary(seed))
        if caller.f_code is random.Random.__init__.__code__:
            caller = caller.f_back or caller
        if seed is None and (instead := self.pins.instead_of_entropy(caller)) is not None:
            return call.function(instead)
        return call.as_asked()

    def get_state(self, call: _Call) -> Any:
        if not self.is_arbitrary(call.generator):
            return call.as_asked()
        # Hugging Face Datasets takes its seeds from the global generator's state.
        if str(call.caller.f_globals.get("__name__")).startswith("datasets."):
            seed = self.pins.seed_for("datasets", "shuffle", 0, call.caller, call.probe)
            return call.as_asked() if seed is None else _RandomState(seed).get_state()
        self.pins.note_rewind()
        state = call.as_asked()
        self._arbitrary_states.add(hash(pickle.dumps(state)))
        return state

    def set_state(self, call: _Call) -> Any:
        self.mark(call.generator, hash(pickle.dumps(call.first_argument)) in self._arbitrary_states)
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
        """A function mode leaves PyTorch's functions in place, as its compilers require."""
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
                if not is_draw or torch.compiler.is_compiling() or _active() is not pinning:
                    return function(*args, **kwargs)
                size = measures[function](*args, **kwargs)
                draw = functools.partial(function, *args, **kwargs)
                return _draw_in_torch(torch, pinning.pins, draw, size, sys._getframe(1))

        return [PinnedDraws()]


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
    if size is None or not (seed >= _SMALLEST_ENTROPY or pins.is_arbitrary(seed)):
        return draw()
    if size == 0 and not pins.pins_scalar(caller):
        result = draw()
        if not result.is_meta:
            pins.note_arbitrary(result.item())
        return result

    def probe() -> float:
        where = {"dtype": torch.float64, "device": generator.device}
        return float(torch.rand((), generator=generator, **where))

    if (pinned := pins.seed_for("torch", draw.func.__name__, size, caller, probe)) is None:
        return draw()
    drawn = draw(generator=torch.Generator().manual_seed(pinned), device="cpu")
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


def _watched_functions(owner: Any, kind: type, generator: Any) -> dict[str, Any]:
    def watched(name: str, function: Any) -> Any:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (pinning := _active()) is None:
                return function(*args, **kwargs)
            call = _Call(kind, generator, name, function, args, kwargs, sys._getframe(1))
            return _HANDLERS[name](pinning, call)

        return wrapper

    return {name: watched(name, getattr(owner, name)) for name in _HANDLERS if hasattr(owner, name)}


def _watched_class(kind: type) -> Any:
    """NumPy's classes cannot be changed. Instances of this subclass pickle as the class itself."""

    def deep_copy(self: Any, memo: Any) -> Any:
        twin = type(self)(
            copy.deepcopy(getattr(self, "bit_generator", None) or self._bit_generator)
        )
        if (pinning := _active()) is not None:
            pinning.mark(twin, pinning.is_arbitrary(self))
        return twin

    return type(kind.__name__, (kind,), {**_watched_methods(kind), "__deepcopy__": deep_copy})


_WATCHED_CLASSES: dict[type, Any] = {
    kind: _watched_class(kind) for kind in (_RandomState, np.random.Generator)
}


def _new_generator(kind: type, seed: Any, caller: FrameType) -> Any:
    """One with a seed of the user's is NumPy's own, and is never looked at again."""
    make: Any = _default_rng if kind is np.random.Generator else kind
    if (pinning := _active()) is None or not pinning.pins.is_arbitrary(seed):
        return make(seed)
    seed = pinning.pins.instead_of_entropy(caller) if seed is None else seed
    generator = _WATCHED_CLASSES[kind](np.random.PCG64(seed) if make is _default_rng else seed)
    pinning.mark(generator, True)
    return generator


@functools.wraps(_default_rng)
def _watched_default_rng(seed: Any = None) -> Any:
    return _new_generator(np.random.Generator, seed, sys._getframe(1))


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


_RandomStateStandIn = _StandIn("RandomState", (_RandomState,), {})
_GLOBAL_METHODS = _watched_functions(_NUMPY_GLOBAL, _RandomState, _NUMPY_GLOBAL)


class _GlobalStandIn(np.random.RandomState):
    """Forwards to NumPy's global generator, which scikit-learn takes from `mtrand._rand`."""

    def __getattribute__(self, name: str) -> Any:
        return _GLOBAL_METHODS.get(name) or getattr(_NUMPY_GLOBAL, name)


def _noting(source: Any) -> Any:
    """A source of entropy, whose numbers count as arbitrary if they become seeds."""

    @functools.wraps(source)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        drawn = source(*args, **kwargs)
        if (pinning := _active()) is not None:
            pinning.pins.note_entropy(sys._getframe(1))
            is_bytes = isinstance(drawn, bytes)
            orders: Any = ("big", "little")
            for number in [int.from_bytes(drawn[:17], o) for o in orders] if is_bytes else [drawn]:
                pinning.pins.note_arbitrary(number)
        return drawn

    return wrapper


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
        "_urandom": _noting(vars(random)["_urandom"]),
    },
    random.Random: _watched_methods(random.Random),
    np.random: {
        **_watched_functions(np.random, _RandomState, _NUMPY_GLOBAL),
        "default_rng": _watched_default_rng,
        "RandomState": _RandomStateStandIn,
    },
    np.random.mtrand: {"_rand": _GlobalStandIn(_NUMPY_GLOBAL._bit_generator)},
    np.random.bit_generator: {"randbits": _entropy_for_numpy},
    os: {"urandom": _noting(os.urandom)},
    secrets: {name: _noting(getattr(secrets, name)) for name in ("randbits", "randbelow")},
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
        if isinstance(owner, ModuleType) and callable(new):  # Pickle finds it by these.
            new.__module__, new.__qualname__ = owner.__name__, name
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

"""Decide which random draws may be a data split, and give those seeds of the experiment's own.

A pinned draw's seed depends on the function, on the number of samples, and on how many such draws
came before. It does not depend on the generator's state, so a model that was built first, at a
searched size, changes nothing. `_pinning` brings the libraries' draws here.
"""

import collections
import dis
import functools
import hashlib
import itertools
import linecache
import numbers
import os
import re
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

SPLITTER = "split"  # Stands for the draws of any of these functions.
_SPLITTERS = frozenset({"random_split", "train_test_split"})
_BUILDERS = frozenset({"build_training_data_loader", "build_validation_data_loader"})
_FOR_EACH = frozenset({"sorted", "sort", "filter", "map", "apply"})
_MODEL_CLASSES = frozenset({("torch", "Module"), ("keras", "Layer"), ("keras", "Initializer")})
_SETS_A_WEIGHT = re.compile(r"Parameter\(|\.copy_\(|\.(bias|weight)\.data\b")
_INSTALLED = "-packages" + os.sep
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
# A loop may draw millions of single numbers. Past this many they come from one stream, unrecorded.
_SCALARS_REMEMBERED = 1024
# A smaller number that was drawn may well equal a seed that the user typed.
_SMALLEST_DRAWN_SEED = 257
# So may one of very many below this, so only the last few of those count.
LARGEST_TYPED_SEED = 2**20
_SMALL_NUMBERS_REMEMBERED = 8
_LARGEST_OFFSET = 2**12
_LOWEST_PORT, _BOUND_OF_A_SEED = 1024, 10**9
_CLOCK_UNITS = (1, 10**3, 10**6, 10**9)


def derive(*parts: object) -> int:
    """A 31-bit seed, which every library accepts, that depends on its parts alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "big") >> 1


class Pins:
    """The pinned draws of one process, while it builds a trial.

    `functions` names those that had a draw pinned, and `chosen` holds the seeds that the user gave.
    Any other seed is *arbitrary*: the trial's own, the clock, or a number that came from entropy or
    from a generator with an arbitrary seed. One that is the trial's plus a rank, say, has that as
    its *offset*, and draws at different offsets stay different.
    """

    def __init__(self, split_seed: int, trial_seed: int) -> None:
        self.split_seed = split_seed
        self.functions: set[str] = set()
        self.entropy_draws = 0
        self.chosen: set[int] = set()
        self.trial_seed = trial_seed
        self._thread: int | None = threading.get_ident()
        self._offsets = {trial_seed: 0}
        self._small: collections.deque[tuple[int, int]] = collections.deque(
            maxlen=_SMALL_NUMBERS_REMEMBERED
        )
        self._seeds: dict[tuple[str, int, float], int] = {}
        self._counts: collections.Counter[tuple[str, int, str, str]] = collections.Counter()
        self._scalars_left = _SCALARS_REMEMBERED
        self._unseeded = itertools.count()
        self._is_of_a_model: dict[CodeType, bool] = {}
        self._last_scalar: tuple[FrameType | None, int, bool] = (None, 0, False)

    @property
    def is_active(self) -> bool:
        return self._thread == threading.get_ident()

    def close(self) -> None:
        self._thread = None
        self._seeds.clear()
        self._last_scalar = (None, 0, False)

    def offset_of(self, seed: Any) -> int | None:
        """The offset of an arbitrary seed, and None for a seed that the user chose."""
        if isinstance(seed, float):
            return 0 if _is_clock(seed) else None
        if not isinstance(seed, numbers.Integral):
            return 0 if seed is None else None
        number = int(seed)
        offset = number - self.trial_seed
        if number in self._offsets:
            return self._offsets[number]
        if number in (small := dict(self._small)):
            return self._offsets.setdefault(number, small[number])
        if _is_clock(number):
            return 0
        if number > LARGEST_TYPED_SEED and abs(offset) <= _LARGEST_OFFSET:
            return offset
        if len(self.chosen) < _SCALARS_REMEMBERED:
            self.chosen.add(number)
        return None

    def note_arbitrary(self, number: Any, offset: int = 0) -> None:
        if not isinstance(number, numbers.Integral) or int(number) < _SMALLEST_DRAWN_SEED:
            return
        if int(number) > LARGEST_TYPED_SEED:
            self._offsets[int(number)] = offset
        else:
            self._small.append((int(number), offset))

    def note_given(self, seed: int) -> int:
        """Note a seed that we give a generator. It is arbitrary, whatever its size."""
        self._offsets[seed] = 0
        return seed

    def note_entropy(self, caller: FrameType) -> None:
        """Count a draw from the operating system that the user's code asked for. None is pinned."""
        outside = (f for f in _outwards(caller) if not _is_standard(f.f_code.co_filename))
        self.entropy_draws += any(not is_library(f.f_code) for f in itertools.islice(outside, 1))

    def note_rewind(self) -> None:
        """A generator was seeded, or its state was taken, so what it draws next may come twice."""
        self._scalars_left = _SCALARS_REMEMBERED

    def instead_of_entropy(self, caller: FrameType) -> int | None:
        """A seed for a generator that the user's code leaves unseeded, the same in each attempt."""
        if is_library(caller.f_code):
            return None
        rank = os.environ.get("RANK", "0")
        return self.note_given(derive(self.trial_seed, rank, next(self._unseeded)))

    def seed_for(
        self, library: str, function: str, size: int, caller: FrameType, probe: Callable[[], float]
    ) -> int | None:
        """The seed for a draw over `size` samples, or None if that draw is no split.

        `probe` draws from the generator that was asked. Code that rewinds it, to shuffle inputs
        and labels alike, gets the same probe again, and so the same seed.
        """
        scope = self._scope(caller)
        if scope is None:
            return None
        return self._seed(library, SPLITTER if scope else function, size, scope, probe())

    def pins_scalar(self, caller: FrameType, arguments: Sequence[Any]) -> bool:
        """Whether a single number is drawn for each sample, and is not a seed, port or name."""
        bounds = [each for each in arguments[:2] if isinstance(each, int)]
        is_port = len(bounds) == 2 and bounds[0] >= _LOWEST_PORT
        if is_port or any(bound >= _BOUND_OF_A_SEED for bound in bounds):
            return False
        frame, place, answer = self._last_scalar
        if frame is not caller or place != caller.f_lasti:
            own = () if is_library(caller.f_code) else own_frames(caller)
            answer = any(f.f_lasti in _loop_bodies(f.f_code) for f in own)
            answer = answer or _is_called_for_each(caller)
            answer = answer and self._scope(caller) is not None
            self._last_scalar = (caller, caller.f_lasti, answer)
        return answer

    def scalar_seed(self, library: str, probe: float) -> int | None:
        """The seed for a pinned single number, or None to go on from the one before."""
        if (library, 0, probe) in self._seeds:
            self._scalars_left = 0  # A repeat must leave the record where the first run did.
        elif self._scalars_left:
            self._scalars_left -= 1
        else:
            return None
        return self._seed(library, "scalar", 0, "", probe)

    def _seed(self, library: str, function: str, size: int, scope: str, probe: float) -> int:
        self.functions.add(function)
        if (library, size, probe) not in self._seeds:
            self._counts[library, size, function, scope] += 1
            number = self._counts[library, size, function, scope]
            seed = derive(self.split_seed, library, function, size, number)
            self._seeds[library, size, probe] = seed
        return self._seeds[library, size, probe]

    def _scope(self, caller: FrameType) -> str | None:
        """What a splitting function's draw is counted within, and "" for any other draw.

        It is None for a draw of ours, or of a model's weights. Each loader builder counts apart,
        so that if both make the split, to take one side each, they make the same one.
        """
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        if is_ours(caller) or _SETS_A_WEIGHT.search(line):
            return None
        is_split = False
        for frame in itertools.takewhile(lambda f: not is_ours(f), _outwards(caller)):
            name = frame.f_code.co_name
            is_split |= name in _SPLITTERS
            if name in _BUILDERS:
                return name if is_split else ""
            if not is_split and self._is_in_a_model(frame):
                return None
        return SPLITTER if is_split else ""

    def _is_in_a_model(self, frame: FrameType) -> bool:
        code = frame.f_code
        if (answer := self._is_of_a_model.get(code)) is None:
            kind = type(frame.f_locals.get("self") if "self" in code.co_varnames[:1] else None)
            bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
            answer = bool(bases & _MODEL_CLASSES) and not hasattr(kind, "trial_controller_class")
            self._is_of_a_model[code] = answer
        return answer


def own_frames(caller: FrameType | None) -> Iterator[FrameType]:
    """The user's frames nearest to a call, from where it enters a library."""
    frames = itertools.dropwhile(lambda f: is_library(f.f_code), _outwards(caller))
    return itertools.takewhile(lambda f: not is_library(f.f_code), frames)


def _is_called_for_each(caller: FrameType) -> bool:
    """Whether it is a lambda of the user's that serves as the key of a sort, say."""
    if caller.f_code.co_name != "<lambda>" or is_library(caller.f_code):
        return False
    outer = itertools.islice(own_frames(caller.f_back), 1)
    return any(_FOR_EACH.intersection(frame.f_code.co_names) for frame in outer)


def _is_clock(seed: float) -> bool:
    return any(abs(seed // unit - int(time.time())) < 600 for unit in _CLOCK_UNITS)


def is_library(code: CodeType) -> bool:
    return is_library_file(code.co_filename)


@functools.cache
def is_library_file(path: str) -> bool:
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep  # noqa: PTH120
    return _INSTALLED in path or path.startswith((*_LIBRARY_FOLDERS, ours))


def _is_standard(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) and _INSTALLED not in path


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("undeterred.")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(256)
def _loop_bodies(code: CodeType) -> frozenset[int]:
    """The bytecode offsets that lie within a `for` statement or a comprehension."""
    loops = (each for each in dis.get_instructions(code) if each.opname == "FOR_ITER")
    return frozenset(offset for loop in loops for offset in range(loop.offset, loop.argval))

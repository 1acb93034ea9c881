"""Look at the code that has called us: what it holds, and what it will use once we return."""

import argparse
import dis
import gc
import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

_OURS = (f"{Path(__file__).parent.parent}/", str(Path(traceback.__file__).with_name("contextlib")))
_VARIABLE_KINDS = ("FAST", "NAME", "GLOBAL", "DEREF")
_ENDS_A_STATEMENT = ("STORE_", "POP_TOP")
# Code that uses one of these can reach a variable without naming it.
_INDIRECT = frozenset(("locals", "globals", "eval", "exec"))
_MERE_WRAPPERS = (dict, list, tuple, argparse.Namespace)
_MOST_WRAPPERS = 4


class _Load(NamedTuple):
    """A use of a variable. It has a `key` if it only takes that part, as `a.lr` or `a["lr"]` do."""

    offset: int
    key: str | None


def namespaces() -> list[argparse.Namespace]:
    """The parsed arguments that callers hold, from the outermost scope in."""
    # Not `isinstance`, which would wake a lazy proxy by asking for its class.
    parsed = (v for _, v in variables() if issubclass(type(v), argparse.Namespace))
    return list({id(v): v for v in parsed}.values())


def variables() -> list[tuple[str, Any]]:
    """The names and values that callers hold, from the outermost scope in."""
    scopes = [*map(_variables, _frames()), dict(vars(sys.modules["__main__"]))]
    return [item for scope in reversed(scopes) for item in scope.items()]


def keys_to_come(name: str, value: Any) -> set[str | None]:
    """What the script goes on to take of a variable that has this value. None is all of it.

    That is nothing if code that is yet to run assigns to the variable.
    """
    keys: set[str | None] = set()
    for frame in (frame for frame in _frames() if not _is_ours(frame)):
        if _variables(frame).get(name) is not value:
            continue
        rest = {frame.f_code: frame.f_lasti}
        if _is_the_scripts_top(frame):
            rest = {c: at for c, at in _code_to_come().items() if name not in _locals_of(c)}
        if not any(_assigns(code, name, after) for code, after in rest.items()):
            keys.update(u.key for c, at in rest.items() for u in _loads(c, {name}) if u.offset > at)
    return keys


def will_look_up(key: str) -> bool:
    """Whether the script goes on to look this key up in any variable, as `config["lr"]` does."""
    for code, after in _code_to_come().items():
        rest = _instructions_after(code, after)
        for one, two, three in zip(rest, rest[1:], rest[2:], strict=False):
            is_item = _loaded_by(one) and three.opname == "BINARY_SUBSCR"
            if (
                two.opname == "LOAD_CONST"
                and two.argval == key
                and (is_item or one.argval == "get")
            ):
                return True
    return False


def has_taken(thing: Any, key: str) -> bool:
    """Whether the calling code has taken this key of an object already."""
    names = {name for name, value in variables() if value is thing}
    return any(
        load.key == key and load.offset <= frame.f_lasti
        for frame in _frames()
        if not _is_ours(frame)
        for load in _loads(frame.f_code, names)
    )


def will_use(things: list[Any], key: str = "", other_keys: Collection[str] = ()) -> bool:
    """Whether the calling script may read a key of these objects again. In doubt, it may.

    It cannot if only its own variables refer to them, and no code that is yet to run loads those.
    Nor can it if it has read the key already, and from here on takes only `other_keys`.
    """
    frames = _frames()
    followed = {id(things), *map(id, things), id(vars(sys.modules["__main__"]))}
    followed |= {id(v) for f in frames if _is_ours(f) for v in _variables(f).values()}
    # Kept, so that no id is used again. As tuples, they are the very arguments of the call below.
    levels = [tuple(things)]
    followed.add(id(levels[0]))
    for _ in range(_MOST_WRAPPERS):
        if _loads_later(frames, set(map(id, levels[-1])), key, other_keys):
            return True
        referrers = gc.get_referrers(*levels[-1]) + _owners_of_attributes(levels[-1])
        levels.append(tuple(r for r in referrers if not (id(r) in followed or _is_a_frame(r))))
        followed |= {id(levels[-1]), *map(id, levels[-1])}
        del referrers
        if not levels[-1]:
            return False
        if any(type(referrer) not in _MERE_WRAPPERS for referrer in levels[-1]):
            break
    return True


def will_use_result() -> bool:
    """Whether the calling script does anything with what we return."""
    frames = _frames()
    caller = next(frame for frame in frames if not _is_ours(frame))
    following = next(i for i in dis.get_instructions(caller.f_code) if i.offset > caller.f_lasti)
    if following.opname == "STORE_FAST":
        return _frame_loads(caller, {following.argval})
    if following.opname in ("STORE_NAME", "STORE_GLOBAL") and _is_in_the_script(caller):
        return _script_loads(frames, {following.argval})
    return following.opname != "POP_TOP"


def _code_to_come() -> dict[CodeType, int]:
    """The rest of each calling frame, and the script's functions that this names, by offset."""
    frames = [frame for frame in _frames() if not _is_ours(frame)]
    frames = [f for f in frames if f.f_globals is frames[0].f_globals or _is_in_the_script(f)]
    named: defaultdict[str, list[CodeType]] = defaultdict(list)
    for frame in frames:
        for code in _functions_in(frame.f_code):
            # A class is made once, and naming it leads to its methods.
            is_class = not code.co_flags & inspect.CO_OPTIMIZED
            named[code.co_name] += _functions_in(code) if is_class else [code]
    rest = {frame.f_code: frame.f_lasti for frame in frames}
    unread = [*rest]
    while unread:
        code = unread.pop()
        for instruction in _instructions_after(code, rest[code]):
            used = instruction.argval
            is_a_name = "LOAD" in instruction.opname and isinstance(used, str)
            reached = named.get(used, []) if is_a_name else []
            for function in [used] if isinstance(used, CodeType) else reached:
                if function not in rest:
                    rest[function] = -1
                    unread.append(function)
    return rest


def _instructions_after(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [i for i in dis.get_instructions(code) if i.offset > offset]


def _locals_of(code: CodeType) -> tuple[str, ...]:
    return *code.co_varnames, *code.co_cellvars, *code.co_freevars


def _assigns(code: CodeType, name: str, after: int) -> bool:
    stores = (i for i in _instructions_after(code, after) if i.opname.startswith("STORE"))
    return any(
        name in (i.argval if isinstance(i.argval, tuple) else (i.argval,))
        for i in stores
        if i.opname != "STORE_ATTR"
    )


def _owners_of_attributes(things: tuple[Any, ...]) -> list[Any]:
    """The objects whose `vars` these are. From Python 3.13 they refer only to its values."""
    ids = {id(thing) for thing in things if type(thing) is dict}
    samples = [next(iter(thing.values())) for thing in things if id(thing) in ids and thing]
    if sys.version_info < (3, 13) or not samples:
        return []
    instances = [r for r in gc.get_referrers(*samples) if type(r).__dictoffset__ < 0]
    return [r for r in instances if id(object.__getattribute__(r, "__dict__")) in ids]


def _loads_later(
    frames: list[FrameType], ids: Collection[int], key: str, other_keys: Collection[str]
) -> bool:
    names = {
        frame: {name for name, value in _variables(frame).items() if id(value) in ids}
        for frame in frames
        if not (_is_ours(frame) or _is_the_scripts_top(frame))
    }
    script = {
        name for name, value in vars(sys.modules["__main__"]).copy().items() if id(value) in ids
    }
    has_read = any(
        load.key == key and load.offset <= frame.f_lasti
        for frame in frames
        for load in _loads(frame.f_code, names.get(frame, set()) | _among(frame, script))
    )
    unrelated = other_keys if has_read else ()
    return _script_loads(frames, script, unrelated) or any(
        _frame_loads(frame, own, unrelated) for frame, own in names.items()
    )


def _among(frame: FrameType, script_names: set[str]) -> set[str]:
    return script_names if _is_in_the_script(frame) else set()


def _script_loads(
    frames: list[FrameType], names: set[str], unrelated: Collection[str] = ()
) -> bool:
    """Whether the main script will load one of its global variables, but for `unrelated` keys."""
    running = [frame for frame in frames if _is_in_the_script(frame)]
    if not names or not running or not _is_the_scripts_top(running[-1]):
        return bool(names)
    is_passed = True
    for frame in (frame for frame in frames if not _is_ours(frame)):
        if frame in running and _frame_loads(frame, names, unrelated, is_passed):
            return True
        is_passed = any(inspect.getargs(frame.f_code))
    others = set(_functions_in(running[-1].f_code)) - {frame.f_code for frame in running}
    using = (code for code in others if names.intersection(code.co_names))
    return any(load.key not in unrelated for code in using for load in _loads(code, names))


def _frame_loads(
    frame: FrameType, names: set[str], unrelated: Collection[str] = (), is_passed: bool = True
) -> bool:
    """Whether a frame loads a variable after its current call, or holds it for an outer one.

    `is_passed` says that the current call may have taken it as an argument.
    """
    if not names or _INDIRECT.intersection(frame.f_code.co_names):
        return bool(names)
    ends = (i for i in dis.get_instructions(frame.f_code) if i.opname.startswith(_ENDS_A_STATEMENT))
    start = max((end.offset for end in ends if end.offset < frame.f_lasti), default=0)
    loads = [load for load in _loads(frame.f_code, names) if load.offset >= start]
    held = sum(load.offset <= frame.f_lasti and load.key is None for load in loads)
    return held > is_passed or any(
        load.offset > frame.f_lasti and load.key not in unrelated for load in loads
    )


def _loads(code: CodeType, names: set[str]) -> Iterator[_Load]:
    instructions = list(dis.get_instructions(code)) if names else []
    for index, instruction in enumerate(instructions):
        loaded = _loaded_by(instruction)
        for place, name in enumerate(loaded, 1):
            if name in names:
                following = instructions[index + 1 : index + 3] if place == len(loaded) else []
                yield _Load(instruction.offset, _key_taken_by(following))


def _key_taken_by(following: list[dis.Instruction]) -> str | None:
    match [instruction.opname for instruction in following]:
        case ["LOAD_ATTR", *_] | ["LOAD_CONST", "BINARY_SUBSCR"]:
            return str(following[0].argval)
    return None


def _loaded_by(instruction: dis.Instruction) -> tuple[str, ...]:
    """The variables that an instruction loads, of which from Python 3.13 there may be two."""
    name, argument = instruction.opname, instruction.argval
    if "LOAD" not in name or not any(kind in name for kind in _VARIABLE_KINDS):
        return ()
    if not isinstance(argument, tuple):
        return (argument,)
    return argument[1:] if name.startswith("STORE") else argument


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _functions_in(constant)


def _frames() -> list[FrameType]:
    """The calling frames from the innermost out, without this module's."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in frames if frame.f_globals is not globals()]


def _variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function's frame keeps the copy that is made of its variables.

    That would keep a model alive after `del`, so it is emptied, unless `locals()` gave it out.
    """
    scope = frame.f_locals
    variables = dict(scope)
    is_a_copy = type(scope) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(scope) == 3:  # The frame's, ours and the call's.
        scope.clear()
    return variables


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def _is_in_the_script(frame: FrameType) -> bool:
    return frame.f_globals is vars(sys.modules["__main__"])


def _is_the_scripts_top(frame: FrameType) -> bool:
    return _is_in_the_script(frame) and frame.f_code.co_name == "<module>"


def _is_a_frame(thing: Any) -> bool:
    return type(thing) is FrameType or (type(thing) is GeneratorType and thing.gi_running)

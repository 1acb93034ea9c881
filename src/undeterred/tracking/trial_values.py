"""Hand a managed trial's hyperparameters to its script, and fail one that runs without them."""

import argparse
import contextlib
import copy
import functools
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException, StorageError
from undeterred.journal import notes
from undeterred.journal.jobs import ARGUMENTS
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import open_link
from undeterred.system.masking import Masker
from undeterred.tracking import callers, copies, exiting, macros, settings, slots
from undeterred.tracking.endings import ending

logger = logging.getLogger("undeterred")

# A note by which an attempt's processes tell each other that one of them has the values.
_HAS_VALUES = "has-hparams"
# These ways of reading the values leave no trace, so their text in the code has to do.
_UNSEEN_READ = re.compile(r"DET_HPARAMS|get_trial\(.*\)\.hparams|vars\(.*\.trial\)")
_READ = re.compile(r"(?<!self)\.hparams\b|\.get_parameter")
_REMEDY = (
    "Give `init(hparams=)` or `Task.connect` the object that the script goes on to read, before "
    "building anything from it, or read `run.hparams`, or pass the values as arguments, with "
    "${args} in the entrypoint."
)
_Keys = tuple[str, ...]


class TrialValues:
    """What has become of a trial's hyperparameters in this process. See `of`."""

    def __init__(self, spec: AttemptSpec) -> None:
        self._spec = spec
        self._entrypoint = spec.config.get("entrypoint") or ""
        # Each that the script is not known to have, with the evidence that it has another value.
        self._untaken: dict[_Keys, str | None] = dict.fromkeys(_leaves(spec.hparams))
        # Those that it goes on to use through an earlier copy, whatever its settings now say.
        self._stale: set[_Keys] = set()
        self._has_connected = self._has_refused = False
        self._watching: contextlib.ExitStack | None = None
        self._pid = os.getpid()
        # Whether the script has come as far as the search's metric.
        self.has_results = False

    def note_read(self) -> None:
        """Note that the script has looked the values up, and so answers for using them."""
        if self._untaken:
            self._untaken = {}
            notes.leave(_HAS_VALUES)

    def connect(
        self, holder: Any, section: str | None = None, *, via: Any = None, is_kept: bool = False
    ) -> None:
        """Write the values that differ into a script's settings.

        `via` is an object of ours through which it gave them. `is_kept` says that it is sure to
        see what is written.
        """
        self._has_connected = True
        for keys, slot, value in list(self._slots_in(holder, section)):
            name, before = ".".join(keys), slot.held
            if slot.holds(value) or self._was_derived(name, slot, value):
                self._take(keys)
            elif not (is_kept or _will_be_read(slot, via)):
                kind = type(holder).__name__
                self._doubt(keys, before, f"a {kind} from which it never reads that again")
            elif slot.put(copy.deepcopy(value)):
                _update_source(slot.key, before, value)
                # A script that was passed the value has derived its own from that.
                was_passed = macros.passes(self._entrypoint, name)
                if not was_passed and (place := copies.in_use(slot, before, self._script)):
                    self._stale.add(keys)
                    self._doubt(keys, before, f"{place}, which had it before `init`")
                self._take(keys)
            else:
                self._doubt(keys, before, f"a {type(slot.owners[-1]).__name__} that refuses it")

    def compare(self, hparams: Mapping[str, Any], section: str | None = None) -> None:
        """Take note of values that the script says it uses."""
        for keys, slot, value in list(self._slots_in(hparams, section)):
            if slot.holds(value) or self._was_derived(".".join(keys), slot, value):
                self._take(keys)
            else:
                self._doubt(keys, slot.held, None)

    def applied_to(self, hparams: Mapping[str, Any], section: str | None = None) -> dict[str, Any]:
        """A copy of some settings, with the trial's values in place of their own."""
        applied = copy.deepcopy(dict(hparams))
        for _, slot, value in list(self._slots_in(applied, section, is_new=False)):
            slot.put(copy.deepcopy(value))
        return applied

    def watch(self) -> None:
        """Have the script judged as it exits, since it may read the values at any time."""
        if self._untaken and not self._watching and os.getpid() == self._pid:
            self._watching = contextlib.ExitStack()
            self._watching.enter_context(exiting.watching(self._spec, self._at_exit))

    def complaint(self) -> str | None:
        """Why results would be listed under values that they were not computed with, if so."""
        found = [f"{'.'.join(keys)} {doubt}" for keys, doubt in self._untaken.items() if doubt]
        if self._has_connected:
            found += [f"{name} is not among the script's settings" for name in self._unclaimed()]
        elif self._watching:
            found += [
                f"{n} is set in the script" for n in self._unclaimed() if self._is_hard_coded(n)
            ]
        if not found or self._is_read_elsewhere():
            return None
        return f"The script does not use the trial's hyperparameters: {'; '.join(found)}. {_REMEDY}"

    @functools.cached_property
    def may_read_later(self) -> bool:
        """Whether the script has code that reads the values, which it may have yet to reach."""
        return _READ.search(self._script) is not None

    def refuse(self, complaint: str) -> InvalidExperimentException:
        """Record that the trial has failed for good, whatever the script makes of the error."""
        error = InvalidExperimentException(complaint)
        if not self._has_refused:
            self._has_refused = True
            with (
                contextlib.suppress(StorageError),
                contextlib.closing(open_link(self._spec)) as link,
            ):
                link.append(ending(error))
        return error

    def _at_exit(self, cause: BaseException | None) -> None:
        has_failed = cause is not None and not (isinstance(cause, SystemExit) and not cause.code)
        if has_failed or os.getpid() != self._pid:
            return
        if not self.has_results and (self._may_go_on() or self._spec.preemption_flag.exists()):
            return
        if complaint := self.complaint():
            self.refuse(complaint)
        elif (names := list(self._unclaimed(constants_too=True))) and not self._is_read_elsewhere():
            logger.warning("The script has not read %s. %s", ", ".join(names), _REMEDY)

    def _may_go_on(self) -> bool:
        """Whether another script may follow this one, as training follows preparing."""
        scripts = re.findall(r"[\w.-]+\.py\b", str(self._entrypoint))
        return scripts[-1:] != [Path(sys.argv[0]).name]

    def _unclaimed(self, *, constants_too: bool = False) -> Iterator[str]:
        """The names that the script has shown no sign of. A constant may be only a label."""
        space = {} if constants_too else self._spec.config.get("hyperparameters") or {}
        constants = tuple(f"{name}." for name in macros.constants(space))
        for keys, doubt in self._untaken.items():
            name = ".".join(keys)
            is_excused = f"{name}.".startswith(constants) or macros.passes(self._entrypoint, name)
            if not (doubt or is_excused):
                yield name

    def _is_read_elsewhere(self) -> bool:
        folder = os.environ.get(notes.FOLDER_VARIABLE)
        if (folder and Path(folder, _HAS_VALUES).exists()) or self._is_read_unseen:
            self._untaken = {}
        return not self._untaken

    @functools.cached_property
    def _is_read_unseen(self) -> bool:
        code = self._spec.trial_folder / "work"
        paths = (path for pattern in ("*.py", "*.sh") for path in code.rglob(pattern))
        return any(map(_UNSEEN_READ.search, chain([str(self._entrypoint)], map(_text_of, paths))))

    @functools.cached_property
    def _script(self) -> str:
        path = getattr(sys.modules["__main__"], "__file__", None)
        return _text_of(Path(path)) if path else ""

    def _is_hard_coded(self, name: str) -> bool:
        """Whether the script sets this name itself, as it would not a dummy for repeats."""
        last = re.split(r"[./]", name)[-1]
        assigned = rf"(?i)\b{re.escape(last)}\s*(:\s*\w+\s*)?=(?!=)"
        return len(last) > 1 and re.search(assigned, self._script) is not None

    def _was_derived(self, name: str, slot: slots.Slot, value: Any) -> bool:
        """Whether the script has made something else of an argument that a macro passed.

        A parser may make a class of a name, and a script may divide a batch among its ranks. But
        argparse's `type=bool` is simply wrong about `False`.
        """
        if not macros.passes(self._entrypoint, name):
            return False
        held, owner = slot.held, slot.owners[-1]
        if not (isinstance(held, int | float | type(None)) or type(held) is type(value)):
            return True
        is_parsed = any(owner is n or owner is vars(n) for n in callers.namespaces())
        is_an_option = macros.expand("args", {name: value})[0] in sys.argv
        return is_parsed and is_an_option and not isinstance(value, bool)

    def _take(self, keys: _Keys) -> None:
        if keys in self._stale:
            return
        if list(self._untaken) == [keys]:
            self.note_read()
        self._untaken.pop(keys, None)

    def _doubt(self, keys: _Keys, held: Any, where: str | None) -> None:
        if keys in self._untaken and not self._untaken[keys]:
            pair = settings.as_dict({keys[-1]: [_at(self._spec.hparams, keys), held]})
            value, other = Masker().value(pair)[keys[-1]]
            doubt = f"is {value!r}, but the script has {other!r}"
            self._untaken[keys] = f"{doubt}, in {where}" if where else doubt

    def _slots_in(
        self, holder: Any, section: str | None, *, is_new: bool = True
    ) -> Iterator[tuple[_Keys, slots.Slot, Any]]:
        """Each value that a holder has a place for. That may be a place for its whole section."""
        if isinstance(holder, argparse.Namespace) and section is None:
            section = ARGUMENTS
        for keys in _leaves(self._spec.hparams):
            # A section's `lr` is the trial's `lr` only while nothing else is.
            is_free = section in (None, ARGUMENTS) or (is_new and keys in self._untaken)
            for length in range(len(keys), 0, -1):
                paths = _paths(keys[:length], section, is_free)
                slot = next(filter(None, (slots.find(holder, path) for path in paths)), None)
                if slot is not None:
                    if length == len(keys) or not slot.is_section:
                        yield keys, slot, _at(self._spec.hparams, keys[:length])
                    break


_by_attempt: dict[str, TrialValues] = {}


def of(spec: AttemptSpec) -> TrialValues:
    """The `TrialValues` of a managed attempt, which a process may open several times."""
    if spec.uuid not in _by_attempt:
        _by_attempt[spec.uuid] = TrialValues(spec)
    return _by_attempt[spec.uuid]


def _paths(keys: _Keys, section: str | None, is_free: bool) -> list[list[str]]:
    """The ways to look a name up in a holder. ClearML writes `General/lr` and `Args/lr`."""
    path = [part for key in keys for part in re.split(r"[./]", key)]
    own = {None: ("General",), ARGUMENTS: (ARGUMENTS, "Args", "General")}.get(section, (section,))
    within = [path[1:]] if len(path) > 1 and path[0] in own else []
    return [list(keys), path, *within] if is_free else within


def _will_be_read(slot: slots.Slot, via: Any) -> bool:
    owners = slot.owners if via is None else [*slot.owners, via]
    return callers.will_use(owners, slot.key, slot.neighbours if len(owners) == 1 else ())


def _update_source(key: str, before: Any, value: Any) -> None:
    """A script that copied its arguments into a config may go on to read either."""
    for namespace in callers.namespaces():
        if key in vars(namespace) and vars(namespace)[key] is before:
            slots.Slot([namespace], key).put(copy.deepcopy(value))


def _leaves(section: Mapping[str, Any]) -> Iterator[_Keys]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from ((key, *keys) for keys in _leaves(value))
        else:
            yield (key,)


def _at(section: Any, keys: _Keys) -> Any:
    return _at(section[keys[0]], keys[1:]) if keys else section


def _text_of(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""

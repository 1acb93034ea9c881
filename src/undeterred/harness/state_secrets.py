"""Keep secrets out of the state that a checkpoint holds, and put them back when it is resumed.

A secret is saved as the places where the process found it, as in `********{data.api_key}`. The
process that resumes looks there, so it gets the present one if the secret has been replaced.
"""

import collections
import contextlib
import functools
import hashlib
import io
import logging
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.harness import arrays
from undeterred.journal.spec import managed_spec
from undeterred.system import secrets as vault
from undeterred.system.masking import MASK, Masker, secrets_in
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.harness")

_REFERENCE = re.compile(re.escape(MASK) + r"\{([^{}]+)\}")
# Such a password turns up in other text by chance, so it counts only as a whole, and in a setting.
_COMMON = re.compile(r".{,5}|[A-Za-z]{,12}|\d{,9}", re.DOTALL)
_ENTERED = (type, dict, set, frozenset, collections.deque, types.SimpleNamespace)

_given: dict[str, str] = {}


def note(hparams: Any, config: Any) -> None:
    """Take note of the secrets among the settings that a trial is given."""
    _given.update(_in_settings(hparams, config))


def hider() -> Callable[[str], str] | None:
    """Return a function that puts references in place of a text's secrets, if any are known."""
    places: dict[str, list[str]] = {}
    for place, secret in _known().items():
        if not (place.startswith("$") and _COMMON.fullmatch(secret)):
            places.setdefault(secret, []).append(place)
    if not places:
        return None
    pattern = re.compile(
        "|".join(
            rf"\A{re.escape(secret)}\Z" if _COMMON.fullmatch(secret) else re.escape(secret)
            for secret in sorted(places, key=len, reverse=True)
        )
    )
    return functools.partial(pattern.sub, lambda found: f"{MASK}{{{'|'.join(places[found[0]])}}}")


def restored(text: str, *, is_needed: bool = True) -> str:
    """Return a text with the secrets that it refers to. One that is not needed may stay masked."""

    def secret(reference: re.Match[str]) -> str:
        known, places = _known(), reference[1].split("|")
        if found := [known[place] for place in places if place in known]:
            return found[0]
        problem = f"The checkpoint's state held the secret in {places[0]}, which is not set now."
        if is_needed:
            raise InvalidExperimentException(f"{problem} Set it again.")
        logger.warning("%s It is %s there.", problem, MASK)
        return MASK

    return _REFERENCE.sub(secret, text)


def hidden(state: Any) -> Any:
    """Return any state with references in place of its secrets, for `revealed` to undo."""
    return _with_texts(state, hide) if (hide := hider()) else state


def revealed(state: Any, *, is_needed: bool) -> Any:
    return _with_texts(state, functools.partial(restored, is_needed=is_needed))


def masked(settings: Any) -> Any:
    """Return a settings object that no resume reads, with its secrets masked and its types kept."""
    named = settings if isinstance(settings, Mapping) else getattr(settings, "__dict__", None)
    own = secrets_in(plain(named, fallback=repr))
    masker = Masker(known=[*_known().values(), *own])
    return _with_texts(settings, lambda text: MASK if text in own else masker.text(text))


def _with_texts(state: Any, change: Callable[[str], str]) -> Any:
    """Copy an object, with every text in it changed. If none changes, it is not copied."""
    file = io.BytesIO()
    held: list[Any] = []
    texts: dict[int, str] = {}

    class Saver(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if type(thing) is str and (changed := change(thing)) != thing:
                texts[len(held)] = changed
            elif not _is_opaque(thing):
                return None
            held.append(thing)
            return len(held) - 1

    class Loader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return texts.get(index, held[index])

    # What cannot be pickled is for the checkpoint's writer to report.
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        Saver(file, pickle.HIGHEST_PROTOCOL).dump(state)
        if texts:
            return Loader(io.BytesIO(file.getvalue())).load()
    return state


def _is_opaque(thing: Any) -> bool:
    """Whether an object is passed on as it is: it holds no text, or has its own way to pickle."""
    kind: Any = type(thing)
    if kind in (list, tuple):
        return {*map(type, thing)} <= {int, float}
    has_own_way = kind.__reduce__ is not object.__reduce__ and not isinstance(thing, _ENTERED)
    return has_own_way or kind is bytes or arrays.is_array(thing)


def _known() -> dict[str, str]:
    """This process's secrets, by where they are."""
    return _given | _of_process(frozenset(os.environ.items()), tuple(sys.argv))


@functools.lru_cache(maxsize=1)
def _of_process(variables: frozenset[tuple[str, str]], argv: tuple[str, ...]) -> dict[str, str]:
    spec = managed_spec()
    found = _in_settings(spec.hparams, spec.config) if spec else {}
    for name, value in sorted(variables):
        if not name.startswith(("DET_", vault.VARIABLE)):  # They repeat the settings.
            found |= _numbered(f"${name}", secrets_in(value, name), value)
    found |= _numbered("the command line", secrets_in(argv), str(argv))
    for text in vault.of_this_process().texts:  # Those of its files have no name.
        found[f"the code's files ({hashlib.sha256(text.encode()).hexdigest()[:6]})"] = text
    return found


def _in_settings(hparams: Any, config: Mapping[str, Any] | None) -> dict[str, str]:
    sections = {key: (config or {}).get(key) for key in ("data", "callbacks")}
    settings = plain({"hyperparameters": hparams, **sections}, fallback=repr)
    texts = secrets_in(settings) | vault.of_this_process().texts
    by_key: dict[str, str] = {}
    for key, leaf in vault.leaves(settings) if texts else ():
        by_key[key] = f"{by_key.get(key, '')} {leaf}"
    found: dict[str, str] = {}
    for key, whole in by_key.items():
        found |= _numbered(re.sub(r"[{|}]", "_", key), {t for t in texts if t in whole}, whole)
    return found


def _numbered(place: str, texts: set[str], whole: str) -> dict[str, str]:
    """Name each of the secrets in one place, by the order in which they come there."""
    ordered = enumerate(sorted(texts, key=lambda text: (whole.find(text), text)), 1)
    return {f"{place} ({n})" if n > 1 else place: text for n, text in ordered}

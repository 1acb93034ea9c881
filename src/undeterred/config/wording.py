"""The phrases that every message about a config is made of."""

import difflib
import json
from collections.abc import Iterable

from undeterred.system.masking import Masker

KeyPath = tuple[str | int, ...]

_LONGEST_QUOTE = 60


def dotted(path: KeyPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def quoted(value: object) -> str:
    """Name a value that the user wrote. Collections are not shown, as they may hold secrets."""
    if value is None:
        return "an empty value"
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    shown = Masker({}).text(value) if isinstance(value, str) else value  # Before it is cut short.
    text = json.dumps(shown, ensure_ascii=False, default=repr)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def alternatives(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def nearest(word: object, candidates: Iterable[str]) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(str(word).casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def not_a_choice(value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    text = f"must be {alternatives(choices)}, not {quoted(value)}"
    guess = nearest(value, choices)
    return f"{text}; did you mean {guess}?" if guess else text

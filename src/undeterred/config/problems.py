"""Mistakes in a config: the phrases that describe them, and their way through Pydantic."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from undeterred.config.scalars import meaning_of
from undeterred.system.masking import Masker

KeyPath = tuple[str | int, ...]

_LONGEST_QUOTE = 60
_EXPECTATIONS = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "greater_than": "more than {gt:.15g}",
    "greater_than_equal": "at least {ge:.15g}",
    "less_than_equal": "at most {le:.15g}",
}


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


class Problem(NamedTuple):
    path: KeyPath
    text: str
    """Continues a sentence whose subject is the key."""


def as_error(problems: Iterable[Problem]) -> ValidationError:
    """Wrap problems in an error for a validator to raise. Pydantic adds the enclosing keys."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("problem", "{text}", {"text": text}), loc=path, input=None
        )
        for path, text in problems
    ]
    return ValidationError.from_exception_data("config", details)


def problems_in(error: ValidationError) -> list[Problem]:
    return [Problem(details["loc"], _explained(details)) for details in error.errors()]


def _explained(details: ErrorDetails) -> str:
    kind, value = details["type"], details["input"]
    context: Mapping[str, Any] = details.get("ctx", {})
    if kind == "missing":
        return "is required"
    if kind in ("too_short", "string_too_short"):
        return "must not be empty"
    if kind == "literal_error":
        return not_a_choice(value, re.findall(r"'(.*?)'", context["expected"]))
    if kind == "value_error":
        return str(context["error"])
    if kind == "string_type" and isinstance(value, int | float):
        return "must be text; put it in quotes"
    if kind not in _EXPECTATIONS:
        return details["msg"]
    text = f"must be {_EXPECTATIONS[kind].format(**context)}, not {quoted(value)}"
    wants_bare_word = kind in ("bool_type", "int_type", "float_type")
    if wants_bare_word and isinstance(value, str) and meaning_of(value) not in (value, None):
        return f"{text}; remove the quotes"
    return text

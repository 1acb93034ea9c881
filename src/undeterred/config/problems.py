"""Pydantic's errors in plain words, and the way back into an error that Pydantic passes on."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from undeterred.config.scalars import meaning_of
from undeterred.config.wording import KeyPath, not_a_choice, quoted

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


class Problem(NamedTuple):
    path: KeyPath
    text: str
    """Continues a sentence whose subject is the key."""


def as_error(problems: Iterable[Problem]) -> ValidationError:
    """Raised in a validator, this reaches the caller with the enclosing keys before each path."""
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

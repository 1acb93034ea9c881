"""The callbacks that a config names."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError

from undeterred.config.problems import Problem, as_error, problems_in, quoted
from undeterred.config.section import Section, Text
from undeterred.config.tree import Reading

_CLASS = r"^(\w+(\.\w+)*:)?\w+(\.\w+)*$"


def _check_class(written: str) -> str:
    if not re.fullmatch(_CLASS, written) or ("." in written and ":" not in written):
        raise ValueError("must be a stock callback's name, or be written as module:Class")
    return written


class CallbackEntry(Section):
    """A callback for the trial to build."""

    class_path: Annotated[str, AfterValidator(_check_class)] = Field(
        alias="class",
        description="A stock callback's name, or a callback of your own as module:Class.",
        json_schema_extra={"pattern": _CLASS},
    )
    args: dict[str, JsonValue] = Field(
        {}, repr=False, description="Keyword arguments for the class."
    )
    name: Text | None = Field(
        None, description="What a checkpoint keeps its state under. The class's name if absent."
    )


def _as_mapping(written: Any) -> Any:
    if isinstance(written, str):
        return {"class": _check_class(written)}
    if isinstance(written, dict) and len(written) == 1 and (key := str(*written))[:1].isupper():
        raise ValueError(f"must be written as {{class: {key}, args: ...}}")
    return written


def _require_distinct_names(entries: list[CallbackEntry]) -> list[CallbackEntry]:
    names = [entry.name for entry in entries]
    if repeats := [i for i, name in enumerate(names) if name and name in names[:i]]:
        raise as_error(
            Problem((i, "name"), f"is {quoted(names[i])}, as is an earlier callback's")
            for i in repeats
        )
    return entries


Callbacks = Annotated[
    list[
        Annotated[
            CallbackEntry,
            BeforeValidator(
                _as_mapping,
                json_schema_input_type=CallbackEntry | Annotated[str, Field(pattern=_CLASS)],
            ),
        ]
    ],
    AfterValidator(_require_distinct_names),
]


class _OnlyCallbacks(Section):
    callbacks: Callbacks


def callbacks_in(config: Mapping[str, Any]) -> Iterable[CallbackEntry]:
    """Check and return the callbacks of a plain script's config, which is otherwise unchecked."""
    try:
        return _OnlyCallbacks.model_validate({"callbacks": config["callbacks"]}).callbacks
    except ValidationError as error:
        reading = Reading()
        for path, text in problems_in(error):
            reading.report("config", path, text)
        raise reading.refusal() from None

"""The base of every config model, and the field types that they share."""

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic.fields import FieldInfo

from undeterred.config.problems import (
    Problem,
    alternatives,
    as_error,
    nearest,
    not_a_choice,
    problems_in,
    quoted,
)
from undeterred.config.scalars import YAML_1_1_BOOLEANS

UNKNOWN_KEY = "is not a known key"

_MOST_KEYS_LISTED = 8


class Ignored(enum.Enum):
    """Marks a field that is accepted but has no effect. The value is the reason given."""

    CONTAINER = "they only apply to containers or a Determined cluster"
    HOROVOD = "they only apply to Horovod, and trials use torch.distributed"
    OBSOLETE = "they are obsolete"


class Section(BaseModel):
    """A mapping in a config. Unknown keys are mistakes, and null stands for a key's default."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)

    retired_keys: ClassVar[Mapping[str, str]] = {}
    """What to write in place of keys that are no longer accepted."""

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        """A key differs from its field's name where Python reserves the word."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def _upgraded(cls, written: dict[str, Any]) -> dict[str, Any]:
        """Restate older forms in the present one."""
        return written

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterable[Problem]:
        """Check the rules that span keys.

        The values are still unchecked, so that a mistake in one key does not hide these.
        """
        return ()

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, written: Any, validate: Callable[[Any], Any]) -> Any:
        if not isinstance(written, dict):
            return validate(written)
        fields = cls.fields_by_key()
        known = {
            key: value
            for key, value in written.items()
            if key in fields and (value is not None or fields[key].is_required())
        }
        known = cls._upgraded(known)
        guesses = {key: nearest(key, fields) for key in written if key not in fields}
        problems = [Problem((key,), cls._unknown_key(key, guess)) for key, guess in guesses.items()]
        # A misspelt key is one mistake, not also the absence of the key that was meant.
        meant = {(guess,) for guess in guesses.values() if guess not in known}
        found = list(cls._conflicts(known))
        try:
            section = validate(known)
        except ValidationError as error:
            found += problems_in(error)
        problems += [problem for problem in found if problem.path not in meant]
        if problems:
            raise as_error(problems)
        return section

    @classmethod
    def _unknown_key(cls, key: str, guess: str | None) -> str:
        if key in cls.retired_keys:
            return f"is no longer supported; {cls.retired_keys[key]}"
        if guess:
            return f"{UNKNOWN_KEY}; did you mean {guess}?"
        if len(cls.model_fields) <= _MOST_KEYS_LISTED:
            return f"{UNKNOWN_KEY}; use {alternatives(cls.fields_by_key())}"
        return UNKNOWN_KEY


def read_variant(
    written: Any,
    tag: str,
    variants: Iterable[type[Section]],
    advice: Mapping[str, str],
    hint: str = "",
) -> Section:
    """Read a mapping as the one variant that its `tag` key names, so that no other complains.

    `advice` says what to write in place of names that are refused. `hint` ends the message about
    a name that resembles no variant.
    """
    by_name = {variant.model_fields[tag].default: variant for variant in variants}
    if isinstance(written, Section) and type(written) in by_name.values():
        return written
    names = [name for name in by_name if name is not None]
    if not isinstance(written, dict):
        raise ValueError(f"must be a mapping such as {{{tag}: {names[0]}}}, not {quoted(written)}")
    name = written.get(tag)
    if isinstance(name, str | None) and name in by_name:
        return by_name[name].model_validate(written)
    if name is None:
        misspelt = nearest(tag, written.keys() - {tag})
        if misspelt:
            raise as_error([Problem((misspelt,), f"{UNKNOWN_KEY}; did you mean {tag}?")])
        raise as_error([Problem((tag,), f"is required; use {alternatives(names)}")])
    if isinstance(name, str) and name in advice:
        raise as_error([Problem((tag,), f"{quoted(name)} is not supported; {advice[name]}")])
    guess = nearest(name, names)
    if guess is None:
        raise as_error([Problem((tag,), not_a_choice(name, names) + hint)])
    problems = [Problem((tag,), not_a_choice(name, names))]
    try:
        by_name[guess].model_validate({**written, tag: guess})
    except ValidationError as error:
        problems += problems_in(error)
    raise as_error(problems)


def either(shapes: str) -> WrapValidator:
    """Give a union one message, in place of a complaint from each of its members."""

    def read(written: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(written)
        except ValidationError:
            raise ValueError(f"must be {shapes}") from None

    return WrapValidator(read)


def _whole(written: Any) -> Any:
    return int(written) if isinstance(written, float) and written.is_integer() else written


def _boolean(written: Any) -> Any:
    return YAML_1_1_BOOLEANS.get(written, written) if isinstance(written, str) else written


WHOLE = BeforeValidator(_whole)
# YAML reads `1e4` as a float. Bounds come first, or they would be left out of the JSON Schema.
Integer = Annotated[int, WHOLE]
Count = Annotated[int, Field(ge=0), WHOLE]
PositiveCount = Annotated[int, Field(ge=1), WHOLE]
Text = Annotated[str, Field(min_length=1)]
Flag = Annotated[bool, BeforeValidator(_boolean)]

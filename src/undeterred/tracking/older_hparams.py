"""Give settings the form in which earlier releases stored them, for `resume=True` to compare.

Those kept an object as its `repr`, a named tuple as a list and a long integer as a float, and saw
only public attributes. This is a stored format, so it must not follow `settings`.
"""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Iterator, Mapping, MutableSequence
from typing import Any

import msgspec

from undeterred.journal import jobs
from undeterred.system import packing
from undeterred.system.extras import is_a
from undeterred.system.masking import Masker
from undeterred.tracking import callers, settings
from undeterred.tracking.values import plain

_MOST_VALUES = 10**6


def added_to(job: jobs.Job, holder: Any, section: str | None = None) -> jobs.Job:
    """The job, with both forms of each setting and parsed argument whose form has changed."""
    if job.given is None:
        return job
    holders = [(namespace, jobs.ARGUMENTS) for namespace in callers.namespaces()]
    forms = list(job.forms)
    for one, its_section in [(holder, section), *holders]:
        with contextlib.suppress(Exception):  # No earlier release can have recorded it either.
            forms += [pair for pair in _forms(one, its_section) if pair not in forms]
    return msgspec.structs.replace(job, forms=forms)


def _forms(holder: Any, section: str | None) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    present = Masker().value(settings.as_dict(holder))
    older = Masker().value({name: _older(value) for name, value in _fields(holder).items()})
    prefix = f"{section}." if section else ""
    for name in present | older:
        before, now = (
            jobs.settings_in({name: form[name]} if name in form else {}, prefix)
            for form in (older, present)
        )
        if before != now:
            yield before, now


def _fields(holder: Any) -> Mapping[str, Any]:
    if isinstance(holder, Mapping | tuple):
        return {str(key): value for key, value in settings.entries(holder) or ()}
    if dataclasses.is_dataclass(holder) and not isinstance(holder, type):
        return {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}
    owners = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
    return {
        name: value
        for owner in reversed(owners[:1] if hasattr(type(holder), "model_dump") else owners)
        for name, value in vars(owner).items()
        if name[0] != "_"
        if not isinstance(owner, type)
        or not (inspect.isroutine(value) or hasattr(type(value), "__get__"))
    }


def _older(value: Any) -> Any:
    is_section = (
        isinstance(value, Mapping | types.SimpleNamespace)
        or is_a(value, "argparse", "Namespace")
        or dataclasses.is_dataclass(type(value))
        or hasattr(type(value), "model_dump")
    )
    if is_section:
        return {name: _older(item) for name, item in _fields(value).items()}
    if settings.size_of(value) > _MOST_VALUES:
        return None
    if is_a(value, "omegaconf", "ListConfig"):  # Iterating over it would call its resolvers.
        return plain(value, repr)
    if isinstance(value, MutableSequence | tuple):
        return [_older(item) for item in value]
    return float(value) if packing.is_long(value) else plain(value, repr)

"""Record what argparse has parsed, and what it parses later."""

import argparse
import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from undeterred.journal import records
from undeterred.journal.jobs import ARGUMENTS, Stage
from undeterred.system.masking import Masker
from undeterred.tracking import callers, early_secrets, settings
from undeterred.tracking.patching import Guard, patched
from undeterred.tracking.recorder import Recorder

# Every other way to parse ends in one of these.
_PARSING_METHODS = ("parse_known_args", "parse_known_intermixed_args")


@contextlib.contextmanager
def watching(recorder: Recorder, wanted: Mapping[str, bool], masker: Masker) -> Iterator[None]:
    guard = Guard("arguments")
    recorded: dict[str, Any] = {}
    seen: set[str] = set()

    def record(namespace: object) -> None:
        if not (values := _chosen(namespace, wanted)):
            return
        # After a result, the same arguments are parsed for the script's next run.
        is_working = recorder.script_hparams and recorder.script_hparams.stage is Stage.WORKING
        if is_working and not seen.isdisjoint(values):
            return
        seen.update(values)
        if recorder.trial_values:  # The trial's hyperparameters are the searcher's.
            recorder.trial_values.compare(vars(namespace), ARGUMENTS)
            recorded.update(masker.value(values))
            recorder.append(records.Provenance({"arguments": recorded}))
        elif recorder.script_hparams:
            recorder.script_hparams.add({ARGUMENTS: masker.value(values)})

    if recorder.trial_values:  # A plain script's have been learnt before its run began.
        with guard:
            early_secrets.learn_around()
    for namespace in callers.namespaces():
        with guard:
            record(namespace)
    with after_parsing(record):
        yield


def parsed_so_far(wanted: Mapping[str, bool] | None, masker: Masker) -> dict[str, Any]:
    """The arguments that `watching` would record if it began now."""
    values: dict[str, Any] = {}
    early_secrets.learn_around()
    for namespace in callers.namespaces() if wanted else ():
        with contextlib.suppress(Exception):  # It warns of these itself.
            values |= masker.value(_chosen(namespace, wanted or {}))
    return values


@contextlib.contextmanager
def after_parsing(observe: Callable[[Any], None]) -> Iterator[None]:
    """Call `observe` with each namespace that is parsed, before the script gets it."""

    def parsed(result: Any, parser: argparse.ArgumentParser, /, *_: Any, **__: Any) -> None:
        early_secrets.learn_arguments(result[0], parser)
        observe(result[0])

    around = Guard("arguments").after(parsed)
    with contextlib.ExitStack() as stack:
        for name in _PARSING_METHODS:
            stack.enter_context(patched(argparse.ArgumentParser, name, around))
        yield


def _chosen(namespace: object, wanted: Mapping[str, bool]) -> dict[str, Any]:
    items = vars(namespace).items()
    return settings.as_dict({k: _by_name(v) for k, v in items if wanted.get(k, wanted["*"])})


def _by_name(value: Any) -> Any:
    """A subcommand's function or an opened file by its name, which is the same in every run."""
    if isinstance(value, io.IOBase):
        return getattr(value, "name", value)
    return getattr(value, "__qualname__", value) if callable(value) else value

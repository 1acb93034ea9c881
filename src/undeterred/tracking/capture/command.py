"""Record a script's command line, without a secret that only its parser can tell for one."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator, Sequence

from undeterred.journal import records
from undeterred.system.masking import MASK, Masker, remembered
from undeterred.system.secret_detection import is_secret
from undeterred.tracking import callers, early_secrets
from undeterred.tracking.capture import arguments, facts
from undeterred.tracking.patching import Guard
from undeterred.tracking.recorder import Recorder
from undeterred.tracking.values import plain

# A flag, if the value shares its argument, and the value. Hydra's `name=value` names itself.
_VALUE = re.compile(r"(--[^=]+=|-[A-Za-z]=?|(?!-|[\w.+~@/]+=))(.+)", re.DOTALL)


@contextlib.contextmanager
def recording(recorder: Recorder, masker: Masker) -> Iterator[None]:
    """Record it now, and again after parsing and at the first result if more is known by then.

    Before the arguments are parsed, nothing shows that `-p` takes a password. So until the first
    result, a value that no parser has taken is masked if it may turn out to be one.
    """
    argv, guard = plain(sys.argv), Guard("command")
    described = facts.command(masker)
    parsed: set[str] = set()  # Flags and values.
    recorded: list[str] | None = None
    # The name by which to judge such a value. The surer it is, the more is masked.
    suspected = "password" if early_secrets.may_come_to_light() else "token"

    def take(namespace: object) -> None:
        for name, value in vars(namespace).items():
            parsed.add(f"--{name}".replace("_", "-"))
            parsed.update(v for v in (value if type(value) is list else [value]) if type(v) is str)

    def record(*, is_final: bool = True) -> None:
        nonlocal recorded, suspected
        suspected = "" if is_final else suspected
        with guard:
            shown = [*described["argv"][:1], *_masked(masker.command(argv), parsed, suspected)]
            if shown != recorded:
                recorded = shown
                recorder.append(records.Provenance({"command": {**described, "argv": shown}}))

    def take_and_record(namespace: object) -> None:
        take(namespace)
        record(is_final=False)

    for namespace in callers.namespaces():
        take(namespace)
    record(is_final=False)
    if recorder.script_hparams:
        recorder.script_hparams.when_working.append(record)
    with arguments.after_parsing(take_and_record):
        yield
    record()


def _masked(argv: Sequence[str], parsed: set[str], suspected: str) -> Iterator[str]:
    """Mask what a masker cannot: secrets that are short or words, and values not yet understood."""
    for previous, argument in itertools.pairwise(argv):
        found = _VALUE.fullmatch(argument)
        flag = ((found and found[1]) or previous).rstrip("=").replace("_", "-")
        if not found or f"-{argument}" in parsed or (flag.startswith("--") and flag in parsed):
            yield argument
            continue
        prefix, value = found.groups()
        is_explained = value in parsed or (flag.startswith("--") and suspected != "password")
        may_be_one = not is_explained and is_secret(suspected, value)
        yield prefix + MASK if may_be_one or value in remembered() else argument

"""Record a script's command line, without a secret that only its parser can tell for one."""

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from undeterred._masking import MASK, Masker, is_secret, remembered
from undeterred.store.intake import records
from undeterred.tracking import _callers
from undeterred.tracking.capture import _arguments, facts
from undeterred.tracking.capture._patching import Guard
from undeterred.tracking.values import plain

if TYPE_CHECKING:
    from undeterred.tracking._run import Run

# A flag, if the value shares its argument, and the value. Hydra's `name=value` names itself.
_VALUE = re.compile(r"(--[^=]+=|-\w=?|(?!-|[\w.+~@/]+=))(.+)", re.DOTALL)


@contextlib.contextmanager
def recording(run: "Run", masker: Masker) -> Iterator[None]:
    """Record it now, and again at the first result if more is known of it by then.

    Before the arguments are parsed, nothing shows that `-p` takes a password. So a script that
    has yet to parse them gets every value masked in the first record.
    """
    argv, guard = plain(sys.argv), Guard("command")
    described = facts.command(masker)
    flags: set[str] = set()
    recorded: list[str] | None = None

    def take(namespace: object) -> None:
        flags.update(f"--{name}".replace("_", "-") for name in vars(namespace))

    def record(*, is_final: bool) -> None:
        nonlocal recorded
        with guard:
            shown = [*described["argv"][:1], *_masked(masker.command(argv), flags, is_final)]
            if shown != recorded:
                recorded = shown
                run._append(records.Provenance({"command": {**described, "argv": shown}}))

    for namespace in (parsed := _callers.namespaces()):
        take(namespace)
    record(is_final=bool(parsed))
    finish = functools.partial(record, is_final=True)
    if run._script_hparams:
        run._script_hparams.when_working.append(finish)
    with _arguments.after_parsing(take):
        yield
    finish()


def _masked(argv: Sequence[str], flags: set[str], is_final: bool) -> Iterator[str]:
    """Mask secrets that are too short to look for, except after the flag of another argument."""
    for previous, argument in itertools.pairwise(argv):
        found = _VALUE.fullmatch(argument)
        if found and is_final:
            is_others = (found[1] or previous).rstrip("=").replace("_", "-") in flags
            is_hidden = found[2] in remembered() and not is_others
        else:
            is_hidden = bool(found and is_secret("password", found[2]))
        yield found[1] + MASK if found and is_hidden else argument

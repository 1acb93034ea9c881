"""Learn the secrets that a script holds, before anything that may repeat them is recorded."""

import argparse
import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from undeterred.system.masking import remember, secrets_in, secrets_in_text
from undeterred.system.secret_detection import is_credential_file, is_secret, names_a_secret
from undeterred.tracking import callers

# A script may lie beside a million samples, and a file named `secrets` may be one of them.
_MOST_FILES, _LARGEST_FILE_BYTES = 1000, 65536


def learn_around() -> None:
    """Remember the secrets of the callers' variables and arguments, and of files such as `.env`."""
    variables = callers.variables()
    # Click, Typer and Fire give a function its arguments, whatever flags they were typed with.
    remember(value for name, value in variables if _is_credential(name, value))
    held = [value for _, value in variables]
    parsers = [one for one in held if issubclass(type(one), argparse.ArgumentParser)]
    for namespace in (one for one in held if issubclass(type(one), argparse.Namespace)):
        learn_arguments(namespace, *parsers)
    for path in _credential_files():
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_size <= _LARGEST_FILE_BYTES:
                text = path.read_text("utf-8-sig", errors="replace").strip()
                remember(secrets_in_text(text) | secrets_in(text.splitlines()))
                if text and not any(map(str.isspace, text)) and "=" not in text.rstrip("="):
                    remember(secrets_in(text, path.stem))  # Such as `hf_token.txt`.


def learn_arguments(namespace: object, *parsers: argparse.ArgumentParser) -> None:
    """Remember each argument that is a secret by its own name, or by one of its flags."""
    values = vars(namespace)
    remember(secrets_in({k: v for k, v in values.items() if type(v) in (str, list)}))
    # Argparse has no public list of its options.
    for action in (action for parser in parsers for action in parser._actions):  # noqa: SLF001
        for value in (values.get(action.dest), action.default):
            names = (action.dest, *action.option_strings)
            if type(value) is str and any(is_secret(name, value) for name in names):
                remember([value])


def may_come_to_light() -> bool:
    """Whether the script may yet show a value to be a secret, as it has a secret's name in it."""
    try:
        script = Path(sys.modules["__main__"].__file__ or "")
        return not script.is_file() or names_a_secret(script.read_text("utf-8", errors="replace"))
    except (AttributeError, OSError):
        return True


def _is_credential(name: object, value: object) -> bool:
    """A name that is not sure, as `token` or `ID_KEY`, counts only for a value that was typed."""
    if type(name) is not str or type(value) is not str:
        return False
    is_sure = is_secret(name, "word") and " " not in value  # A `secret` may be a model's message.
    return (is_sure or any(str(a).endswith(value) for a in sys.argv)) and is_secret(name, value)


def _credential_files() -> Iterator[Path]:
    """Those in the script's folder and the working one, and a `.env` above, as dotenv finds it."""
    with contextlib.suppress(OSError):
        script = getattr(sys.modules["__main__"], "__file__", None)
        for folder in {Path.cwd(), Path(script or "-").resolve().parent}:
            yield from (above / ".env" for above in (folder, *folder.parents))
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                names = [entry.name for entry in itertools.islice(entries, _MOST_FILES)]
                yield from (folder / name for name in names if is_credential_file(name, b""))

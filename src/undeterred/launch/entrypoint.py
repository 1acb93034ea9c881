"""Read a config's `entrypoint`, and a launcher's arguments."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from undeterred._importing import is_qualified_name
from undeterred.errors import InvalidExperimentException

_LAUNCHER = re.compile(r"(?:determined|undeterred)\.launch\.(torch_distributed|horovod|deepspeed)")
_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?\[\]{}~#\n\\]")


@dataclass(frozen=True)
class LauncherArguments:
    """`[OPTIONS --] (--trial module:Class | COMMAND...)`"""

    options: list[str]
    trial_class: str | None
    command: list[str]

    @classmethod
    def parse(cls, argv: Sequence[str]) -> "LauncherArguments":
        options, rest = [], [word for word in argv if word != "--autohorovod"]
        if "--" in rest and rest[0].startswith("-"):
            options, rest = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
        if len(rest) == 1 and rest[0].startswith("--trial="):
            rest = rest[0].split("=", 1)
        if len(rest) == 2 and rest[0] == "--trial" and is_qualified_name(rest[1]):
            return cls(options, rest[1], [])
        if not rest or rest[0].startswith("-"):
            raise InvalidExperimentException(
                "A launcher takes `[OPTIONS --] (COMMAND... | --trial module:Class)`, "
                f"not `{shlex.join(argv)}`."
            )
        return cls(options, None, rest)


@dataclass(frozen=True)
class Entrypoint:
    """Either a trial class, which runs once for each slot, or a command, which runs once."""

    trial_class: str | None = None
    command: Sequence[str] = ()
    launcher: str | None = None
    ignored_options: Sequence[str] = ()
    # `script.py ...` or `-m module ...`, where the command is only Python running that.
    python_arguments: Sequence[str] = ()

    @classmethod
    def parse(cls, written: str | Sequence[str]) -> "Entrypoint":
        if isinstance(written, str) and is_qualified_name(written.strip()):
            return cls(trial_class=written.strip())
        words = _plain_words(written)
        command = ["sh", "-c", written] if isinstance(written, str) else list(written)
        match words:
            case [python, "-m", module, *rest] if _PYTHON.fullmatch(python) and (
                launcher := _LAUNCHER.fullmatch(module)
            ):
                arguments = LauncherArguments.parse(rest)
                if arguments.trial_class:
                    return cls(arguments.trial_class, (), launcher[1], arguments.options)
                return cls(command=command, launcher=launcher[1])
            case [python, *rest] if _PYTHON.fullmatch(python) and "." not in python:
                return cls(command=command, python_arguments=_script_or_module(rest))
        return cls(command=command)


def _script_or_module(arguments: list[str]) -> list[str]:
    """None of them if the interpreter has other options, or starts a launcher of its own."""
    match arguments[1:] if arguments[:1] == ["-u"] else arguments:
        case ["-m", module, *_] as rest if not re.search("launch|distributed", module):
            return rest
        case [script, *_] as rest if script.endswith(".py") and not script.startswith("-"):
            return rest
    return []


def _plain_words(written: str | Sequence[str]) -> list[str]:
    """The command's words, or none if it takes a shell to tell what they are."""
    if not isinstance(written, str):
        return list(written)
    try:
        return [] if _SHELL_SYNTAX.search(written.strip()) else shlex.split(written)
    except ValueError:
        return []

"""Read a config's `entrypoint`, and a launcher's arguments."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.system.importing import is_qualified_name
from undeterred.system.masking import Masker
from undeterred.tracking import macros

_LAUNCHER = re.compile(r"(?:determined|undeterred)\.launch\.(torch_distributed|horovod|deepspeed)")
_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?\[\]{}~#\n\\]")
# What comes just before text that a shell will run.
_RUNS_TEXT = re.compile(r"(^|[\s/;&|(])((ba|da|k|z)?sh(\s+-\S+)*\s+-\w*c|eval)\s+$")
_WORD_BREAKS = " \t\n;&|()<>`"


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
                f"not `{Masker().text(shlex.join(argv))}`."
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
    # The command as one text for a shell, if it was written as one.
    script: str | None = None

    @classmethod
    def parse(cls, written: str | Sequence[str]) -> "Entrypoint":
        if isinstance(written, str) and is_qualified_name(written.strip()):
            return cls(trial_class=written.strip())
        words = _plain_words(written)
        script = written if isinstance(written, str) else None
        command = list(written) if script is None else ["sh", "-c", script]
        plain = cls(command=command, script=script)
        plain._filled(lambda _: [""])  # A misplaced macro is refused before any trial starts.
        match words:
            case [python, "-m", module, *rest] if _PYTHON.fullmatch(python) and (
                launcher := _LAUNCHER.fullmatch(module)
            ):
                arguments = LauncherArguments.parse(rest)
                if arguments.trial_class:
                    return cls(arguments.trial_class, (), launcher[1], arguments.options)
                return replace(plain, launcher=launcher[1])
            case [python, *rest] if _PYTHON.fullmatch(python) and "." not in python:
                return replace(plain, python_arguments=_script_or_module(rest))
        return plain

    def for_trial(self, hparams: Mapping[str, Any]) -> "Entrypoint":
        """The entrypoint with a trial's hyperparameters in place of its macros."""
        return self._filled(lambda macro: macros.expand(macro, hparams))

    def _filled(self, expand: Callable[[str], list[str]]) -> "Entrypoint":
        return replace(
            self,
            command=_filled_words(self.command, expand)
            if self.script is None
            else _filled_script(self.script, expand),
            python_arguments=_filled_words(self.python_arguments, expand),
        )


def _filled_words(words: Sequence[str], expand: Callable[[str], list[str]]) -> list[str]:
    filled: list[str] = []
    for index, word in enumerate(words):
        for found in macros.MACRO.finditer(word):
            _require_well_placed(found[1], " ".join([*words[:index], ""]), found[0] == word)
        if whole := macros.MACRO.fullmatch(word):
            filled += expand(whole[1])
        else:
            filled.append(macros.MACRO.sub(lambda found: expand(found[1])[0], word))
    return filled


def _filled_script(script: str, expand: Callable[[str], list[str]]) -> list[str]:
    """The shell's command. Values are its arguments, which it passes on and never parses."""
    values: list[str] = []
    text, quote, word_start, at = "", "", 0, 0
    while at < len(script):
        piece = script[at]
        if found := macros.MACRO.match(script, at):
            before, after = script[word_start:at], script[found.end() :]
            next_to_it = after.removeprefix(quote)[:1]
            is_word = before == quote and after.startswith(quote) and next_to_it in _WORD_BREAKS
            _require_well_placed(found[1], script[:word_start], is_word)
            first = len(values) + 1
            values += expand(found[1])
            variables = " ".join(f'"${{_hparam{n}}}"' for n in range(first, len(values) + 1))
            # Quotes around the macro are closed before it and opened again after it.
            if variables or not quote:
                text, at = text + quote + variables + quote, found.end()
            else:
                text, quote, at = text[:-1], "", found.end() + 1
            continue
        if piece == "\\" and quote != "'":
            piece = script[at : at + 2]
        elif piece == "#" and at == word_start:
            piece = script[at:].partition("\n")[0]
        elif piece in "'\"" and quote in ("", piece):
            quote = "" if quote else piece
        text, at = text + piece, at + len(piece)
        if not quote and (piece in _WORD_BREAKS or piece == "\\\n"):
            word_start = at
    if not values:
        return ["sh", "-c", text]
    # Named, since `$1` means something else inside a function.
    names = " ".join(f'_hparam{n}="${{{n}}}"' for n in range(1, len(values) + 1))
    return ["sh", "-c", f"{names}; set --; {text}", "sh", *values]


def _require_well_placed(macro: str, earlier_words: str, is_word: bool) -> None:
    if _RUNS_TEXT.search(earlier_words):
        raise InvalidExperimentException(
            f"${{{macro}}} is inside text that another shell would run, and would parse. Write "
            "that text as the entrypoint itself, or pass the macro to a script as an argument."
        )
    if macro in macros.MANY and not is_word:
        raise InvalidExperimentException(
            f"${{{macro}}} stands for several arguments, so it must be a word of its own."
        )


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
        needs_shell = _SHELL_SYNTAX.search(macros.MACRO.sub("", written.strip()))
        return [] if needs_shell else shlex.split(written)
    except ValueError:
        return []

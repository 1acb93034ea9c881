"""Find Undeterred's commands in shell text, and hold them up to the real command line."""

import re
import shlex
from itertools import dropwhile, groupby

import typer

from undeterred.cli.app import app

SHELLS = ("sh", "console")
PROGRAM = typer.main.get_command(app)


def shell_lines(block):
    """What is typed, without a console's prompts and output."""
    lines = block.text.replace("\\\n", " ").splitlines()
    if block.language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return lines


def shell_commands(block):
    """The words of each command in a block, without the variables that are set before it."""
    for line in shell_lines(block):
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_operator, words in groupby(lexer, lambda word: set(word) <= set("|&;<>")):
            words = list(dropwhile(re.compile(r"\w+=").match, words))
            if words and not is_operator:
                yield words


def is_ours(words):
    return words[0].rpartition("/")[2] in ("undeterred", "det")


def parse(arguments):
    """Refuse what the command line would, but do nothing. Return the command and its values."""
    name, command, arguments = _descend(arguments)
    return name, command.make_context(name, arguments).params


def check_mention(text):
    """In a sentence a command may lack arguments, but its verbs and options must exist."""
    _, command, arguments = _descend(text.split()[1:])
    unknown = set(options_in(" ".join(arguments).partition(" -- ")[0])) - options_of(command)
    assert not unknown, f"`{text}` takes no {unknown}"


def options_of(command):
    return {"--help", *(name for parameter in command.params for name in parameter.opts)}


def options_in(text):
    return re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)


def commands(group=PROGRAM):
    """Every command by its full name, such as `trial logs`."""
    found = {}
    for name, command in group.commands.items():
        if command.hidden:
            continue
        if hasattr(command, "commands"):
            found |= {f"{name} {rest}": leaf for rest, leaf in commands(command).items()}
        else:
            found[name] = command
    return found


def _descend(arguments):
    names, command, arguments = [], PROGRAM, list(arguments)
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        verb = arguments.pop(0)
        assert verb in command.commands, f"There is no command {verb!r} there."
        names.append(verb)
        command = command.commands[verb]
    return " ".join(names), command, arguments

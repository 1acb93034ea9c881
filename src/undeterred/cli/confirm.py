"""Ask before doing what cannot be undone."""

import sys
from typing import Annotated

import typer

from undeterred.cli import output
from undeterred.errors import UndeterredError

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise UndeterredError(f"{question} There is no terminal to ask on, so say it with --yes.")
    typer.confirm(output.printable(question), abort=True, err=True)

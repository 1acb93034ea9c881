"""Arguments and options that several commands take, and what they name."""

import enum
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import output
from undeterred.errors import UndeterredError

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from undeterred.client import Experiment, Workspace
    from undeterred.service.operations import Service


class Truth(str, enum.Enum):
    TRUE = "true"
    FALSE = "false"


def to_bool(truth: Truth | None) -> bool | None:
    return None if truth is None else truth is Truth.TRUE


def connect() -> "AbstractContextManager[Service]":
    from undeterred.service import access

    return access.connect()


def get_experiment(experiment_id: int) -> "Experiment":
    from undeterred import client

    return client.get_experiment(experiment_id)


def get_workspace(name: str) -> "Workspace":
    from undeterred import client

    return client.get_workspace(name)


ExperimentId = Annotated[int, typer.Argument(metavar="EXPERIMENT_ID", help="An experiment's id.")]
TrialId = Annotated[int, typer.Argument(metavar="TRIAL_ID", help="A trial's id.")]
Uuid = Annotated[str, typer.Argument(metavar="UUID", help="A checkpoint's UUID.")]
WorkspaceName = Annotated[str, typer.Argument(metavar="WORKSPACE", help="A workspace's name.")]
ProjectName = Annotated[str, typer.Argument(metavar="PROJECT", help="A project's name.")]
Description = Annotated[str | None, typer.Option(help="What it is for.")]
Archived = Annotated[bool, typer.Option("--all", "-a", help="Include archived experiments.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Metrics = Annotated[bool, typer.Option("--metrics", help="Include every report's metrics.")]
OutputDir = Annotated[Path | None, typer.Option("--output-dir", "-o", help="Where to save it.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only the path.")]
SortBy = Annotated[
    str | None,
    typer.Option(metavar="METRIC", help="The validation metric. Default: the searcher's."),
]
SmallerIsBetter = Annotated[
    Truth | None,
    typer.Option(case_sensitive=False, help="The metric's direction. Default: the searcher's."),
]


Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def confirm(question: str, yes: bool) -> None:
    """Ask before doing what cannot be undone."""
    if yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise UndeterredError(f"{question} There is no terminal to ask on, so say it with --yes.")
    typer.confirm(output.printable(question), abort=True, err=True)

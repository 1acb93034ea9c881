"""The `doctor` command."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from undeterred.cli import output
from undeterred.cli.options import Json
from undeterred.errors import UndeterredError
from undeterred.system.home import Home

if TYPE_CHECKING:
    from undeterred.doctor.findings import Finding

_Item = TypeVar("_Item")


def doctor(
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend what can be mended. It deletes no result.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Check the sizes of files, and not their contents.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check the store. The exit status is 0 only if all is well."""
    from undeterred.doctor.examination import examine

    home, reports = Home.from_environment(), []
    for finding in examine(home, _with_a_bar, quick=quick):
        reports.append(report := _handled(finding, repair))
        if not as_json:
            _show(report)
    left = [report for report in reports if not report["repaired"]]
    if as_json:
        output.print_json({"store": str(home.root), "healthy": not left, "findings": reports})
    elif not left:
        output.say(f"All is well{' now' if reports else ''} in {home.root}.")
    else:
        mendable = 0 if repair else sum(report["repairable"] for report in left)
        advice = f" `undeterred doctor --repair` can deal with {mendable}." if mendable else ""
        where = "left in" if repair else "in"
        output.say(f"{output.counted(len(left), 'problem')} {where} {home.root}.{advice}")
    if left:
        raise typer.Exit(1)


def _handled(finding: "Finding", repair: bool) -> dict[str, Any]:
    outcome, is_repaired = None, False
    if repair and finding.repair:
        try:
            outcome, is_repaired = finding.repair(), True
        except UndeterredError as error:
            outcome = str(error)
    return {
        "kind": finding.kind,
        "message": finding.message,
        "repairable": finding.repair is not None,
        "repaired": is_repaired,
        "outcome": outcome,
    }


def _show(report: dict[str, Any]) -> None:
    output.say(report["message"])
    if report["outcome"]:
        output.say(f"  {'Repaired' if report['repaired'] else 'Not repaired'}: {report['outcome']}")


def _with_a_bar(items: Sequence[_Item], description: str) -> Iterable[_Item]:
    if not (items and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    # Rich would send what is printed meanwhile to its own stream.
    console, shares_screen = Console(stderr=True), sys.stdout.isatty()
    with Progress(console=console, transient=True, redirect_stdout=shares_screen) as bar:
        yield from bar.track(items, description=description)

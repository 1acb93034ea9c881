"""The `logs` command, which experiments and trials share."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import listings, output

if TYPE_CHECKING:
    from undeterred.client import Trial

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def command(find_trial: Callable[[int], "Trial"]) -> Callable[..., None]:
    def logs(
        owner_id: Annotated[
            int, typer.Argument(metavar="ID", help="The id of the trial or the experiment.")
        ],
        follow: Annotated[
            bool, typer.Option("--follow", "-f", help="Go on while the trial runs.")
        ] = False,
        head: Annotated[int | None, typer.Option(min=0, help="Only the first lines.")] = None,
        tail: Annotated[int | None, typer.Option(min=0, help="Only the last lines.")] = None,
        rank_id: Annotated[
            list[int] | None, typer.Option(help="Only this rank. May be repeated.")
        ] = None,
        level: Annotated[
            str | None, typer.Option(help="Only this level, such as WARNING, and above.")
        ] = None,
        stdtype: Annotated[list[str] | None, typer.Option(help="Only stdout or stderr.")] = None,
        timestamp_before: Annotated[
            str | None, typer.Option(help="Only lines before this RFC 3339 time.")
        ] = None,
        timestamp_after: Annotated[
            str | None, typer.Option(help="Only lines after this RFC 3339 time.")
        ] = None,
        search: Annotated[str | None, typer.Option(help="Only lines with this text.")] = None,
        as_json: Annotated[bool, typer.Option("--json", help="Print an object a line.")] = False,
    ) -> None:
        from undeterred.service.logs import format_line, level_of, read_log
        from undeterred.system.home import Home

        trial = find_trial(owner_id)
        for row in read_log(
            Home.from_environment(),
            trial.id,
            follow=follow,
            head=head,
            tail=tail,
            rank_ids=rank_id,
            stdtypes=stdtype,
            min_level=level,
            timestamp_before=timestamp_before,
            timestamp_after=timestamp_after,
            search_text=search,
        ):
            if as_json:
                record = {
                    "trial_id": row.trial_id,
                    "attempt": row.attempt,
                    "timestamp": listings.time(row.time),
                    "rank_id": row.rank,
                    "stdtype": row.stream,
                    "level": level_of(row),
                    "log": row.text,
                }
                print(output.to_json(record), flush=follow)
            else:
                _print_line(format_line(row), flush=follow)

    return logs


def follow(trial: "Trial") -> None:
    for line in trial.iter_logs(follow=True):
        _print_line(line.removesuffix("\n"), flush=True)


def _print_line(line: str, *, flush: bool) -> None:
    print(output.printable(_COLOUR.sub("", line)), flush=flush)

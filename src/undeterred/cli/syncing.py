"""The `sync` command."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from undeterred.cli import output
from undeterred.cli.options import Json
from undeterred.system import permissions
from undeterred.system.home import Home

if TYPE_CHECKING:
    from undeterred.link.http.syncing import Delivery


def sync(
    as_json: Json = False,
    discard_deleted: Annotated[
        bool,
        typer.Option("--discard-deleted", help="Drop what is left of runs that the server lacks."),
    ] = False,
) -> None:
    """Deliver what runs have left here while the server at UNDETERRED_URL was out of reach."""
    from undeterred.link.http import syncing

    spool = Home.from_environment()
    permissions.refuse_if_closed(spool.root)
    if spool.url is None:
        if discard_deleted:
            output.fail("--discard-deleted needs UNDETERRED_URL.")
        counts = {str(home.url): len(syncing.waiting(home)) for home in Home.of_all_servers()}
        _show_servers({url: count for url, count in counts.items() if count}, as_json)
        return
    deliveries = syncing.sync(spool, discard_unknown=discard_deleted)
    if as_json:
        output.print_json(msgspec.to_builtins(deliveries))
    else:
        for line in map(_described, deliveries) if deliveries else ["Nothing is waiting."]:
            output.say(line)
    if left := sum(1 for one in deliveries if one.error and not one.discarded):
        runs = output.counted(left, "run")
        output.fail(f"{runs} could not be delivered, and will stay in {spool.root}.")


def _show_servers(waiting: dict[str, int], as_json: bool) -> None:
    if as_json:
        output.print_json([{"url": url, "runs": count} for url, count in waiting.items()])
    elif not waiting:
        output.say("Nothing is waiting.")
    else:
        for url, count in waiting.items():
            output.say(f"{output.counted(count, 'run')} waiting for {url}")
    if waiting:
        output.fail("Nothing was delivered. Set UNDETERRED_URL and UNDETERRED_TOKEN.")


def _described(one: "Delivery") -> str:
    run = f"trial {one.trial_id}" if one.trial_id else f"run {one.attempt}"
    run += f" ({one.name})" if one.name else ""
    if one.discarded:
        return f"Discarded {run}, which the server does not have."
    if one.error:
        return f"Could not deliver {run}. {one.error}"
    return (
        f"Delivered {run}: {one.bytes:,} bytes{', and it is still running' if one.running else ''}."
    )

"""The `trial fork` command."""

from typing import Annotated, Any

import typer

from undeterred.cli import running
from undeterred.cli.options import TrialId
from undeterred.errors import NotFoundException

app = typer.Typer()


@app.command()
def fork(
    trial_id: TrialId,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The checkpoint's step. Default: the latest.")
    ] = None,
    overrides: running.Overrides = None,
    detach: running.Detach = False,
) -> None:
    """Branch from a checkpoint with changed settings, keeping the curve up to there."""
    from undeterred import client
    from undeterred.system.home import Home

    forked = client.get_trial(trial_id).fork(step, overrides or (), activate=False)
    print(
        f"Created experiment {forked.experiment_id}, whose trial {forked.id} goes on from "
        f"step {forked.provenance['fork']['step']} of trial {trial_id}",
        flush=True,
    )
    running.go_on(Home.from_environment(), forked.experiment_id, detach)


def lineage(fork: dict[str, Any] | None) -> str | None:
    """What `describe` says of the "fork" in a provenance."""
    if fork is None:
        return None
    away = "" if _is_here(fork) else " (since deleted, or another store's)"
    changes = f"a new {', '.join(fork['changed'])}" if fork["changed"] else "no change"
    return f"trial {fork['trial']}{away} at step {fork['step']}, with {changes}"


def _is_here(fork: dict[str, Any]) -> bool:
    """After an import, its original's id may well be another trial's."""
    from undeterred import client

    try:
        return bool(client.get_trial(fork["trial"])._row.uuid == fork["trial_uuid"])
    except NotFoundException:
        return False

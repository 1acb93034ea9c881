"""See who holds the machine's slots, and hold some for a command."""

import sys
from typing import Annotated

import typer

from undeterred.cli import output
from undeterred.cli.options import Json
from undeterred.errors import UndeterredError

app = typer.Typer(help="The machine's GPUs, or its CPU cores.", no_args_is_help=True)
command_app = typer.Typer(help="Determined's name for `exec`.", no_args_is_help=True)

# Everything from the command's first word on is the command's own.
PASS_THROUGH = {"allow_interspersed_args": False}
_SLOTS_SETTING = "resources.slots="

Command = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND...", help="The command and its arguments.")
]


def execute(
    command: Command,
    slots: Annotated[int, typer.Option(min=0, help="How many GPUs, or CPU cores, to hold.")] = 1,
) -> None:
    """Wait for slots, and hold them while a shell, a notebook or a job runs."""
    from undeterred.orchestration.host.holding import run_holding

    raise typer.Exit(
        run_holding(command, slots, lambda text: print(output.printable(text), file=sys.stderr))
    )


@command_app.command("run", context_settings=PASS_THROUGH)
def run_command(
    command: Command,
    settings: Annotated[
        list[str] | None,
        typer.Option("--config", metavar="resources.slots=N", help="The same as --slots."),
    ] = None,
    slots: Annotated[int, typer.Option(min=0, help="How many GPUs, or CPU cores, to hold.")] = 1,
) -> None:
    """Run a command on held slots. A command of one word is read by the shell."""
    for setting in settings or ():
        count = setting.removeprefix(_SLOTS_SETTING)
        if count == setting or not count.isdecimal():
            raise UndeterredError(f"--config takes only {_SLOTS_SETTING}N here, not {setting}.")
        slots = int(count)
    execute(["sh", "-c", *command] if len(command) == 1 else command, slots)


@app.command("list")
@app.command("ls", hidden=True)
def list_slots(as_json: Json = False) -> None:
    """Show who holds each slot, and who is waiting."""
    from undeterred.service.access import host
    from undeterred.system.home import Home

    rows = host(Home.from_environment()).slots()
    if as_json:
        output.print_json(rows)
    else:
        output.print_table([key.capitalize() for key in rows[0]], [[*r.values()] for r in rows])

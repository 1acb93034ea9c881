"""Assemble the commands, and turn their errors into messages and exit statuses."""

import copy
import logging
import os
import sys
from typing import Annotated

import typer

from undeterred import __version__
from undeterred.cli import (
    artifacts,
    checkpoints,
    comparing,
    doctor,
    experiments,
    finding,
    garbage,
    importing,
    models,
    output,
    projects,
    provenance,
    running,
    serving,
    slots,
    syncing,
    trials,
    users,
    workspaces,
)
from undeterred.errors import UndeterredError

app = typer.Typer(
    help="Train, tune and track deep-learning models on your own hardware.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (running.run, running.resume, running.check, running.preview_search):
    app.command(_command.__name__.replace("_", "-"))(_command)
app.command("serve")(serving.serve)
app.command("sync")(syncing.sync)
app.command("doctor")(doctor.doctor)
app.command("export")(importing.export_experiments)
app.command("import")(importing.import_results)
app.command("exec", context_settings=slots.PASS_THROUGH)(slots.execute)
app.add_typer(slots.command_app, name="cmd")
app.add_typer(slots.command_app, name="command", hidden=True)
app.add_typer(users.token_app, name="token")
for _more in (comparing, finding, artifacts, provenance):
    trials.app.add_typer(_more.app)
for _noun, _verbs in (
    ("experiment", experiments),
    ("trial", trials),
    ("checkpoint", checkpoints),
    ("model", models),
    ("workspace", workspaces),
    ("project", projects),
    ("slot", slots),
    ("user", users),
):
    app.add_typer(_verbs.app, name=_noun)
    app.add_typer(_verbs.app, name=_noun[0], hidden=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.warn(record.getMessage())


def _show_version(asked: bool) -> None:
    if asked:
        print(f"undeterred {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", "-v", callback=_show_version, is_eager=True, help="Show the version."
        ),
    ] = False,
    master: Annotated[
        str | None, typer.Option("--master", "-m", hidden=True, help="Has no effect.")
    ] = None,
    user: Annotated[
        str | None, typer.Option("--user", "-u", hidden=True, help="Has no effect.")
    ] = None,
) -> None:
    settings = {"--master": master, "--user": user}
    # Under its own name the command has no business with a variable that is set for `det`.
    if context.info_name == "det":
        settings["DET_MASTER"] = os.environ.get("DET_MASTER")
    for name, value in settings.items():
        if value:
            output.warn(
                f"{name} has no effect: the store is local, unless UNDETERRED_URL and "
                "UNDETERRED_TOKEN name a server."
            )


def _narrowed_to(names: list[str]) -> typer.Typer:
    """Typer builds every command before it runs one, which takes longer than most commands do."""
    narrowed = copy.copy(app)
    narrowed.registered_groups = [group for group in app.registered_groups if group.name in names]
    narrowed.registered_commands = [c for c in app.registered_commands if c.name in names]
    return narrowed if narrowed.registered_groups or narrowed.registered_commands else app


def main() -> None:
    garbage.collect_rarely()
    logger, handler = logging.getLogger("undeterred"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        try:
            _narrowed_to(sys.argv[1:2])()
        finally:
            logger.removeHandler(handler)
            sys.stdout.flush()
    except UndeterredError as error:
        output.fail(str(error))
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain about the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)

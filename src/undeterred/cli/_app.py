"""Assemble the commands, and turn their errors into messages and exit statuses."""

import copy
import logging
import os
import sys
from typing import Annotated

import typer

from undeterred import __version__
from undeterred.cli import (
    _artifacts,
    _checkpoints,
    _comparing,
    _doctor,
    _experiments,
    _finding,
    _forking,
    _garbage,
    _importing,
    _models,
    _output,
    _projects,
    _provenance,
    _running,
    _serving,
    _slots,
    _syncing,
    _trials,
    _users,
    _workspaces,
)
from undeterred.errors import UndeterredError

app = typer.Typer(
    help="Train, tune and track deep-learning models on your own hardware.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (_running.run, _running.resume, _running.check, _running.preview_search):
    app.command(_command.__name__.replace("_", "-"))(_command)
app.command("serve")(_serving.serve)
app.command("sync")(_syncing.sync)
app.command("doctor")(_doctor.doctor)
app.command("export")(_importing.export_experiments)
app.command("import")(_importing.import_results)
app.command("exec", context_settings=_slots.PASS_THROUGH)(_slots.execute)
app.add_typer(_slots.command_app, name="cmd")
app.add_typer(_slots.command_app, name="command", hidden=True)
app.add_typer(_users.token_app, name="token")
for _more in (_comparing, _finding, _forking, _artifacts, _provenance):
    _trials.app.add_typer(_more.app)
for _noun, _verbs in (
    ("experiment", _experiments),
    ("trial", _trials),
    ("checkpoint", _checkpoints),
    ("model", _models),
    ("workspace", _workspaces),
    ("project", _projects),
    ("slot", _slots),
    ("user", _users),
):
    app.add_typer(_verbs.app, name=_noun)
    app.add_typer(_verbs.app, name=_noun[0], hidden=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _output.warn(record.getMessage())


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
    master: Annotated[str | None, typer.Option("--master", "-m", hidden=True)] = None,
    user: Annotated[str | None, typer.Option("--user", "-u", hidden=True)] = None,
) -> None:
    settings = {"--master": master, "--user": user}
    # Under its own name the command has no business with a variable that is set for `det`.
    if context.info_name == "det":
        settings["DET_MASTER"] = os.environ.get("DET_MASTER")
    for name, value in settings.items():
        if value:
            _output.warn(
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
    _garbage.collect_rarely()
    logger, handler = logging.getLogger("undeterred"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        try:
            _narrowed_to(sys.argv[1:2])()
        finally:
            logger.removeHandler(handler)
            sys.stdout.flush()
    except UndeterredError as error:
        _output.fail(str(error))
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain about the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)

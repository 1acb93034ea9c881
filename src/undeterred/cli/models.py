"""The `model` commands."""

from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import listings, output
from undeterred.cli.listings import Format
from undeterred.cli.options import (
    Csv,
    Description,
    Json,
    Uuid,
    WorkspaceName,
    Yes,
    confirm,
    connect,
)

if TYPE_CHECKING:
    from undeterred.client import Model

app = typer.Typer(
    help="Keep checkpoints as versions of a model. Short form: m.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A model's name.")]


def _get(name: str) -> "Model":
    from undeterred import client

    return client.get_model(name)


@app.command()
def create(
    name: Name,
    description: Description = None,
    workspace_name: Annotated[
        str | None, typer.Option("--workspace-name", "-w", help="Put it in this workspace.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Add a model, with no versions yet."""
    from undeterred import client

    model = client.create_model(name, description, workspace_name=workspace_name)
    with connect() as service:
        listings.models([service.registry.get(model.model_id)]).show_one(as_json)


@app.command("ls", hidden=True)
@app.command("list")
def list_models(as_json: Json = False, as_csv: Csv = False) -> None:
    """List models by name. Short form: ls."""
    with connect() as service:
        found = sorted(service.registry.all(), key=lambda row: row.name)
    listings.models(found).show(Format.chosen(as_json, as_csv))


@app.command()
def describe(
    name: Name,
    version: Annotated[int, typer.Option(help="Default: the latest.", show_default=False)] = -1,
    as_json: Json = False,
) -> None:
    """Show a model and one of its versions."""
    model = _get(name)
    found = model.get_version(version)
    with connect() as service:
        own = listings.models([service.registry.get(model.model_id)])
        rows = [service.registry.version(model.model_id, found.model_version)] if found else []
        versions = listings.versions(service, rows)
    if as_json:
        output.print_json({**own.records[0], "version": versions.records[0] if found else None})
        return
    listings.show_fields(own.records[0])
    if found:
        print()
        listings.show_fields(versions.records[0], leaving_out=["model_name"])


@app.command()
def list_versions(name: Name, as_json: Json = False, as_csv: Csv = False) -> None:
    """List a model's versions, newest first."""
    model = _get(name)
    with connect() as service:
        found = service.registry.versions(model.model_id)[::-1]
        listings.versions(service, found).show(Format.chosen(as_json, as_csv))


@app.command()
def register_version(
    name: Name,
    uuid: Uuid,
    comment: Annotated[str, typer.Option(help="What is new in it.")] = "",
    as_json: Json = False,
) -> None:
    """Make a checkpoint a model's next version, which keeps it from being deleted."""
    model = _get(name)
    with connect() as service:
        version = service.registry.register(model.model_id, uuid, comment)
        listings.versions(service, [version]).show_one(as_json)


@app.command()
def move(name: Name, workspace: WorkspaceName) -> None:
    """Move a model to another workspace."""
    _get(name).move_to_workspace(workspace)
    output.say(f"Moved model {name} to {workspace}")


@app.command()
def archive(name: Name) -> None:
    """Close a model to new versions."""
    _get(name).archive()
    output.say(f"Archived model {name}")


@app.command()
def unarchive(name: Name) -> None:
    """Open an archived model again."""
    _get(name).unarchive()
    output.say(f"Unarchived model {name}")


@app.command()
def delete(
    name: Name,
    version: Annotated[int | None, typer.Option(min=1, help="Only this version.")] = None,
    yes: Yes = False,
) -> None:
    """Delete a model with its versions, or one version. The checkpoints stay."""
    model = _get(name)
    chosen = model.get_version(version) if version else None
    what = f"version {version} of model {name}" if chosen else f"model {name} and its versions"
    confirm(f"Delete {what}?", yes)
    (chosen or model).delete()
    output.say(f"Deleted {what}")

"""The `workspace` commands."""

import typer

from undeterred.cli import listings, output, projects
from undeterred.cli.listings import Format
from undeterred.cli.options import Csv, Json, WorkspaceName, Yes, confirm, get_workspace

app = typer.Typer(help="Group projects and models. Short form: w.", no_args_is_help=True)


@app.command()
def create(name: WorkspaceName, as_json: Json = False) -> None:
    """Add a workspace."""
    from undeterred import client

    listings.workspaces([client.create_workspace(name)]).show_one(as_json)


@app.command("ls", hidden=True)
@app.command("list")
def list_workspaces(as_json: Json = False, as_csv: Csv = False) -> None:
    """List workspaces. Short form: ls."""
    from undeterred import client

    listings.workspaces(client.list_workspaces()).show(Format.chosen(as_json, as_csv))


@app.command()
def describe(name: WorkspaceName, as_json: Json = False) -> None:
    """Show a workspace and the names of its projects."""
    listings.workspaces([get_workspace(name)]).show_one(as_json)


app.command(help="List a workspace's projects.")(projects.list_projects)


@app.command()
def delete(name: WorkspaceName, yes: Yes = False) -> None:
    """Delete a workspace that holds no experiments or models."""
    from undeterred import client

    confirm(f"Delete workspace {get_workspace(name).name} and its projects?", yes)
    client.delete_workspace(name)
    output.say(f"Deleted workspace {name}")

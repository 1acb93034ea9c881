"""The `project` commands."""

from typing import Annotated, Any

import typer

from undeterred.cli import listings, output
from undeterred.cli.listings import Format
from undeterred.cli.options import (
    Archived,
    Csv,
    Description,
    Json,
    ProjectName,
    WorkspaceName,
    Yes,
    confirm,
    connect,
    get_workspace,
)

app = typer.Typer(help="Group experiments. Short form: p.", no_args_is_help=True)


@app.command()
def create(
    workspace: WorkspaceName,
    name: ProjectName,
    description: Description = None,
    as_json: Json = False,
) -> None:
    """Add a project to a workspace."""
    with connect() as service:
        project = service.workspaces.create_project(workspace, name, description or "")
    listings.projects([project]).show_one(as_json)


@app.command("ls", hidden=True)
@app.command("list")
def list_projects(workspace: WorkspaceName, as_json: Json = False, as_csv: Csv = False) -> None:
    """List a workspace's projects. Short form: ls."""
    with connect() as service:
        found = service.workspaces.projects(workspace)
    listings.projects(found).show(Format.chosen(as_json, as_csv))


@app.command()
def describe(workspace: WorkspaceName, name: ProjectName, as_json: Json = False) -> None:
    """Show a project."""
    with connect() as service:
        listings.projects([service.workspaces.project_named(workspace, name)]).show_one(as_json)


@app.command()
def list_experiments(
    workspace: WorkspaceName,
    name: ProjectName,
    archived: Archived = False,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List a project's experiments, oldest first."""
    with connect() as service:
        project = service.workspaces.project_named(workspace, name)
        found = [row for row in service.catalog.experiments() if row.project_id == project.id]
    shown = [experiment for experiment in found if archived or not experiment.archived]
    listings.experiments(shown, with_archived=archived).show(Format.chosen(as_json, as_csv))


@app.command()
def edit(
    workspace: WorkspaceName,
    name: ProjectName,
    new_name: Annotated[str | None, typer.Option("--new_name", help="Rename it.")] = None,
    description: Description = None,
    key: Annotated[str | None, typer.Option(help="A short name that no other has.")] = None,
    as_json: Json = False,
) -> None:
    """Change a project's name, description or key."""
    from undeterred.catalog.entities.edits import ProjectEdit

    project = get_workspace(workspace).get_project(name)
    given: dict[str, Any] = {"name": new_name, "description": description, "key": key}
    if not (changes := {column: text for column, text in given.items() if text is not None}):
        raise typer.BadParameter("Give --new_name, --description or --key.")
    with connect() as service:
        edited = service.workspaces.edit_project(project.id, ProjectEdit(**changes))
    listings.projects([edited]).show_one(as_json)


@app.command()
def archive(workspace: WorkspaceName, name: ProjectName) -> None:
    """Close a project to new experiments."""
    get_workspace(workspace).get_project(name).archive()
    output.say(f"Archived project {workspace}/{name}")


@app.command()
def unarchive(workspace: WorkspaceName, name: ProjectName) -> None:
    """Open an archived project again."""
    get_workspace(workspace).get_project(name).unarchive()
    output.say(f"Unarchived project {workspace}/{name}")


@app.command()
def delete(workspace: WorkspaceName, name: ProjectName, yes: Yes = False) -> None:
    """Delete a project that holds no experiments."""
    owner = get_workspace(workspace)
    confirm(f"Delete project {workspace}/{owner.get_project(name).name}?", yes)
    owner.delete_project(name)
    output.say(f"Deleted project {workspace}/{name}")

"""Workspaces, and the projects in them that hold experiments."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities.edits import ProjectEdit
from undeterred.catalog.rows import ProjectRow, State, WorkspaceRow, require_name
from undeterred.catalog.sql import fetch, has_id
from undeterred.errors import NotFoundException, UndeterredError
from undeterred.system.processes import user_name

DEFAULT_NAME = "Uncategorized"
DEFAULT_ID = 1  # Of that workspace and of that project in it, as they are always the first.


def _count_experiments(*conditions: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    own = t.experiments.c.project_id == t.projects.c.id
    return sa.select(sa.func.count()).where(own, *conditions).scalar_subquery()


_PROJECTS = sa.select(
    t.projects,
    t.workspaces.c.name.label("workspace"),
    _count_experiments().label("experiment_count"),
    _count_experiments(t.experiments.c.state.in_([State.QUEUED, State.RUNNING])).label(
        "active_count"
    ),
).join_from(t.projects, t.workspaces)


class Workspaces:
    """Creates, reads and edits workspaces and projects."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str) -> WorkspaceRow:
        require_name("workspace's name", name)
        with self._writing() as connection:
            if connection.execute(t.workspaces.select().filter_by(name=name)).first():
                raise UndeterredError(f"There is already a workspace {name!r}.")
            connection.execute(t.workspaces.insert(), {"name": name})
            return find_workspace(connection, name)

    def get(self, name: str) -> WorkspaceRow:
        with self._reading() as connection:
            return find_workspace(connection, name)

    def all(self) -> list[WorkspaceRow]:
        with self._reading() as connection:
            return fetch(connection, t.workspaces.select().order_by("id"), WorkspaceRow)

    def delete(self, name: str) -> None:
        """Delete a workspace and its projects, which must be empty."""
        with self._writing() as connection:
            workspace = find_workspace(connection, name)
            for project in _projects(connection, t.projects.c.workspace_id == workspace.id):
                _require_deletable(project)
            models = sa.select(t.models.c.name).filter_by(workspace_id=workspace.id)
            if model := connection.scalar(models):
                raise UndeterredError(
                    f"Workspace {name!r} holds the model {model!r}. Move or delete it first."
                )
            connection.execute(t.workspaces.delete().filter_by(id=workspace.id))

    def create_project(self, workspace: str, name: str, description: str) -> ProjectRow:
        require_name("project's name", name)
        with self._writing() as connection:
            owner = find_workspace(connection, workspace).id
            _require_free_name(connection, owner, name)
            return _project(connection, _add_project(connection, owner, name, description))

    def project(self, project_id: int) -> ProjectRow:
        with self._reading() as connection:
            return _project(connection, project_id)

    def project_named(self, workspace: str, name: str) -> ProjectRow:
        with self._reading() as connection:
            return _project_named(connection, workspace, name)

    def projects(self, workspace: str) -> list[ProjectRow]:
        with self._reading() as connection:
            owner = find_workspace(connection, workspace).id
            return _projects(connection, t.projects.c.workspace_id == owner)

    def edit_project(self, project_id: int, edit: ProjectEdit) -> ProjectRow:
        with self._writing() as connection:
            project = _project(connection, project_id)
            changes = edit.columns(project)
            if project.id == DEFAULT_ID and (changes.get("archived") or "name" in changes):
                raise UndeterredError("The default project cannot be renamed or archived.")
            if changes.get("name", project.name) != project.name:
                require_name("project's name", changes["name"])
                _require_free_name(connection, project.workspace_id, changes["name"])
            if changes.get("key", project.key) != project.key:
                require_name("project's key", changes["key"])
                if holders := _projects(connection, t.projects.c.key == changes["key"]):
                    raise UndeterredError(
                        f"Project {holders[0].name!r} already has the key {changes['key']!r}."
                    )
            connection.execute(t.projects.update().filter_by(id=project_id).values(changes))
            return _project(connection, project_id)

    def delete_project(self, workspace: str, name: str) -> None:
        with self._writing() as connection:
            project = _project_named(connection, workspace, name)
            _require_deletable(project)
            connection.execute(t.projects.delete().filter_by(id=project.id))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sa.Connection]:
        with self._database.writing() as connection:
            add_defaults(connection)
            yield connection

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sa.Connection]:
        with self._database.reading() as connection:
            if _has_defaults(connection):
                yield connection
                return
        with self._database.housekeeping(), self._writing() as connection:
            yield connection


def add_defaults(connection: sa.Connection) -> None:
    if not _has_defaults(connection):
        connection.execute(t.workspaces.insert(), {"name": DEFAULT_NAME})
        _add_project(connection, DEFAULT_ID, DEFAULT_NAME)


def project_for(
    connection: sa.Connection, config: Mapping[str, Any], project_id: int | None
) -> int:
    """Return the project of a new experiment, creating what its config names if need be."""
    add_defaults(connection)
    if project_id is None:
        workspace, name = (str(config.get(key) or DEFAULT_NAME) for key in ("workspace", "project"))
        owner = connection.scalar(sa.select(t.workspaces.c.id).filter_by(name=workspace))
        if owner is None:
            added = t.workspaces.insert().returning(t.workspaces.c.id)
            owner = connection.execute(added, {"name": workspace}).scalar_one()
        named = sa.select(t.projects.c.id).filter_by(workspace_id=owner, name=name)
        project_id = connection.scalar(named) or _add_project(connection, owner, name)
    require_open(connection, project_id)
    return project_id


def require_open(connection: sa.Connection, project_id: int) -> None:
    # Asked for every new run, so without the totals that `_project` counts.
    is_open = sa.select(~t.projects.c.archived).where(has_id(t.projects.c.id, project_id))
    if not connection.scalar(is_open):
        name = _project(connection, project_id).name
        raise UndeterredError(
            f"Project {name!r} is archived, and takes no experiments until it is unarchived."
        )


def find_workspace(connection: sa.Connection, name: str) -> WorkspaceRow:
    found = fetch(connection, t.workspaces.select().filter_by(name=name), WorkspaceRow)
    if not found:
        raise NotFoundException(f"There is no workspace {name!r}.")
    return found[0]


def _has_defaults(connection: sa.Connection) -> bool:
    return connection.scalar(sa.select(t.projects.c.id).filter_by(id=DEFAULT_ID)) is not None


def _add_project(
    connection: sa.Connection, workspace_id: int, name: str, description: str = ""
) -> int:
    row = {
        "workspace_id": workspace_id,
        "name": name,
        "description": description,
        "username": user_name(),
    }
    return int(connection.execute(t.projects.insert().returning(t.projects.c.id), row).scalar_one())


def _projects(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[ProjectRow]:
    return fetch(connection, _PROJECTS.where(*conditions).order_by(t.projects.c.id), ProjectRow)


def _project(connection: sa.Connection, project_id: int) -> ProjectRow:
    if not (found := _projects(connection, has_id(t.projects.c.id, project_id))):
        raise NotFoundException(f"There is no project {project_id}.")
    return found[0]


def _project_named(connection: sa.Connection, workspace: str, name: str) -> ProjectRow:
    owner = find_workspace(connection, workspace).id
    found = _projects(connection, t.projects.c.workspace_id == owner, t.projects.c.name == name)
    if not found:
        raise NotFoundException(f"Workspace {workspace!r} has no project {name!r}.")
    return found[0]


def _require_free_name(connection: sa.Connection, workspace_id: int, name: str) -> None:
    same = (t.projects.c.workspace_id == workspace_id, t.projects.c.name == name)
    if taken := _projects(connection, *same):
        raise UndeterredError(f"Workspace {taken[0].workspace!r} already has a project {name!r}.")


def _require_deletable(project: ProjectRow) -> None:
    if project.id == DEFAULT_ID:
        raise UndeterredError("The default workspace and its default project cannot be deleted.")
    if project.experiment_count:
        raise UndeterredError(
            f"Project {project.name!r} still holds experiments. Move or delete them first."
        )

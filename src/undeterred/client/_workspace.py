"""Workspaces hold projects and models, and projects hold experiments."""

from typing import Any

from undeterred.catalog.entities.edits import ProjectEdit
from undeterred.catalog.rows import ProjectRow, WorkspaceRow
from undeterred.client._experiment import Experiment
from undeterred.service.access import connect
from undeterred.system.home import Home


class Project:
    """A group of experiments.

    Its attributes are `id`, `name`, `key` (None until set), `description`, `notes`, `archived`,
    `username`, `workspace_id`, `n_experiments` and `n_active_experiments`. They keep their values
    until `reload` or an edit.
    """

    def __init__(self, home: Home, row: ProjectRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        return f"Project(id={self.id}, name={self.name!r})"

    def reload(self) -> None:
        """Read the attributes again."""
        with connect(self._home) as service:
            self._take(service.workspaces.project(self.id))

    def list_experiments(self) -> list[Experiment]:
        """Return its experiments, by id."""
        with connect(self._home) as service:
            rows = service.catalog.experiments()
        return [Experiment(self._home, row) for row in rows if row.project_id == self.id]

    def set_name(self, name: str) -> None:
        """Replace its `name`."""
        self._edit(name=name)

    def set_description(self, description: str) -> None:
        """Replace its `description`."""
        self._edit(description=description)

    def set_key(self, key: str) -> None:
        """Give it a `key`, a short name that no other project has."""
        self._edit(key=key)

    def archive(self) -> None:
        """Close it to new experiments."""
        self._edit(archived=True)

    def unarchive(self) -> None:
        """Open it to new experiments again."""
        self._edit(archived=False)

    def add_note(self, name: str, contents: str) -> None:
        """Add a note with this `name` and `contents`."""
        self._edit(add_notes={name: contents})

    def remove_note(self, name: str) -> None:
        """Remove the note called `name`."""
        self._edit(remove_notes=[name])

    def _edit(self, **changes: Any) -> None:
        with connect(self._home) as service:
            self._take(service.workspaces.edit_project(self.id, ProjectEdit(**changes)))

    def _take(self, row: ProjectRow) -> None:
        self._row = row
        self.id = row.id
        self.name = row.name
        self.key = row.key
        self.description = row.description
        self.notes = row.notes
        self.archived = row.archived
        self.username = row.username
        self.workspace_id = row.workspace_id
        self.n_experiments = row.experiment_count
        self.n_active_experiments = row.active_count


class Workspace:
    """A group of projects and models, with an `id` and a `name`."""

    def __init__(self, home: Home, row: WorkspaceRow) -> None:
        self._home = home
        self.id = row.id
        self.name = row.name

    def __repr__(self) -> str:
        return f"Workspace(id={self.id}, name={self.name!r})"

    def reload(self) -> None:
        """Read the attributes again."""
        with connect(self._home) as service:
            self.id = service.workspaces.get(self.name).id

    def create_project(self, name: str, description: str | None = None) -> Project:
        """Add a project with this `name` and `description`."""
        with connect(self._home) as service:
            row = service.workspaces.create_project(self.name, name, description or "")
        return Project(self._home, row)

    def get_project(self, project_name: str) -> Project:
        """Return the project called `project_name`."""
        with connect(self._home) as service:
            return Project(self._home, service.workspaces.project_named(self.name, project_name))

    def list_projects(self) -> list[Project]:
        """Return its projects."""
        with connect(self._home) as service:
            return [Project(self._home, row) for row in service.workspaces.projects(self.name)]

    def delete_project(self, name: str) -> None:
        """Delete the project called `name`. It must hold no experiments."""
        with connect(self._home) as service:
            service.workspaces.delete_project(self.name, name)

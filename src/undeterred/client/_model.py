"""The model registry."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from undeterred.catalog.entities.edits import ModelEdit, VersionEdit
from undeterred.catalog.rows import ModelRow, ModelVersionRow
from undeterred.client import _metrics
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._enums import OrderBy
from undeterred.client._metrics import TrialMetrics
from undeterred.service.access import connect
from undeterred.service.arguments import names
from undeterred.service.operations import Service
from undeterred.system.home import Home
from undeterred.tracking.values import plain


class ModelVersion:
    """A checkpoint under a model's name. Nothing can delete the checkpoint while this exists.

    Its attributes are `model_id`, `model_name`, `model_version`, `checkpoint`, `name`, `comment`,
    `notes` and `metadata`, which is the checkpoint's.
    """

    def __init__(self, service: Service, row: ModelVersionRow) -> None:
        self._home = service.home
        self._take(service, row)

    def __repr__(self) -> str:
        return f"ModelVersion(model_name={self.model_name!r}, model_version={self.model_version})"

    def reload(self) -> None:
        """Read the attributes again."""
        with connect(self._home) as service:
            self._take(service, service.registry.version(self.model_id, self.model_version))

    def set_name(self, name: str) -> None:
        """Replace its `name`."""
        self._edit(name=name)

    def set_notes(self, notes: str) -> None:
        """Replace its `notes`."""
        self._edit(notes=notes)

    def delete(self) -> None:
        """Delete the version. The checkpoint stays, and the number is never used again."""
        with connect(self._home) as service:
            service.registry.delete_version(self.model_id, self.model_version)

    def iter_metrics(self, group: str | None = None) -> Iterator[TrialMetrics]:
        """Yield the reports of the trials that used its checkpoint, in one `group` or all."""
        return self.checkpoint.get_metrics(group)

    get_metrics = iter_metrics  # Determined's older name.

    def _edit(self, **changes: str) -> None:
        with connect(self._home) as service:
            row = service.registry.edit_version(
                self.model_id, self.model_version, VersionEdit(**changes)
            )
            self._take(service, row)

    def _take(self, service: Service, row: ModelVersionRow) -> None:
        self._row = row
        self.model_id = row.model_id
        self.model_name = row.model_name
        self.model_version = row.number
        self.name = row.name
        self.comment = row.comment
        self.notes = row.notes
        self.checkpoint = Checkpoint(service.home, service.checkpoints.get(row.checkpoint_uuid))
        self.metadata = self.checkpoint.metadata


class Model:
    """A name for a sequence of checkpoints, its versions.

    Its attributes are `model_id`, `name`, `description`, `metadata`, `labels`, `archived`,
    `username`, `workspace_id`, `creation_time` and `last_updated_time`. They keep their values
    until `reload` or an edit.
    """

    def __init__(self, home: Home, row: ModelRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        return f"Model(model_id={self.model_id}, name={self.name!r})"

    def reload(self) -> None:
        """Read the attributes again."""
        with connect(self._home) as service:
            self._take(service.registry.get(self.model_id))

    def register_version(self, checkpoint_uuid: str, *, comment: str = "") -> ModelVersion:
        """Make the checkpoint `checkpoint_uuid` the next version, with a `comment`."""
        with connect(self._home) as service:
            row = service.registry.register(self.model_id, str(checkpoint_uuid), comment)
            return ModelVersion(service, row)

    def get_version(self, version: int = -1) -> ModelVersion | None:
        """Return the number `version`. The default is the latest, or None if there is none."""
        with connect(self._home) as service:
            if version != -1:
                return ModelVersion(service, service.registry.version(self.model_id, version))
            rows = service.registry.versions(self.model_id)
            return ModelVersion(service, rows[-1]) if rows else None

    def list_versions(self, order_by: OrderBy = OrderBy.DESC) -> list[ModelVersion]:
        """Return its versions by number, in the direction `order_by`."""
        with connect(self._home) as service:
            found = [ModelVersion(service, row) for row in service.registry.versions(self.model_id)]
        return found[::-1] if OrderBy(order_by) is OrderBy.DESC else found

    get_versions = list_versions  # Determined's older name.

    def add_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Set the keys in `metadata`, and keep the others."""
        self._edit(add_metadata=plain(dict(metadata)))

    def remove_metadata(self, keys: Iterable[str]) -> None:
        """Remove `keys` from the metadata."""
        self._edit(remove_metadata=names(keys))

    def set_labels(self, labels: Iterable[str]) -> None:
        """Replace its `labels`."""
        self._edit(labels=names(labels))

    def set_description(self, description: str) -> None:
        """Replace its `description`."""
        self._edit(description=description)

    def move_to_workspace(self, workspace_name: str) -> None:
        """Move it to the workspace `workspace_name`."""
        with connect(self._home) as service:
            workspace = service.workspaces.get(workspace_name)
        self._edit(workspace_id=workspace.id)

    def archive(self) -> None:
        """Close it to new versions."""
        self._edit(archived=True)

    def unarchive(self) -> None:
        """Open it to new versions again."""
        self._edit(archived=False)

    def delete(self) -> None:
        """Delete the model and its versions. Their checkpoints stay."""
        with connect(self._home) as service:
            service.registry.delete(self.model_id)

    def _edit(self, **changes: Any) -> None:
        with connect(self._home) as service:
            self._take(service.registry.edit(self.model_id, ModelEdit(**changes)))

    def _take(self, row: ModelRow) -> None:
        self._row = row
        self.model_id = row.id
        self.name = row.name
        self.description = row.description
        self.metadata = row.metadata
        self.labels = row.labels
        self.archived = row.archived
        self.username = row.username
        self.workspace_id = row.workspace_id
        self.creation_time = _metrics.utc(row.created)
        self.last_updated_time = _metrics.utc(row.updated)

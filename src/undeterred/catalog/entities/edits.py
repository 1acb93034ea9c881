"""What a user may change about things in the catalog. A field that is left unset stays as it is.

They are data, so that they can travel to a server, and each is applied in one transaction, so that
two editors cannot lose each other's labels, keys or notes.
"""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from undeterred.catalog.rows import ExperimentRow, ModelRow, ProjectRow
from undeterred.errors import NotFoundException, UndeterredError


class DuplicateNote(UndeterredError, ValueError):
    """A project has a note of that name already."""


class _Edit(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    def _set_columns(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in msgspec.structs.asdict(self).items()
            if value is not UNSET and not name.startswith(("add_", "remove_"))
        }


class ExperimentEdit(_Edit, frozen=True):
    name: str | UnsetType = UNSET
    description: str | UnsetType = UNSET
    notes: str | UnsetType = UNSET
    project_id: int | UnsetType = UNSET
    archived: bool | UnsetType = UNSET
    labels: list[str] | UnsetType = UNSET
    add_labels: list[str] = []
    remove_labels: list[str] = []

    def columns(self, row: ExperimentRow) -> dict[str, Any]:
        changes = self._set_columns()
        labels = dict.fromkeys([*changes.get("labels", row.labels), *self.add_labels])
        return changes | {"labels": [one for one in labels if one not in self.remove_labels]}


class ProjectEdit(_Edit, frozen=True):
    name: str | UnsetType = UNSET
    description: str | UnsetType = UNSET
    key: str | UnsetType = UNSET
    archived: bool | UnsetType = UNSET
    add_notes: dict[str, str] = {}
    remove_notes: list[str] = []

    def columns(self, row: ProjectRow) -> dict[str, Any]:
        held = {note["name"] for note in row.notes}
        if taken := held & self.add_notes.keys():
            raise DuplicateNote(f"Project {row.name!r} already has a note {min(taken)!r}.")
        if missing := set(self.remove_notes) - held:
            raise NotFoundException(f"Project {row.name!r} has no note {min(missing)!r}.")
        kept = [note for note in row.notes if note["name"] not in self.remove_notes]
        added = [{"name": name, "contents": text} for name, text in self.add_notes.items()]
        return self._set_columns() | {"notes": kept + added}


class ModelEdit(_Edit, frozen=True):
    description: str | UnsetType = UNSET
    labels: list[str] | UnsetType = UNSET
    workspace_id: int | UnsetType = UNSET
    archived: bool | UnsetType = UNSET
    add_metadata: dict[str, Any] = {}
    remove_metadata: list[str] = []

    def columns(self, row: ModelRow) -> dict[str, Any]:
        kept = {k: v for k, v in row.metadata.items() if k not in self.remove_metadata}
        return self._set_columns() | {"metadata": kept | self.add_metadata}


class VersionEdit(_Edit, frozen=True):
    name: str | UnsetType = UNSET
    notes: str | UnsetType = UNSET

    def columns(self) -> dict[str, Any]:
        return self._set_columns()


class _Searcher(msgspec.Struct):
    metric: str | None = None
    smaller_is_better: bool = True


class ListedKeys(msgspec.Struct, kw_only=True):
    """The keys of a foreign config that go into columns, where a wrong type breaks listings."""

    name: str | None = None
    description: str | None = None
    labels: list[str] | None = None
    searcher: _Searcher | None = None

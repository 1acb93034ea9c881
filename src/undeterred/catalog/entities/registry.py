"""The model registry: named models, whose numbered versions are checkpoints."""

import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import checkpoints, workspaces
from undeterred.catalog.entities.edits import ModelEdit, VersionEdit
from undeterred.catalog.rows import CheckpointState, ModelRow, ModelVersionRow, require_name
from undeterred.catalog.sql import fetch, has_id
from undeterred.errors import CheckpointNotFound, NotFoundException, UndeterredError
from undeterred.storage import locations
from undeterred.system.home import Home
from undeterred.system.processes import user_name

_OF_MODEL = t.model_versions.c.model_id == t.models.c.id
_MODELS = sa.select(
    t.models,
    t.workspaces.c.name.label("workspace"),
    sa.select(sa.func.count()).where(_OF_MODEL).label("version_count"),
).join_from(t.models, t.workspaces)
_VERSIONS = sa.select(t.model_versions, t.models.c.name.label("model_name")).where(_OF_MODEL)


class Registry:
    """Creates, reads and edits models and their versions."""

    def __init__(self, home: Home, database: Database) -> None:
        self._home = home
        self._database = database

    def create(
        self, name: str, description: str, metadata: Mapping[str, Any], workspace: str | None
    ) -> ModelRow:
        require_name("model's name", name)
        if name.isdecimal():
            raise UndeterredError(f"A model cannot be named {name}, which would read as an id.")
        with self._database.writing() as connection:
            if connection.scalar(sa.select(t.models.c.id).filter_by(name=name)):
                raise UndeterredError(f"There is already a model {name!r}.")
            workspaces.add_defaults(connection)
            owner = workspaces.find_workspace(connection, workspace or workspaces.DEFAULT_NAME)
            now = time.time()
            row = {
                "name": name,
                "description": description,
                "metadata": metadata,
                "username": user_name(),
                "workspace_id": owner.id,
                "created": now,
                "updated": now,
            }
            connection.execute(t.models.insert(), row)
            return _model(connection, name)

    def get(self, name_or_id: str | int) -> ModelRow:
        with self._database.reading() as connection:
            return _model(connection, name_or_id)

    def all(self) -> list[ModelRow]:
        with self._database.reading() as connection:
            return fetch(connection, _MODELS.order_by(t.models.c.id), ModelRow)

    def edit(self, model_id: int, edit: ModelEdit) -> ModelRow:
        with self._database.writing() as connection:
            changes = edit.columns(_model(connection, model_id))
            if (owner := changes.get("workspace_id")) is not None:
                named = t.workspaces.select().where(has_id(t.workspaces.c.id, owner))
                if not connection.execute(named).first():
                    raise NotFoundException(f"There is no workspace {owner}.")
            _update(connection, model_id, **changes)
            return _model(connection, model_id)

    def delete(self, model_id: int) -> None:
        """Delete a model and its versions. Their checkpoints stay, subject to retention again."""
        with self._database.writing() as connection:
            _model(connection, model_id)
            connection.execute(t.models.delete().filter_by(id=model_id))

    def register(self, model_id: int, checkpoint_uuid: str, comment: str) -> ModelVersionRow:
        with self._database.reading() as connection:
            _model(connection, model_id)
            stored = checkpoints.find(connection, checkpoint_uuid)
        if stored.files:  # A bucket may be slow to answer, so this is not done under the lock.
            locations.backend(self._home, stored.location).require_present(stored.files)
        with self._database.writing() as connection:
            model = _model(connection, model_id)
            if model.archived:
                raise UndeterredError(
                    f"Model {model.name!r} is archived, and takes no versions until it is "
                    "unarchived."
                )
            checkpoint = checkpoints.find(connection, checkpoint_uuid)
            if checkpoint.state is CheckpointState.DELETED:
                raise CheckpointNotFound(f"Checkpoint {checkpoint_uuid} has been deleted.")
            if checkpoint.state is CheckpointState.ERROR:
                raise CheckpointNotFound(f"Checkpoint {checkpoint_uuid} is damaged.")
            number = model.last_version + 1
            row = {
                "model_id": model_id,
                "number": number,
                "checkpoint_uuid": checkpoint_uuid,
                "comment": comment,
                "created": time.time(),
            }
            connection.execute(t.model_versions.insert(), row)
            _update(connection, model_id, last_version=number)
            return _version(connection, model_id, number)

    def version(self, model_id: int, number: int) -> ModelVersionRow:
        with self._database.reading() as connection:
            return _version(connection, model_id, number)

    def versions(self, model_id: int) -> list[ModelVersionRow]:
        """Return a model's versions, oldest first."""
        query = _VERSIONS.where(t.models.c.id == model_id).order_by(t.model_versions.c.number)
        with self._database.reading() as connection:
            _model(connection, model_id)
            return fetch(connection, query, ModelVersionRow)

    def edit_version(self, model_id: int, number: int, edit: VersionEdit) -> ModelVersionRow:
        own = t.model_versions.update().filter_by(model_id=model_id, number=number)
        with self._database.writing() as connection:
            _version(connection, model_id, number)
            if changes := edit.columns():
                connection.execute(own.values(changes))
                _update(connection, model_id)
            return _version(connection, model_id, number)

    def delete_version(self, model_id: int, number: int) -> None:
        own = t.model_versions.delete().filter_by(model_id=model_id, number=number)
        with self._database.writing() as connection:
            _version(connection, model_id, number)
            connection.execute(own)
            _update(connection, model_id)


def _update(connection: sa.Connection, model_id: int, **changes: Any) -> None:
    own = t.models.update().filter_by(id=model_id)
    connection.execute(own.values(**changes, updated=time.time()))


def _model(connection: sa.Connection, name_or_id: str | int) -> ModelRow:
    if isinstance(name_or_id, str):
        chosen = t.models.c.name == name_or_id
    else:
        chosen = has_id(t.models.c.id, name_or_id)
    if not (found := fetch(connection, _MODELS.where(chosen), ModelRow)):
        raise NotFoundException(f"There is no model {name_or_id!r}.")
    return found[0]


def _version(connection: sa.Connection, model_id: int, number: int) -> ModelVersionRow:
    query = _VERSIONS.where(t.models.c.id == model_id, has_id(t.model_versions.c.number, number))
    if not (found := fetch(connection, query, ModelVersionRow)):
        name = _model(connection, model_id).name
        raise NotFoundException(f"Model {name!r} has no version {number}.")
    return found[0]

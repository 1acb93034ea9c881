"""The model registry."""

from typing import Annotated, Any

import msgspec
from fastapi import Body

from undeterred.catalog.rows import ModelRow, ModelVersionRow
from undeterred.catalog.store import Store
from undeterred.server.routing import CurrentStore, Routes, UnrefreshedStore

routes = Routes("models")

_Name = Body(embed=True, max_length=200, pattern=r"^[^\x00]*$")
_Text = Body(embed=True, max_length=10_000, pattern=r"^[^\x00]*$")


class Model(msgspec.Struct):
    """A name for a line of checkpoints."""

    id: int
    name: str
    description: str
    workspace: str
    labels: list[str]
    metadata: dict[str, Any]
    archived: bool
    user: str
    version_count: int
    created: float
    updated: float


class ModelVersion(msgspec.Struct):
    """A checkpoint under a model's name. `size` is in bytes, and `validation` is of its step."""

    number: int
    name: str
    comment: str
    notes: str
    created: float
    checkpoint_uuid: str
    experiment_id: int
    experiment_name: str
    trial_id: int
    step: int
    size: int
    validation: dict[str, Any]


@routes.get("/models")
def list_models(store: UnrefreshedStore) -> list[Model]:
    return [_model(row) for row in store.registry.all()]


@routes.post("/models")
def create_model(
    store: UnrefreshedStore,
    name: Annotated[str, _Name],
    description: Annotated[str, _Text] = "",
    workspace: Annotated[str | None, _Name] = None,
) -> Model:
    return _model(store.registry.create(name, description, {}, workspace))


@routes.get("/models/{model_id}")
def get_model(store: UnrefreshedStore, model_id: int) -> Model:
    return _model(store.registry.get(model_id))


@routes.get("/models/{model_id}/versions")
def list_versions(store: CurrentStore, model_id: int) -> list[ModelVersion]:
    """Newest first."""
    return [_version(store, row) for row in reversed(store.registry.versions(model_id))]


@routes.post("/models/{model_id}/versions")
def register_version(
    store: CurrentStore,
    model_id: int,
    checkpoint_uuid: Annotated[str, _Name],
    comment: Annotated[str, _Text] = "",
) -> ModelVersion:
    """Make a checkpoint the model's next version, which keeps it from being deleted."""
    return _version(store, store.registry.register(model_id, checkpoint_uuid, comment))


def _model(row: ModelRow) -> Model:
    return msgspec.convert({**msgspec.structs.asdict(row), "user": row.username}, Model)


def _version(store: Store, row: ModelVersionRow) -> ModelVersion:
    checkpoint = store.checkpoints.get(row.checkpoint_uuid)
    origin = {
        "experiment_id": checkpoint.experiment_id,
        "experiment_name": store.catalog.trial(checkpoint.trial_id).name,
        "trial_id": checkpoint.trial_id,
        "step": checkpoint.step,
        "size": sum(file.size for file in checkpoint.files.values()),
        "validation": checkpoint.validation or {},
    }
    return msgspec.convert({**msgspec.structs.asdict(row), **origin}, ModelVersion)

"""List and download checkpoints, artifacts, a trial's own folders and an experiment's code.

A download's `path` is a file, which comes by itself, or a folder, which comes as a tar.
"""

from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Query
from starlette.responses import Response, StreamingResponse

from undeterred.catalog.entities import ranking
from undeterred.catalog.results.folders import (
    ArtifactFolder,
    CheckpointFolder,
    ModelFolder,
    WorkingFolder,
)
from undeterred.catalog.rows import CheckpointState
from undeterred.catalog.store import Store
from undeterred.errors import CheckpointNotFound, NotFoundException, UndeterredError
from undeterred.journal.records import ArtifactKind, FileDigest
from undeterred.server.downloads import OPAQUE, download
from undeterred.server.responses import as_download
from undeterred.server.routing import CurrentStore, Routes
from undeterred.storage import snapshot
from undeterred.storage.files import is_utf8

routes = Routes("files")

_MAX_LISTED = 100_000
_TrialFolder = Literal["work", "model_dir"]
_Limit = Annotated[int, Query(ge=1, le=_MAX_LISTED)]


class CheckpointFiles(msgspec.Struct):
    """`files` has each file's size. `validation` is the one at its step, if there was one."""

    uuid: str
    step: int
    time: float
    attempt: int
    validation: dict[str, Any] | None
    metadata: dict[str, Any]
    files: dict[str, int]
    is_best: bool


class ArtifactFiles(msgspec.Struct):
    """`files` has each file's size. A reference has none, and a `target` instead."""

    name: str
    kind: ArtifactKind
    time: float
    metadata: dict[str, Any]
    files: dict[str, int]
    target: str | None


class FileListing(msgspec.Struct):
    """The size of each file by its path, for as many of the `total` as the limit allows."""

    total: int
    files: dict[str, int]


@routes.get("/trials/{trial_id}/checkpoints")
def list_checkpoints(store: CurrentStore, trial_id: int) -> list[CheckpointFiles]:
    """Those that still have files, oldest first. None `is_best` if none can be ranked."""
    experiment = store.catalog.experiment(store.catalog.trial(trial_id).experiment_id)
    rows, metric = store.checkpoints.of_trial(trial_id), experiment.metric
    ranked = ranking.rank_checkpoints(rows, metric, smaller_is_better=experiment.smaller_is_better)
    best = [c.uuid for c in ranked[:1] if ranking.value_of(c, metric) is not None]
    return [
        CheckpointFiles(
            *(c.uuid, c.step, c.time, c.attempt, c.validation, c.metadata, _sizes(c.files)),
            is_best=c.uuid in best,
        )
        for c in rows
    ]


@routes.get("/checkpoints/{uuid}/download")
def download_checkpoint(store: CurrentStore, uuid: str, path: str = "") -> Response:
    """A tar of it or of its folder `path`, or its file `path` by itself."""
    row = store.checkpoints.get(uuid)
    if row.state is CheckpointState.DELETED:
        raise CheckpointNotFound(f"Checkpoint {uuid} has been deleted.")
    folder = CheckpointFolder(uuid)
    return download(store.files, folder, _names(store, folder, row.files, path), path, uuid)


@routes.get("/trials/{trial_id}/artifacts")
def list_artifacts(store: CurrentStore, trial_id: int) -> list[ArtifactFiles]:
    store.catalog.trial(trial_id)
    return [
        ArtifactFiles(
            *(row.name, row.kind, row.time, row.metadata, _sizes(row.files)),
            target=row.location if row.kind is ArtifactKind.REFERENCE else None,
        )
        for row in store.artifacts.of_trial(trial_id)
    ]


@routes.get("/trials/{trial_id}/artifacts/download")
def download_artifact(store: CurrentStore, trial_id: int, name: str, path: str = "") -> Response:
    """A folder or a glob comes as a tar unless `path` names a file, and the rest as one file."""
    store.catalog.trial(trial_id)
    if (row := store.artifacts.find(trial_id, name)) is None:
        raise NotFoundException(f"Trial {trial_id} has no artifact {name!r}.")
    if row.kind is ArtifactKind.REFERENCE:
        raise UndeterredError(f"Artifact {name!r} only refers to {row.location}.")
    if not path and row.kind not in (ArtifactKind.FOLDER, ArtifactKind.GLOB):
        path = next(iter(row.files), "")
    folder = ArtifactFolder(trial_id, name, row.location)
    return download(store.files, folder, _names(store, folder, row.files, path), path, name)


@routes.get("/trials/{trial_id}/files")
def list_files(
    store: CurrentStore, trial_id: int, folder: _TrialFolder = "work", limit: _Limit = 10_000
) -> FileListing:
    """What it wrote or changed in its working folder, or in `model_dir`. Links are left out."""
    return _listing(_own_files(store, trial_id, folder), limit)


@routes.get("/trials/{trial_id}/files/download")
def download_files(
    store: CurrentStore, trial_id: int, folder: _TrialFolder = "work", path: str = ""
) -> Response:
    """A tar of the listed files or of those in the folder `path`, or the file `path` by itself."""
    own = WorkingFolder(trial_id) if folder == "work" else ModelFolder(trial_id)
    names = _own_files(store, trial_id, folder)
    return download(store.files, own, names, path, f"trial-{trial_id}-{folder}")


@routes.get("/experiments/{experiment_id}/code")
def list_code(store: CurrentStore, experiment_id: int, limit: _Limit = _MAX_LISTED) -> FileListing:
    files = snapshot.read(*store.files.code(experiment_id), is_utf8)
    return _listing({name: len(content) for name, content in files}, limit)


@routes.get("/experiments/{experiment_id}/code/download")
def download_code(store: CurrentStore, experiment_id: int, path: str = "") -> Response:
    """The snapshot as a tar.gz, or its file `path` by itself."""
    if not path:
        blocks = store.files.read_code(experiment_id)
        headers = as_download(f"exp-{experiment_id}_code.tar.gz")
        return StreamingResponse(blocks, media_type="application/gzip", headers=headers)
    for _, content in snapshot.read(*store.files.code(experiment_id), path.__eq__):
        return Response(content, media_type=OPAQUE, headers=as_download(PurePosixPath(path).name))
    raise NotFoundException(f"There is no file {path!r} in experiment {experiment_id}'s code.")


def _own_files(store: Store, trial_id: int, folder: str) -> dict[str, int]:
    """JSON holds only UTF-8."""
    sizes = (store.files.working if folder == "work" else store.files.model_dir)(trial_id)
    return {name: size for name, size in sizes.items() if is_utf8(name)}


def _names(
    store: Store, folder: CheckpointFolder | ArtifactFolder, recorded: Collection[str], path: str
) -> Collection[str]:
    """Those that may be downloaded. To send one file, the others need not be looked into."""
    return recorded if path in recorded and not path.endswith("/") else store.files.digests(folder)


def _sizes(files: Mapping[str, FileDigest]) -> dict[str, int]:
    return {name: file.size for name, file in files.items() if not name.endswith("/")}


def _listing(sizes: Mapping[str, int], limit: int) -> FileListing:
    return FileListing(len(sizes), dict(sorted(sizes.items())[:limit]))

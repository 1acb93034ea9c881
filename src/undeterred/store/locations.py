"""Turn a `checkpoint_storage` setting into the folder that checkpoints go to."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException, UndeterredError

IN_THE_STORE = "checkpoints"


def is_url(location: str) -> bool:
    """Whether a location in the catalog lies in a bucket. Any other is a folder's path."""
    return location.startswith(("s3://", "gs://", "az://"))


def for_checkpoints(setting: str | os.PathLike[str] | Mapping[str, Any]) -> str:
    """An absolute path, or one relative to the store."""
    if isinstance(setting, Mapping):
        kind = setting.get("type")
        if kind is None:
            return IN_THE_STORE
        if kind == "shared_fs":
            return _absolute(Path(setting["host_path"], setting.get("storage_path") or ""))
        if kind == "directory":
            return _absolute(Path(setting["container_path"]))
    else:
        kind, path = _split(setting)
        if kind == "file":
            return _absolute(path)
    raise InvalidExperimentException(
        f"checkpoint_storage of type {kind} is not supported: checkpoints go to folders only. "
        "Use type shared_fs or directory, or leave it out to keep them in the store."
    )


def for_artifacts(output_uri: str | os.PathLike[str]) -> str:
    kind, path = _split(output_uri)
    if kind != "file":
        raise UndeterredError(
            f"An output_uri that begins {kind}:// is not supported: artifacts go to folders only. "
            "Give a folder, or leave it out to keep them in the store."
        )
    return _absolute(path)


def _split(place: str | os.PathLike[str]) -> tuple[str, Path]:
    kind, separator, path = os.fspath(place).partition("://")
    return (kind, Path(path)) if separator else ("file", Path(place))


def _absolute(path: Path) -> str:
    return str(path.expanduser().absolute())

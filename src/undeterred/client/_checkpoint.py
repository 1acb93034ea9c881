import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from undeterred.catalog.results.folders import CheckpointFolder
from undeterred.catalog.rows import CheckpointRow
from undeterred.catalog.rows import CheckpointState as StoredState
from undeterred.client import _downloads, _metrics
from undeterred.client._enums import CheckpointState, DownloadMode
from undeterred.client._metrics import TrialMetrics
from undeterred.config import masked
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest, names, warn_unused
from undeterred.storage import files
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.tracking.values import plain


@dataclasses.dataclass(frozen=True)
class CheckpointTrainingMetadata:
    """Where a checkpoint came from. `validation_metrics["avgMetrics"]` is empty if it has none."""

    experiment_config: dict[str, Any]
    experiment_id: int
    trial_id: int
    hparams: dict[str, Any]
    validation_metrics: dict[str, Any]


class Checkpoint:
    """A saved checkpoint. Its attributes keep their values until `reload` or an edit.

    They are `uuid`, `state`, `report_time`, `metadata`, `resources` (each file's size in bytes, by
    path), `task_id` and `allocation_id`.
    """

    def __init__(self, home: Home, row: CheckpointRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        row = self._row
        return f"Checkpoint(uuid={row.uuid!r}, trial_id={row.trial_id}, step={row.step})"

    def reload(self) -> None:
        """Read the attributes again."""
        with connect(self._home) as service:
            self._take(service.checkpoints.get(self.uuid))

    @property
    def training(self) -> CheckpointTrainingMetadata:
        """The experiment, trial and validation that the checkpoint came from."""
        row = self._row
        with connect(self._home) as service:
            config = masked(service.catalog.experiment(row.experiment_id).config)
            hparams = service.catalog.trial(row.trial_id).hparams
        validation = {"avgMetrics": row.validation or {}}
        return CheckpointTrainingMetadata(
            config, row.experiment_id, row.trial_id, hparams, validation
        )

    def download(
        self, path: str | os.PathLike[str] | None = None, mode: DownloadMode = DownloadMode.AUTO
    ) -> str:
        """Copy the files out, check each against its SHA-256, and return the folder.

        A folder that holds the same checkpoint is completed. One that holds another, or a changed
        copy, raises `StorageError` and is left alone.

        Args:
            path: The folder, by default `checkpoints/<uuid>`.
            mode: Has no effect. Files come through the server if there is one.
        """
        if DownloadMode(mode) is (DownloadMode.DIRECT if self._home.url else DownloadMode.MASTER):
            warn_unused("files come through the server if there is one, else directly", mode=mode)
        target = Path("checkpoints", self.uuid) if path is None else Path(path).expanduser()
        with connect(self._home) as service:
            self._take(service.checkpoints.get(self.uuid))
            row = self._row
            if row.state is not StoredState.DELETED:
                listed = service.files.digests(CheckpointFolder(self.uuid))
                row = msgspec.structs.replace(row, files=listed)
            _downloads.download_checkpoint(service.files, row, target)
        return str(target)

    def add_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Set the top-level keys in `metadata`, and keep the others. Later downloads carry them."""
        self._edit_metadata(plain(dict(metadata)), ())

    def remove_metadata(self, keys: Iterable[str]) -> None:
        """Remove top-level `keys` from the metadata."""
        self._edit_metadata({}, names(keys))

    def write_metadata_file(self, path: str | os.PathLike[str]) -> None:
        """Write the metadata to `path`, as JSON."""
        with writing_to(Path(path)):
            files.write_metadata(Path(path), self.metadata)

    def delete(self) -> None:
        """Remove the checkpoint's files, and leave it as `DELETED`.

        This is refused for a checkpoint that is registered, that an unfinished experiment
        warm-starts from, or that an unfinished trial would resume from.
        """
        with connect(self._home) as service:
            service.delete.checkpoint(self.uuid)
            self._take(service.checkpoints.get(self.uuid))

    def remove_files(self, globs: Iterable[str]) -> None:
        """Remove some files, on the terms of `delete`, and leave it as `PARTIALLY_DELETED`.

        Args:
            globs: Patterns that start at the checkpoint's folder. `**` crosses folders, and each
                must match something. `metadata.json` goes only with the last other file.
        """
        if not (globs := names(globs)):
            raise InvalidRequest("Give at least one glob.")
        with connect(self._home) as service:
            service.delete.checkpoint_files(self.uuid, globs)
            self._take(service.checkpoints.get(self.uuid))

    def get_metrics(self, group: str | None = None) -> Iterator[TrialMetrics]:
        """Yield the reports of the trials that used this checkpoint, in one `group` or all."""
        with connect(self._home) as service:
            return _metrics.iter_reports(self._home, service.checkpoints.users(self.uuid), group)

    def _edit_metadata(self, added: Mapping[str, Any], removed: Sequence[str]) -> None:
        with connect(self._home) as service:
            service.checkpoints.edit_metadata(self.uuid, added, removed)
            self._take(service.checkpoints.get(self.uuid))

    def _take(self, row: CheckpointRow) -> None:
        self._row = row
        self.uuid = row.uuid
        self.task_id = f"{row.experiment_id}.{row.trial_id}"
        self.allocation_id = f"{self.task_id}.{row.attempt}"
        self.report_time = _metrics.utc(row.time).isoformat()
        self.resources = {name: file.size for name, file in row.files.items()}
        self.metadata = row.metadata
        self.state = CheckpointState[row.state.name]

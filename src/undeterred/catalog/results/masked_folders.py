"""A store's files as users get them: without credential files, and with secrets masked."""

import logging
from collections.abc import Sequence

from undeterred.catalog.entities.checkpoints import Checkpoints
from undeterred.catalog.entities.experiments import Catalog
from undeterred.catalog.results.attachments import Artifacts
from undeterred.catalog.results.folders import (
    ArtifactFolder,
    CheckpointFolder,
    Files,
    Folder,
    ModelFolder,
    WorkingFolder,
)
from undeterred.catalog.results.masks import Masks
from undeterred.errors import NotFoundException
from undeterred.journal.records import FileDigest
from undeterred.storage import private_files
from undeterred.storage.backend import FileFacts, StoredFile
from undeterred.storage.masked_files import FileMask
from undeterred.system.home import Home

logger = logging.getLogger(__name__)


class MaskedFiles(Files):
    def __init__(
        self,
        home: Home,
        catalog: Catalog,
        checkpoints: Checkpoints,
        artifacts: Artifacts,
        masks: Masks,
    ) -> None:
        super().__init__(home, catalog, checkpoints, artifacts)
        self._masks = masks

    def working(self, trial_id: int, include_code: bool = False) -> dict[str, int]:
        return self._public(WorkingFolder(trial_id), super().working(trial_id, include_code))

    def model_dir(self, trial_id: int) -> dict[str, int]:
        return self._public(ModelFolder(trial_id), super().model_dir(trial_id))

    def digests(self, folder: CheckpointFolder | ArtifactFolder) -> dict[str, FileDigest]:
        recorded = super().digests(folder)
        shown = self._mask(folder).digests(super().members(folder, [*recorded]), recorded)
        changed = (name for name in recorded if shown.get(name) != recorded[name])
        if names := [name for name in changed if "__pycache__/" not in name]:
            logger.warning("For their secrets, these are masked or left out: %s.", ", ".join(names))
        return shown

    def code(self, experiment_id: int) -> tuple[Home, str]:
        stored = super().code(experiment_id)
        masked = self._masks.code(experiment_id)
        return (masked.home, masked.snapshot) if masked else stored

    def describe(self, folder: Folder, names: Sequence[str]) -> dict[str, FileFacts]:
        return {name: file.facts() for name, file in super().members(folder, names).items()}

    def members(self, folder: Folder, names: Sequence[str]) -> dict[str, StoredFile]:
        stored, mask = super().members(folder, names), self._mask(folder)
        is_private = None
        if isinstance(folder, WorkingFolder | ModelFolder):
            is_private = private_files.is_private_in(self._loose(folder))
        members = {}
        for name, file in stored.items():
            if (is_private and is_private(name)) or not (shown := mask.shown(name, file)):
                raise NotFoundException(f"{name!r} holds credentials, and never leaves the store.")
            members[name] = shown
        return members

    def _public(self, folder: WorkingFolder | ModelFolder, sizes: dict[str, int]) -> dict[str, int]:
        is_private = private_files.is_private_in(self._loose(folder))
        return {name: size for name, size in sizes.items() if not is_private(name)}

    def _mask(self, folder: Folder) -> FileMask:
        if isinstance(folder, CheckpointFolder):
            return self._masks.files(self._checkpoints.get(folder.uuid).experiment_id)
        return self._masks.files(self._catalog.trial(folder.trial_id).experiment_id)

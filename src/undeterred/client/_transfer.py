"""Move experiments between stores as archives, and import Determined's checkpoints."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from undeterred.archive.importing import ImportedExperiment
from undeterred.catalog.rows import CheckpointState
from undeterred.client._checkpoint import Checkpoint
from undeterred.errors import CheckpointNotFound
from undeterred.service import foreign_checkpoints
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest, as_id, logger
from undeterred.service.foreign_checkpoints import ForeignCheckpoint
from undeterred.service.operations import Service
from undeterred.storage import files
from undeterred.system.home import Home


def export_experiments(ids: int | Iterable[int], path: str | os.PathLike[str]) -> None:
    """Write experiments that are not running, with all their results and files, to an archive.

    Args:
        ids: An experiment's id, or several.
        path: The file to create.
    """
    listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    chosen = sorted(set(map(as_id, listed)))
    if not chosen:
        raise InvalidRequest("There are no experiments to export.")
    with connect() as service:
        service.export_archive(chosen, Path(path).expanduser())


def import_experiments(path: str | os.PathLike[str]) -> list[ImportedExperiment]:
    """Add the experiments in the archive at `path`, under new ids.

    Those that the store already has stay as they are.
    """
    with connect() as service:
        return service.import_archive(Path(path).expanduser())


@dataclasses.dataclass(frozen=True)
class ImportResult:
    """The checkpoints that an import `added`, and those that were `present` already.

    `skipped` gives the reason for each folder that was passed over.
    """

    added: list[Checkpoint]
    present: list[Checkpoint]
    skipped: dict[Path, str]


def import_checkpoints(home: Home, folder: Path) -> ImportResult:
    if not folder.is_dir():
        raise CheckpointNotFound(f"There is no folder {folder}.")
    found, skipped = foreign_checkpoints.find(folder.resolve())
    for path, reason in skipped.items():
        _warn_skipped(path, reason)
    if not found:
        raise CheckpointNotFound(f"Found no checkpoint to import in {folder}.")

    with connect(home) as service:
        new: dict[str, ForeignCheckpoint] = {}
        present: dict[str, Checkpoint] = {}
        for one in found:
            try:
                row = service.checkpoints.get(one.uuid)
            except CheckpointNotFound:
                row = None
            if row and row.state is not CheckpointState.DELETED:
                present[one.uuid] = Checkpoint(home, row)
            elif (
                obstacle := "it was deleted from this store"
                if row
                else _obstacle(service, one, new)
            ):
                skipped[one.folder] = obstacle
                _warn_skipped(one.folder, obstacle)
            else:
                new[one.uuid] = one

        trials = defaultdict(list)
        for one in sorted(new.values(), key=_original_order):
            trials[one.identity].append(one)
        for checkpoints in trials.values():
            described = [dataclasses.replace(one, rewritten={}) for one in checkpoints]
            service.imports.add_checkpoints(described, _content(checkpoints))
        rows = [service.checkpoints.get(one.uuid) for own in trials.values() for one in own]
    return ImportResult([Checkpoint(home, row) for row in rows], [*present.values()], skipped)


def _warn_skipped(folder: Path, reason: str) -> None:
    logger.warning("Skipped %s: %s.", folder, reason)


def _obstacle(
    service: Service, one: ForeignCheckpoint, new: dict[str, ForeignCheckpoint]
) -> str | None:
    if one.uuid in new:
        return f"it has the same UUID as {new[one.uuid].folder}"
    if place := service.imports.in_the_way(one.uuid):
        return f"{place} is where its copy belongs, so move that out of the store"
    return None


def _original_order(one: ForeignCheckpoint) -> tuple[int, int, int, float]:
    return one.experiment_id or 0, one.trial_id or 0, one.step, one.time


def _content(checkpoints: Sequence[ForeignCheckpoint]) -> Iterator[bytes]:
    for one in checkpoints:
        for name in (name for name in one.names if not name.endswith("/")):
            if name in one.rewritten:
                yield from filter(None, [one.rewritten[name]])
            else:
                yield from files.blocks(one.folder / name)
            yield b""

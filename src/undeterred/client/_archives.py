"""Move experiments between stores, by way of an archive."""

import os
from collections.abc import Iterable
from pathlib import Path

from undeterred.archive.importing import ImportedExperiment
from undeterred.client._arguments import as_id
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest


def export_experiments(ids: int | Iterable[int], path: str | os.PathLike[str]) -> None:
    """Write experiments that are not running, with all their results and files, to a new file."""
    listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    chosen = sorted(set(map(as_id, listed)))
    if not chosen:
        raise InvalidRequest("There are no experiments to export.")
    with connect() as service:
        service.export_archive(chosen, Path(path).expanduser())


def import_experiments(path: str | os.PathLike[str]) -> list[ImportedExperiment]:
    """Add an archive's experiments under new ids. Those that the store has stay as they are."""
    with connect() as service:
        return service.import_archive(Path(path).expanduser())

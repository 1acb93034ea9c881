"""Copy TensorBoard's runs into the store, as a script would have recorded them."""

import dataclasses
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred.client import _event_files
from undeterred.client._facets.imports import Event, LogFolder, bytes_read, imported_runs
from undeterred.client._messages import logger
from undeterred.client._stores import opened
from undeterred.errors import NotFoundException
from undeterred.store.home import Home
from undeterred.store.intake import records
from undeterred.store.rows import require_name
from undeterred.tracking.summaries import records_of


@dataclasses.dataclass(frozen=True)
class ImportedRun:
    """`name` is the path of its folder, from the one that was imported."""

    experiment_id: int
    trial_id: int
    name: str
    new_events: int


def import_tensorboard(
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    project: str | None = None,
    workspace: str | None = None,
) -> list[ImportedRun]:
    """Make a log folder an experiment, with a trial for each of its runs.

    Importing the same folder again adds only what has been written since. `name`, which defaults
    to the folder's, `project` and `workspace` apply when the experiment is created.
    """
    folder = Path(path).expanduser().resolve()
    name = folder.name if name is None else name
    require_name("experiment's name", name)
    home = Home.from_environment()
    # A server is sent folders from many machines, where the same path holds different runs.
    identity = f"{socket.gethostname()}:{folder}" if home.url else str(folder)
    described, counts = LogFolder(identity, name, project, workspace), {}
    with opened(home) as store:
        earlier = imported_runs(store.catalog, identity)
        for run, files in _event_files.find_runs(folder).items():
            events = _unread(folder / run, files, bytes_read(earlier.get(run)))
            counts[run] = store.imports.add_events(described, run, events)
        trials = imported_runs(store.catalog, identity)
    if not (found := [run for run in counts if run in trials]):
        raise NotFoundException(f"Found no TensorBoard events to import in {folder}.")
    return [ImportedRun(trials[r].experiment_id, trials[r].id, r, counts[r]) for r in found]


def _unread(folder: Path, files: Mapping[Path, str], read: Mapping[str, int]) -> Iterator[Event]:
    """The events that hold something to keep."""
    for path, group in files.items():
        file = str(path.relative_to(folder))
        for event, end in _event_files.events(path, read.get(file, 0)):
            if translated := _translated(event, group, path):
                yield Event(file, end, translated)


def _translated(event: Any, group: str, path: Path) -> list[Any]:
    try:
        found = list(records_of(event.summary, event.step, event.wall_time))
    except (OSError, ValueError, struct.error) as error:
        logger.warning("Skipped an event at step %d in %s: %s", event.step, path, error)
        return []
    return found if group == records.TRAINING else [_in_group(one, group) for one in found]


def _in_group(record: records.Record, group: str) -> records.Record:
    if isinstance(record, records.Scalars):
        return msgspec.structs.replace(record, group=group)
    if isinstance(record, records.Media):  # These have no groups.
        return msgspec.structs.replace(record, title=f"{group} {record.title}")
    return record

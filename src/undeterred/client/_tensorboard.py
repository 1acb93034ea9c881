"""Copy TensorBoard's runs into the store, as a script would have recorded them."""

import dataclasses
import os
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.catalog.rows import require_name
from undeterred.errors import NotFoundException
from undeterred.journal import records
from undeterred.service import event_files, event_runs
from undeterred.service.access import connect
from undeterred.service.arguments import logger
from undeterred.service.event_runs import HPARAMS_TAG, EventFile
from undeterred.service.imports import Event, LogFolder, bytes_read
from undeterred.system.home import Home
from undeterred.tracking.summaries import records_of
from undeterred.tracking.values import plain

_HPARAMS_FILE = "hparams.yaml"


@dataclasses.dataclass(frozen=True)
class ImportedRun:
    """A TensorBoard run that became a trial. `name` is its folder's path within the import."""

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
    """Make a TensorBoard log folder an experiment, with a trial for each of its runs.

    Importing the same folder again adds only what has been written since.

    Args:
        path: The log folder.
        name: The experiment's name when it is created, by default the folder's.
        project: Its project when it is created.
        workspace: Its workspace when it is created.
    """
    folder = Path(path).expanduser().resolve()
    name = folder.name if name is None else name
    require_name("experiment's name", name)
    home = Home.from_environment()
    # A server is sent folders from many machines, where the same path holds different runs.
    identity = f"{socket.gethostname()}:{folder}" if home.url else str(folder)
    described, counts = LogFolder(identity, name, project, workspace), {}
    with connect(home) as service:
        earlier = service.imports.runs(identity)
        read = {run: bytes_read(trial) for run, trial in earlier.items()}
        for run, files in event_runs.find_runs(folder, read).items():
            events = _unread(folder / run, files, read.get(run, {}))
            counts[run] = service.imports.add_events(described, run, events)
        trials = service.imports.runs(identity)
    if not (found := [run for run in counts if run in trials]):
        raise NotFoundException(f"Found no TensorBoard events to import in {folder}.")
    return [ImportedRun(trials[r].experiment_id, trials[r].id, r, counts[r]) for r in found]


def _unread(folder: Path, files: Sequence[EventFile], read: Mapping[str, int]) -> Iterator[Event]:
    """The events that hold something to keep, and then Lightning's hyperparameters."""
    skipped: set[str] = set()
    for file in files:
        name = os.path.relpath(file.path, folder)
        for event, end in event_files.events(file.path, read.get(name, 0)):
            if file.is_purged(event):
                continue
            if found := _translated(event, file):
                yield Event(name, end, found)
            else:
                skipped.update(value.tag for value in event.summary.value)
    if tags := sorted(tag for tag in skipped if not tag.startswith(HPARAMS_TAG)):
        logger.warning("These cannot be imported from %s: %s.", folder, ", ".join(tags))
    if _HPARAMS_FILE not in read and (hparams := _saved_hparams(folder / _HPARAMS_FILE)):
        yield Event(_HPARAMS_FILE, 1, [records.Hparams(hparams)])


def _translated(event: Any, file: EventFile) -> list[Any]:
    for value in event.summary.value if file.renamed else ():
        value.tag = file.renamed.get(value.tag, value.tag)
    try:
        found = list(records_of(event.summary, event.step, event.wall_time))
    except (OSError, ValueError, struct.error) as error:
        logger.warning("Skipped an event at step %d in %s: %s", event.step, file.path, error)
        return []
    for record in found:
        if isinstance(record, records.Scalars):
            record.group = file.group
        elif isinstance(record, records.Media) and file.group != records.TRAINING:
            record.title = f"{file.group} {record.title}"  # Media have no groups.
    return found


def _saved_hparams(path: Path) -> dict[str, Any]:
    """Lightning's file has lists and sections whole, where its events have them as text or not."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        text = path.read_text(encoding="utf-8").replace("!!python/tuple", "")
        saved = plain(YAML(typ="safe").load(text))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, YAMLError):
        logger.warning("%s is not imported, as it holds more than plain YAML.", path)
        return {}
    return saved if isinstance(saved, dict) else {}

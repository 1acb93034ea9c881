"""Copy TensorBoard's runs into the store, as a script would have recorded them."""

import contextlib
import dataclasses
import itertools
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred.client import _event_files
from undeterred.client._messages import logger
from undeterred.client._stores import opened
from undeterred.errors import NotFoundException
from undeterred.store import records, scripts
from undeterred.store.archive.importing import import_lock
from undeterred.store.home import Home
from undeterred.store.link import Link
from undeterred.store.rows import TrialRow, require_name
from undeterred.store.store import Store
from undeterred.tracking.summaries import records_of

# In an experiment's config it gives the folder. In a trial's metadata it gives the run, and how
# many bytes of each of its files have been imported.
_KEY = "tensorboard"
_EVENTS_BETWEEN_MARKS = 1000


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
    config = {"name": folder.name if name is None else name, _KEY: str(folder)}
    config |= {key: to for key, to in (("project", project), ("workspace", workspace)) if to}
    require_name("experiment's name", config["name"])
    home = Home.from_environment()
    with opened(home) as store, import_lock(home):
        store.refresh()
        earlier = _earlier_trials(store, folder)
        runs = _event_files.find_runs(folder).items()
        found = [_import_run(store, config, run, files, earlier.get(run)) for run, files in runs]
    if not any(found):
        raise NotFoundException(f"Found no TensorBoard events to import in {folder}.")
    return [run for run in found if run]


def _earlier_trials(store: Store, folder: Path) -> dict[str, TrialRow]:
    same = (one for one in store.catalog.experiments() if one.config.get(_KEY) == str(folder))
    trials = [trial for one in itertools.islice(same, 1) for trial in store.catalog.trials(one.id)]
    return {trial.metadata[_KEY]["run"]: trial for trial in trials if _KEY in trial.metadata}


def _import_run(
    store: Store,
    config: Mapping[str, str],
    run: str,
    files: Mapping[Path, str],
    earlier: TrialRow | None,
) -> ImportedRun | None:
    read: dict[str, int] = dict(earlier.metadata[_KEY]["read"]) if earlier else {}
    events = _unread(Path(config[_KEY], run), files, read)
    if (first := next(events, None)) is None:
        return ImportedRun(earlier.experiment_id, earlier.id, run, 0) if earlier else None

    identity = f"{_KEY}:{config[_KEY]}"
    spec = scripts.begin(store, config, {}, external_experiment_id=identity, external_trial_id=run)
    mark = records.Metadata({_KEY: {"run": run, "read": read}}, replace=False)
    outcome, count = records.Outcome.FAILED, 0
    try:
        with contextlib.closing(Link(spec)) as link, contextlib.ExitStack() as stack:
            stack.callback(link.append, mark)
            for file, end, translated in itertools.chain([first], events):
                for record in translated:
                    link.append(record)
                read[file] = end
                count += 1
                if count % _EVENTS_BETWEEN_MARKS == 0:
                    link.append(mark)
        outcome = records.Outcome.COMPLETED
    finally:
        store.inbox.ingest()  # A file at a time, so that other writers get their turn.
        scripts.finish(store, spec, outcome)
    return ImportedRun(spec.experiment_id, spec.trial_id, run, count)


def _unread(
    folder: Path, files: Mapping[Path, str], read: Mapping[str, int]
) -> Iterator[tuple[str, int, list[records.Record]]]:
    """For each event that holds something to keep: its file, where it ends, and its records."""
    for path, group in files.items():
        file = str(path.relative_to(folder))
        for event, end in _event_files.events(path, read.get(file, 0)):
            if translated := _translated(event, group, path):
                yield file, end, translated


def _translated(event: Any, group: str, path: Path) -> list[records.Record]:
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

"""Work out which of TensorBoard's event files make up each run.

To TensorBoard a folder is a run. But one writer spreads its events over side folders, and one
folder may hold the files of a run's restarts, of other ranks, or of quite different runs.
"""

import dataclasses
import functools
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.journal import records
from undeterred.service import event_files
from undeterred.service.arguments import logger
from undeterred.tracking.summaries import records_of

HPARAMS_TAG = "_hparams_/"

_GROUPS = {"train": records.TRAINING, "validation": records.VALIDATION}
# Other folders that are parts of a run, if one of those lies beside them.
_PARTS = ("val", "valid", "eval", "test", "metrics")
# Lightning begins each file with this point, also when it goes on from `fit` to `test`.
_PLACEHOLDER = ("hp_metric", 0, -1)
# The host and, from most writers, the process's id.
_PROCESS = re.compile(r"tfevents\.\d+\.(.*?(?:\.\d+(?=\.\d+(?:\D|$))|$))")
_CREATED = re.compile(r"\d+")


@dataclasses.dataclass
class _Span:
    """Where a series starts and ends, in steps and in time."""

    first: int
    last: int
    began: float
    ended: float
    count: int = 0

    @property
    def stride(self) -> float:
        return (self.last - self.first) / max(self.count - 1, 1)


@dataclasses.dataclass
class _Contents:
    spans: dict[str, _Span] = dataclasses.field(default_factory=dict)
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    began: float = math.inf
    restart_step: int | None = None
    has_ended_session: bool = False


@dataclasses.dataclass(eq=False)
class EventFile:
    """An event file, with what its events become in their run."""

    path: Path
    group: str = records.TRAINING
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    purged_from: float = math.inf

    def is_purged(self, event: Any) -> bool:
        """Whether a restart has done an event's work again. Hyperparameters are no work."""
        tags = (value.tag for value in event.summary.value)
        return event.step >= self.purged_from and not any(t.startswith(HPARAMS_TAG) for t in tags)

    @functools.cached_property
    def process(self) -> str:
        found = _PROCESS.search(self.path.name)
        return found[1] if found else self.path.name

    @functools.cached_property
    def created(self) -> list[int]:
        """The second, and then the numbers that order one process's files."""
        return [*map(int, _CREATED.findall(self.path.name.partition("tfevents")[2]))]

    @functools.cached_property
    def contents(self) -> _Contents:
        found = _Contents()
        for event, _ in event_files.events(self.path, 0):
            step, time = event.step, event.wall_time
            found.began = min(found.began, time)
            if event.session_log.status == event.session_log.START:
                found.restart_step = step
            for value in event.summary.value:
                if (value.tag, step, value.simple_value) == _PLACEHOLDER:
                    continue
                if not value.tag.startswith(HPARAMS_TAG):
                    span = found.spans.setdefault(value.tag, _Span(step, step, time, time))
                    span.last, span.ended, span.count = step, time, span.count + 1
                    continue
                found.has_ended_session |= value.tag.endswith("session_end_info")
                for record in records_of(event.summary, step, time):
                    found.hparams |= record.values if isinstance(record, records.Hparams) else {}
        return found


class _Run:
    """Files that belong together: at first those of one writer, and later of its restarts too."""

    def __init__(self, files: Iterable[EventFile] = ()) -> None:
        self.files: list[EventFile] = []
        self.spans: dict[tuple[str, str], _Span] = {}
        self.hparams: dict[str, Any] = {}
        self.add(files)

    def add(self, files: Iterable[EventFile]) -> None:
        for file in files:
            self.files.append(file)
            self.hparams |= file.contents.hparams
            for tag, span in file.contents.spans.items():
                series = file.group, file.renamed.get(tag, tag)
                known = self.spans.setdefault(series, dataclasses.replace(span, count=0))
                known.last, known.ended = span.last, span.ended
                known.count += span.count

    def is_continued_by(self, writer: "_Run") -> bool:
        """Whether a later writer adds to this run, and is not another rank or another run."""
        shared = [(self.spans[key], new) for key, new in writer.spans.items() if key in self.spans]
        if not shared:
            return _agree([self.hparams, writer.hparams])
        if any(new.began < old.ended for old, new in shared):
            return False
        if writer.files[0].contents.restart_step is not None or self._trains_during(writer):
            return True
        old, new = max(shared, key=lambda pair: pair[1].count)
        if new.first > old.last:
            return True
        if not _agree([self.hparams, writer.hparams]):
            return False
        adds_more = self.spans.keys() != writer.spans.keys() and self.has_process_of(writer)
        if adds_more and new.first == old.last > 0:  # Such as an evaluation after training.
            return True
        # A run that logs less often begins at a later step, and yet from the start.
        return new.first > max(old.first, 0 if new.stride == old.stride else new.stride)

    def _trains_during(self, writer: "_Run") -> bool:
        """Whether the writer is a part, such as `validation`, of training that was under way."""
        began = min(span.began for span in writer.spans.values())
        return writer.files[0].group != records.TRAINING and any(
            file.contents.began <= began <= span.ended
            for file in self.files
            if file.group == records.TRAINING
            for span in file.contents.spans.values()
        )

    def has_process_of(self, writer: "_Run") -> bool:
        return any(file.process == writer.files[0].process for file in self.files)


def find_runs(root: Path, imported: Mapping[str, Collection[str]]) -> dict[str, list[EventFile]]:
    """Return the files of each run, oldest first, by its folder's path from `root`.

    A folder's further runs are numbered, as in `logs (2)`. `imported` has the files that earlier
    imports read, by run and as paths from the run's name. They stay where they went.
    """
    homes = {
        Path(os.path.normpath(root / run / name)): run
        for run, names in imported.items()
        for name in names
    }
    folders = defaultdict(list)
    for file in sorted(map(EventFile, event_files.find(root)), key=lambda file: file.created):
        folders[file.path.parent].append(file)
    separate = {root / run for run in imported}
    sides = _take_side_files(folders, separate)
    _take_parts(folders, separate, root)

    runs: defaultdict[str, list[EventFile]] = defaultdict(list)
    taken = {*imported, *(str(folder.relative_to(root)) for folder in folders)}
    for folder, files in folders.items():
        name = str(folder.relative_to(root))
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        is_free = name not in {homes.get(file.path) for file in files}
        names = itertools.chain([name] * is_free, (one for one in numbered if one not in taken))
        for run in _runs_of([[file, *sides.get(file, ())] for file in files], homes):
            home = next((homes[file.path] for file in run if file.path in homes), "") or next(names)
            for file in run:
                runs[homes.get(file.path, home)].append(file)
    return dict(sorted(runs.items()))


def _take_side_files(
    folders: dict[Path, list[EventFile]], separate: Collection[Path]
) -> dict[EventFile, list[EventFile]]:
    """Move what `add_scalars` and `add_hparams` wrote from their folders to their writer's file."""
    sides, sessions = defaultdict(list), defaultdict(list)
    for folder in sorted(folders.keys() - separate):
        if (folder / "hparams.yaml").exists():  # A run of Lightning's, however short.
            continue
        for file in [*folders[folder]]:
            above = (one for parent in folder.parents for one in reversed(folders.get(parent, ())))
            own = (one for one in above if one.process == file.process)
            if (owner := next((one for one in own if one.created <= file.created), None)) is None:
                continue
            spans, place = file.contents.spans, str(folder.relative_to(owner.path.parent))
            tag = next(iter(spans), "")
            if len(spans) == 1 and place.startswith((f"{tag.replace('/', '_')}_", f"{tag}/")):
                file.renamed = {tag: f"{tag}/{place[len(tag) + 1 :]}"}
                sides[owner].append(file)
                folders[folder].remove(file)
            elif file.contents.has_ended_session and all(s.first == s.last for s in spans.values()):
                sessions[owner].append(file)
    for owner, found in sessions.items():
        files = [file for file in found if file not in sides and file not in sessions]
        if _agree(file.contents.hparams for file in (owner, *files)):  # Or else it ran a sweep.
            for file in files:
                file.renamed = {tag: f"hparams/{tag}" for tag in owner.contents.spans}
                sides[owner].append(file)
                folders[file.path.parent].remove(file)
    return sides


def _take_parts(
    folders: dict[Path, list[EventFile]], separate: Collection[Path], root: Path
) -> None:
    """Move the files of folders such as Keras's `train` and `validation` to the folder above."""
    written = folders.keys() - {root}
    for folder in sorted(written):
        is_beside = any(folder.with_name(name) in written for name in _GROUPS)
        if folder.name in _GROUPS or (
            folder.name in _PARTS and is_beside and folder not in separate
        ):
            for file in folders[folder]:
                file.group = _GROUPS.get(folder.name, folder.name)
            folders.setdefault(folder.parent, []).extend(folders.pop(folder))


def _runs_of(
    writers: Sequence[list[EventFile]], homes: Mapping[Path, str]
) -> list[list[EventFile]]:
    """Divide one folder's writers, each a file and its side files, into runs."""
    if len(writers) <= 1:  # The common case needs no second reading.
        return [*writers]
    runs: list[_Run] = []
    by_home: dict[str, _Run] = {}
    for writer in sorted(map(_Run, writers), key=lambda w: min(f.contents.began for f in w.files)):
        if not (writer.spans or writer.hparams or writer.files[0].contents.restart_step):
            continue
        if home := next((homes[file.path] for file in writer.files if file.path in homes), None):
            run = by_home.get(home)
        else:
            likeliest = sorted(runs, key=lambda run: run.has_process_of(writer))[::-1]
            run = next((run for run in likeliest if run.is_continued_by(writer)), None)
        if run is None:
            runs.append(run := _Run())
        if home:
            by_home[home] = run
        _purge(run, writer.files[0], homes)
        run.add(writer.files)
    return [run.files for run in runs]


def _purge(run: _Run, restart: EventFile, imported: Collection[Path]) -> None:
    """As TensorBoard does, drop what was written at or after the `purge_step` of a restart."""
    if (step := restart.contents.restart_step) is None:
        return
    for file in (file for file in run.files if file.group == restart.group):
        file.purged_from = min(file.purged_from, step)
        repeats = any(span.last >= step for span in file.contents.spans.values())
        if repeats and file.path in imported and restart.path not in imported:
            logger.warning(
                "%s repeats steps from %d, which an earlier import keeps.", restart.path, step
            )


def _agree(settings: Iterable[Mapping[str, Any]]) -> bool:
    """Whether no hyperparameter has two values. As text, NaN equals itself."""
    seen: dict[str, str] = {}
    pairs = ((name, repr(value)) for one in settings for name, value in one.items())
    return all(seen.setdefault(name, value) == value for name, value in pairs)

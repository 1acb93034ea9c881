"""Record what other tools wrote, as a script would have. Their files are read by the caller."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import msgspec

from undeterred.catalog.entities.experiments import Catalog
from undeterred.catalog.rows import TrialRow, require_name
from undeterred.catalog.runs import scripts
from undeterred.catalog.store import Store
from undeterred.errors import CheckpointNotFound
from undeterred.journal import records
from undeterred.link.base import Link, open_link
from undeterred.service.arguments import InvalidRequest
from undeterred.service.foreign_checkpoints import ForeignCheckpoint
from undeterred.storage import files
from undeterred.system.disk import writing_to
from undeterred.system.home import IN_THE_STORE
from undeterred.system.permissions import import_lock

# In an experiment's config it gives the folder. In a trial's metadata it gives the run, and how
# many bytes of each of its files have been imported.
TENSORBOARD = "tensorboard"
_EVENTS_BETWEEN_MARKS = 1000


class Event(msgspec.Struct, frozen=True):
    """A TensorBoard event as records, with the offset in its file at which it ends."""

    file: str
    end: int
    content: list[records.Scalars | records.Media | records.LogLines | records.Hparams]


class LogFolder(msgspec.Struct, frozen=True):
    """A TensorBoard log folder. Fields other than `identity` apply only to its first import."""

    identity: str
    name: str
    project: str | None
    workspace: str | None


class Imports:
    """Imports run one at a time, and each skips what the store already has."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def in_the_way(self, uuid: str) -> str | None:
        """What lies where a checkpoint of that name would be stored."""
        place = self._store.home.locate(IN_THE_STORE) / uuid
        return str(place) if "/" not in uuid and place.exists() else None

    def add_checkpoints(self, ones: list[ForeignCheckpoint], content: Iterator[bytes]) -> None:
        """Add one trial's checkpoints. `content` has their files in turn, each ended by `b""`."""
        if not ones:
            raise InvalidRequest("There are no checkpoints to import.")
        for one in ones:
            one.require_sound()
        store, first = self._store, ones[0]
        name = first.config.get("name") or first.config.get("description") or "Imported checkpoints"
        experiment, trial = first.identity
        with import_lock(store.home):
            store.refresh()
            spec = scripts.begin(
                store,
                {**first.config, "name": name},
                first.hparams,
                external_experiment_id=experiment,
                external_trial_id=trial,
            )
            outcome = records.Outcome.FAILED
            try:
                with contextlib.closing(open_link(spec)) as link:
                    ids = {"experiment_id": first.experiment_id, "trial_id": first.trial_id}
                    link.append(records.Metadata({"determined": ids}, replace=False))
                    self._report_validations(link, ones)
                    for one in ones:
                        self._copy(link, one, content)
                outcome = records.Outcome.COMPLETED
            finally:
                scripts.finish(store, spec, outcome)
                store.checkpoints.order_by_step(spec.trial_id)

    def runs(self, identity: str) -> dict[str, TrialRow]:
        """The trials that a log folder has become, by run."""
        return _imported_runs(self._store.masked.catalog, identity)

    def add_events(self, folder: LogFolder, run: str, events: Iterator[Event]) -> int:
        """Add events to a run's trial, and return how many were new."""
        require_name("experiment's name", folder.name)
        store = self._store
        places = {"project": folder.project, "workspace": folder.workspace}
        config = {"name": folder.name, TENSORBOARD: folder.identity}
        config |= {key: place for key, place in places.items() if place}
        with import_lock(store.home):
            store.refresh()
            read = bytes_read(_imported_runs(store.catalog, folder.identity).get(run))
            new = (event for event in events if event.end > read.get(event.file, 0))
            if (first := next(new, None)) is None:
                return 0
            identity = f"{TENSORBOARD}:{folder.identity}"
            spec = scripts.begin(
                store, config, {}, external_experiment_id=identity, external_trial_id=run
            )
            mark = records.Metadata({TENSORBOARD: {"run": run, "read": read}}, replace=False)
            outcome, count = records.Outcome.FAILED, 0
            try:
                with contextlib.closing(open_link(spec)) as link, contextlib.ExitStack() as stack:
                    stack.callback(link.append, mark)
                    for count, event in enumerate(itertools.chain([first], new), start=1):
                        for record in event.content:
                            link.append(record)
                        read[event.file] = event.end
                        if count % _EVENTS_BETWEEN_MARKS == 0:
                            link.append(mark)
                outcome = records.Outcome.COMPLETED
            finally:
                store.ingester.ingest()  # A file at a time, so that other writers get their turn.
                scripts.finish(store, spec, outcome)
            return count

    def _report_validations(self, link: Link, new: Sequence[ForeignCheckpoint]) -> None:
        """Repeat earlier imports' too: a report hides earlier attempts' from its step on."""
        earlier = self._store.results.reports(link.spec.trial_id, records.VALIDATION)
        reports = {row.step: (row.time, row.metrics) for row in earlier}
        reports |= {one.step: (one.time, one.validation) for one in new if one.validation}
        for step in sorted(reports):
            link.append(records.Report(records.VALIDATION, step, *reports[step]))

    def _copy(self, link: Link, one: ForeignCheckpoint, content: Iterator[bytes]) -> None:
        if self._has(one.uuid) or self.in_the_way(one.uuid):
            for _ in (name for name in one.names if not name.endswith("/")):
                sum(map(len, _next_file(content)))
            return
        target = link.begin_checkpoint(one.uuid)
        with writing_to(target):
            for name in one.names:
                if name.endswith("/"):
                    (target / name).mkdir()
                else:
                    files.write(target / name, _next_file(content))
        link.commit_checkpoint(target, one.step, one.time, one.metadata)

    def _has(self, uuid: str) -> bool:
        try:
            return bool(self._store.checkpoints.get(uuid))
        except CheckpointNotFound:
            return False


def _imported_runs(catalog: Catalog, identity: str) -> dict[str, TrialRow]:
    same = (one for one in catalog.experiments() if one.config.get(TENSORBOARD) == identity)
    trials = [trial for one in itertools.islice(same, 1) for trial in catalog.trials(one.id)]
    return {t.metadata[TENSORBOARD]["run"]: t for t in trials if TENSORBOARD in t.metadata}


def bytes_read(trial: TrialRow | None) -> dict[str, int]:
    return dict(trial.metadata[TENSORBOARD]["read"]) if trial else {}


def _next_file(content: Iterator[bytes]) -> Iterator[bytes]:
    for block in content:
        if not block:
            return
        yield block
    raise InvalidRequest("The content ends before the last of the checkpoint's files does.")

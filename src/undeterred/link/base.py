"""The one narrow interface through which a running trial reaches the store."""

import contextlib
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from undeterred.errors import CheckpointNotFound
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.records import StepCounts
from undeterred.journal.spec import (
    SPEC_VARIABLE,
    AttemptSpec,
    Placement,
    asked_for_checkpoint,
    managed_spec,
)
from undeterred.link.background import BackgroundIngestion
from undeterred.storage import files, locations
from undeterred.storage.backend import StorageBackend, staging_in
from undeterred.storage.code_copies import CheckpointCode
from undeterred.system import forks, interrupts
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.system.masking import Masker

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow, TrialRow
    from undeterred.catalog.store import Store

# With the spec's names, as whoever opens a link needs them, and pickled runs look for them here.
__all__ = [
    "SPEC_VARIABLE",
    "AttemptSpec",
    "Link",
    "Placement",
    "briefly_open",
    "delete_script",
    "end_script",
    "import_rows",
    "managed_spec",
    "open_link",
]


@contextlib.contextmanager
def briefly_open(home: Home) -> Iterator["Store"]:
    """The store, for a thread of ours in a process that may fork: the fork waits for it."""
    with interrupts.deferred(), forks.held_off:
        from undeterred.catalog.store import Store

        with Store.for_one_call(home, retries_outages=True) as store:
            yield store


def import_rows() -> Any:
    """The module `rows`, which brings SQLAlchemy: a fork waits for the import."""
    with forks.held_off:
        from undeterred.catalog import rows

    return rows


def open_link(spec: AttemptSpec) -> "Link":
    if spec.server and spec.managed:
        from undeterred.link.http.node_link import NodeLink

        return NodeLink(spec)
    if spec.server:
        from undeterred.link.http.link import RemoteLink

        return RemoteLink(spec)
    if spec.placement:
        from undeterred.link.files.link import SharedDiskLink

        return SharedDiskLink(spec)
    return Link(spec)


def end_script(
    home: Home, attempt_uuid: str, outcome: records.Outcome, error: str | None = None
) -> None:
    if home.url:
        from undeterred.link.http import scripts

        scripts.end(home, attempt_uuid, outcome, error)
    else:
        with briefly_open(home) as store:
            store.database.with_retries(store.attempts.end_script, attempt_uuid, outcome, error)


def delete_script(spec: AttemptSpec) -> None:
    """Delete the experiment that a script began by mistake, and has ended."""
    home = Home(Path(spec.home), spec.server)
    if home.url:
        from undeterred.link.http import scripts

        scripts.delete(home, spec.uuid)
    else:
        with briefly_open(home) as store:
            store.delete.experiment(spec.experiment_id)


class Link:
    """Append records, put and get files, ask a few named questions, and poll for commands."""

    def __init__(self, spec: AttemptSpec) -> None:
        self.spec = spec
        self._home = Home(Path(spec.home))
        self._ingestion = BackgroundIngestion(self._home)
        self._journal = self._new_journal()
        self._preemption_flag = spec.preemption_flag
        self._staging = staging_in(spec.folder)
        # A script's spool keeps its code with its other files.
        is_spooled = spec.server and not spec.managed
        code_home = Home(self._home.attempt_spool(spec.uuid)) if is_spooled else self._home
        self._code = CheckpointCode(code_home, spec.snapshot, self._staging)
        self._uncommitted: set[Path] = set()
        self._artifact_names: set[str] = set()
        self.awaits_verdict = False
        self.append: Callable[[records.Record], None] = self._journal.append

    @property
    def trial_id(self) -> int:
        return self.spec.trial_id

    def report(self, report: records.Report) -> None:
        self.append(report)
        self.awaits_verdict |= report.group == records.VALIDATION
        if (stop := self.spec.stop_after) and report.group == stop[0] and report.step >= stop[1]:
            with writing_to(self.spec.folder):
                self._preemption_flag.touch()

    def close(self) -> None:
        self._journal.close()
        self._ingestion.wait()

    def reopen(self) -> None:
        """Take back the ending of a script's attempt."""
        if self.spec.server:
            from undeterred.link.http import scripts

            scripts.reopen(Home(self._home.root, self.spec.server), self.spec.uuid)
        self.append(records.Reopened())

    def preemption_requested(self) -> bool:
        """After a validation this waits for the searcher, so a stop never depends on timing."""
        if self.awaits_verdict and self.spec.is_judged:
            self.awaits_verdict = False
            self._wait_for_supervisor(judging=self.spec.trial_id)
        return self.spec.test_mode or self._preemption_flag.exists()

    def verdict(self) -> bool:
        """Whether the trial should stop, for one that validated on a node and cannot ask itself."""
        self.awaits_verdict = True
        return self.preemption_requested()

    def trial_folder(self) -> Path:
        return self._home.trial(self.spec.trial_id)

    def extract_code(self, target: Path) -> None:
        self._code.unpack(target)

    def begin_checkpoint(self, name: str | None = None) -> Path:
        """Make the folder for a new checkpoint. Its name is the checkpoint's UUID."""
        name = name or str(uuid.uuid4())
        location = f"{self.spec.storage}/{name}"
        self.append(records.CheckpointBegun(name, location))
        folder = self._place(location).begin(self._staging)
        self._uncommitted.add(folder)
        return folder

    def abandon_checkpoint(self, folder: Path) -> None:
        """Remove a checkpoint's files, unless its commit may already be in the journal."""
        if folder in self._uncommitted:
            self._uncommitted.remove(folder)
            shutil.rmtree(folder, ignore_errors=True)

    def commit_checkpoint(
        self,
        folder: Path,
        step: int,
        time: float,
        metadata: Mapping[str, Any],
        replays_after: float | None = None,
        *,
        by_script: bool = False,
    ) -> None:
        """If its storage is a bucket, the folder is uploaded first, and is then gone."""
        metadata = Masker().value(metadata)
        with writing_to(folder):
            files.write_metadata(folder / files.METADATA_FILE, metadata)
        place = self._place(f"{self.spec.storage}/{folder.name}")
        sealed = place.finish(folder, self._code.finish(folder))
        self._uncommitted.discard(folder)
        self.append(
            records.CheckpointSaved(
                folder.name, step, time, dict(metadata), sealed, replays_after, by_script
            )
        )
        self._journal.sync()

    def delete_checkpoint(self, storage_id: str) -> None:
        with self._catching_up() as store:
            store.delete.checkpoint(storage_id, asking_trial=self.spec.trial_id)

    def checkpoint(self, storage_id: str) -> "CheckpointRow":
        row = self._checkpoint_row(storage_id)
        if row.state == "DELETED":
            raise CheckpointNotFound(f"Checkpoint {storage_id} has been deleted.")
        return row

    def checkpoint_folder(self, storage_id: str) -> Path:
        """A checkpoint's own folder, or a download of it, to be read and never changed.

        One that this store did not write is named by its path, or by its folder's name in the
        trial's checkpoint storage.
        """
        if "/" in storage_id:
            if not Path(storage_id).is_dir():
                raise CheckpointNotFound(f"There is no checkpoint folder {storage_id}.")
            return Path(storage_id)
        try:
            row = self.checkpoint(storage_id)
        except CheckpointNotFound:
            if files.is_inside(storage_id):
                with contextlib.suppress(CheckpointNotFound):
                    foreign = self._place(f"{self.spec.storage}/{storage_id}")
                    return foreign.readable(None, self._staging)
            raise
        return self._folder_of(row)

    @contextlib.contextmanager
    def saving_artifact(self, name: str, kind: str, metadata: Mapping[str, Any]) -> Iterator[Path]:
        """Fill the folder that this gives. It is stored, durably, unless the block raises."""
        inside = self.trial_folder().relative_to(self._home.root) / "artifacts"
        location = f"{self.spec.artifact_storage or inside}/{uuid.uuid4()}"
        place = self._place(location)
        folder = place.begin(self._staging)
        try:
            yield folder
            sealed = place.finish(folder, {})
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self.append(records.ArtifactSaved(name, kind, time.time(), location, sealed, {**metadata}))
        self._journal.sync()
        if name in self._artifact_names:  # So that a model saved every epoch does not pile up.
            self._remove_replaced_artifacts()
        self._artifact_names.add(name)

    def experiment_best(self) -> float | None:
        if answer := self._wait_for_supervisor():
            return msgspec.json.decode(answer, type=float | None)
        with self._catching_up() as store:
            return store.results.best_validation(self.spec.experiment_id)

    def best_without_repeats(self) -> float | None:
        """The experiment's best, but for the validations that this attempt is to do again."""
        with self._catching_up() as store:
            return store.attempts.best_without_repeats(self.spec.uuid)

    def best_to_beat(self) -> float | None:
        """A validation that is done again must beat the others, and not its own earlier self.

        Or a script that was killed as it saved its best model would never save that one.
        """
        went_back = self.spec.managed and self.spec.number > 1 and asked_for_checkpoint.is_set()
        return self.best_without_repeats() if went_back else self.experiment_best()

    def automatic_splits(self, trial_id: int) -> dict[str, records.Split]:
        with self._catching_up() as store:
            return store.results.splits(trial_id, only_automatic=True)

    def last_steps(self) -> dict[str, int]:
        with self._catching_up() as store:
            return store.attempts.last_steps(self.spec.trial_id)

    def step_counts(self) -> StepCounts:
        with self._catching_up() as store:
            return store.attempts.step_counts(self.spec.uuid)

    def earlier_steps(self, *, of_context: bool = False) -> Callable[[], StepCounts] | None:
        """Return a function that says where a later attempt's default steps start.

        A script that is told that it has no checkpoint starts over, and it may not have asked yet.
        In our own loop a context's run counts only in the set-up, which starts over too.
        """
        if self.spec.number == 1:
            return None
        counts = self.step_counts()
        if of_context and counts.of_own_loop:
            return None
        has_none = self.spec.latest_checkpoint is None or self.spec.is_warm_start
        may_start_over = self.spec.managed and has_none
        return lambda: StepCounts() if may_start_over and asked_for_checkpoint.is_set() else counts

    def metadata(self) -> dict[str, Any]:
        return self.trial().metadata

    def trial(self) -> "TrialRow":
        with self._catching_up() as store:
            return store.catalog.trial(self.spec.trial_id)

    def _new_journal(self) -> Journal:
        # A supervisor ingests for its trials. A script may have nobody else to do it.
        on_full_file = None if self.spec.managed else self._ingestion.note_full_file
        return Journal(self._home.journals, self.spec.uuid, on_full_file)

    def _checkpoint_row(self, storage_id: str) -> "CheckpointRow":
        with self._catching_up() as store:
            return store.checkpoints.get(storage_id)

    def _folder_of(self, row: "CheckpointRow") -> Path:
        return self._place(row.location).readable(row.files, self._staging)

    def _place(self, location: str) -> StorageBackend:
        return locations.backend(self._home, location, for_a_run=True)

    def _remove_replaced_artifacts(self) -> None:
        with briefly_open(self._home) as store:
            store.refresh()

    def _wait_for_supervisor(self, judging: int = 0) -> bytes | None:
        """Return its answer, the experiment's best as JSON, or nothing if it is not there."""
        if self.spec.supervisor_socket is not None:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as supervisor:
                supervisor.connect(self.spec.supervisor_socket)
                supervisor.sendall(judging.to_bytes(8, "little"))
                return supervisor.recv(64, socket.MSG_WAITALL)
        return None

    @contextlib.contextmanager
    def _catching_up(self) -> Iterator["Store"]:
        with briefly_open(self._home) as store:
            store.database.with_retries(store.ingester.ingest)
            yield store

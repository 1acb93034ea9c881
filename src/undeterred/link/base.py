"""`Link`, the one interface through which a running trial reaches its store."""

import contextlib
import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.errors import CheckpointNotFound
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.records import StepCounts
from undeterred.journal.spec import AttemptSpec, asked_for_checkpoint
from undeterred.link import requests
from undeterred.link.background import BackgroundIngestion
from undeterred.link.direct import DirectTransport, briefly_open
from undeterred.link.file_area import FileArea
from undeterred.storage import locations
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.system.masking import Masker

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow, TrialRow


class Link:
    """An attempt's journal for results, file area for files, and transport for questions."""

    def __init__(
        self,
        spec: AttemptSpec,
        journal: Journal,
        files: FileArea,
        transport: requests.Transport,
        ingestion: BackgroundIngestion | None = None,
    ) -> None:
        self.spec = spec
        self.append: Callable[[records.Record], None] = journal.append
        # Whether the trial has validated since it last asked if it should stop.
        self.awaits_verdict = False
        self._journal = journal
        self._files = files
        self._send = transport.send
        self._ingestion = ingestion
        self._preemption_flag = spec.preemption_flag
        self._trial_id = spec.trial_id
        self._own_best: float | None = None
        self._artifact_names: set[str] = set()
        # By trial, a checkpoint that this attempt has read. See `GetSplits.checkpoint`.
        self._known_checkpoints: dict[int, str] = {}

    @property
    def trial_id(self) -> int:
        """The trial's id, which is 0 until a remote script's server has answered."""
        self._trial_id = self._trial_id or self._send(requests.GetTrialId())
        return self._trial_id

    def report(self, report: records.Report) -> None:
        self.append(report)
        if report.group == records.VALIDATION:
            self.awaits_verdict = True
            if self.spec.server:
                self._note_validation(report.metrics)
        if (stop := self.spec.stop_after) and report.group == stop[0] and report.step >= stop[1]:
            self._raise_preemption_flag()

    def close(self) -> None:
        self._journal.close()
        if self._ingestion:
            self._ingestion.wait()

    def reopen(self) -> None:
        """Take back the ending of a script's attempt."""
        if self.spec.server:
            from undeterred.link.http import scripts

            scripts.reopen(Home(self._files.home.root, self.spec.server), self.spec.uuid)
        self.append(records.Reopened())

    def preemption_requested(self) -> bool:
        """Return whether the trial should stop. Between validations this is one `stat`.

        After a validation it waits for the searcher, so that a stop never depends on timing.
        """
        if self.awaits_verdict and self.spec.is_judged:
            self.awaits_verdict = False
            if self._send(requests.ShouldStop()):
                self._raise_preemption_flag()  # A node's agent may raise it only later.
        return self.spec.test_mode or self._preemption_flag.exists()

    def trial_folder(self) -> Path:
        return self._files.trial_folder

    def extract_code(self, target: Path) -> None:
        self._files.code.unpack(target)

    def begin_checkpoint(self, name: str | None = None) -> Path:
        """Make the folder for a new checkpoint. Its name is the checkpoint's UUID."""
        name = name or str(uuid.uuid4())
        location = f"{self.spec.storage}/{name}"
        self.append(records.CheckpointBegun(name, location))
        return self._files.begin(location)

    def abandon_checkpoint(self, folder: Path) -> None:
        """Remove a checkpoint's files, unless its commit may already be in the journal."""
        self._files.abandon(folder)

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
        """Store a checkpoint durably. A bucket's folder is uploaded first, and is then gone."""
        spec, metadata = self.spec, Masker().value(metadata)
        is_spooled_trial = spec.server and spec.managed
        if is_spooled_trial and locations.is_url(spec.storage):
            self._send(requests.Flush())  # If the node is lost, the store removes what it began.
        digests = self._files.finish_checkpoint(folder, metadata)
        self.append(
            records.CheckpointSaved(
                folder.name, step, time, dict(metadata), digests, replays_after, by_script
            )
        )
        self._journal.sync()
        if is_spooled_trial and spec.placement and len(spec.placement.addresses) > 1:
            self._send(requests.Flush())  # A rank on another node may ask the server for it next.

    def delete_checkpoint(self, storage_id: str) -> None:
        self._send(requests.DeleteCheckpoint(storage_id))
        self._files.forget(storage_id)

    def checkpoint(self, storage_id: str) -> "CheckpointRow":
        row = self._send(requests.GetCheckpoint(storage_id))
        self._known_checkpoints[row.trial_id] = row.uuid
        if row.state == "DELETED":
            raise CheckpointNotFound(f"Checkpoint {storage_id} has been deleted.")
        return row

    def checkpoint_folder(self, storage_id: str) -> Path:
        """Return a checkpoint's own folder, or a download of it, to be read and never changed.

        A checkpoint that this store did not write is named by its path, or by its folder's name in
        the trial's checkpoint storage.
        """
        if "/" in storage_id:
            if not Path(storage_id).is_dir():
                raise CheckpointNotFound(f"There is no checkpoint folder {storage_id}.")
            return Path(storage_id)
        if folder := self._files.find_spooled(storage_id):
            return folder
        try:
            row = self.checkpoint(storage_id)
        except CheckpointNotFound:
            if folder := self._files.find_unlisted(storage_id):
                return folder
            raise
        return self._files.read(row)

    @contextlib.contextmanager
    def saving_artifact(self, name: str, kind: str, metadata: Mapping[str, Any]) -> Iterator[Path]:
        """Yield a folder to fill, and store it durably as an artifact unless the block raises."""
        inside = self.trial_folder().relative_to(self._files.home.root) / "artifacts"
        location = f"{self.spec.artifact_storage or inside}/{uuid.uuid4()}"
        folder = self._files.begin(location)
        try:
            yield folder
            digests = self._files.finish(location, folder, {})
        except BaseException:
            self._files.abandon(folder)
            raise
        self.append(records.ArtifactSaved(name, kind, time.time(), location, digests, {**metadata}))
        self._journal.sync()
        # A model that is saved every epoch must not pile up. A server sees to that by itself.
        if name in self._artifact_names and not self.spec.server:
            self._send(requests.RemoveReplacedArtifacts())
        self._artifact_names.add(name)

    def experiment_best(self) -> float | None:
        return self._send(requests.GetBest(self._own_best))

    def best_without_repeats(self) -> float | None:
        """Return the experiment's best, leaving out the validations that this attempt will redo."""
        return self._send(requests.GetBestWithoutRepeats())

    def best_to_beat(self) -> float | None:
        """Return the value that a validation must beat to be the experiment's best.

        A repeated validation need not beat its own earlier self. Otherwise a script that was
        killed as it saved its best model would never save that one.
        """
        went_back = self.spec.managed and self.spec.number > 1 and asked_for_checkpoint.is_set()
        return self.best_without_repeats() if went_back else self.experiment_best()

    def automatic_splits(self, trial_id: int) -> dict[str, records.Split]:
        return self._send(requests.GetSplits(trial_id, self._known_checkpoints.get(trial_id, "")))

    def last_steps(self) -> dict[str, int]:
        return self._send(requests.GetLastSteps())

    def step_counts(self) -> StepCounts:
        return self._send(requests.GetStepCounts())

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
        return self._send(requests.GetTrial())

    def _note_validation(self, metrics: Mapping[str, Any]) -> None:
        value = metrics.get((self.spec.config.get("searcher") or {}).get("metric", ""))
        if isinstance(value, int | float) and math.isfinite(value):
            self._own_best = requests.best_of(self.spec, float(value), self._own_best)

    def _raise_preemption_flag(self) -> None:
        with writing_to(self.spec.folder):
            self._preemption_flag.touch()


def open_link(spec: AttemptSpec) -> Link:
    """Assemble an attempt's link from the parts that suit where the attempt runs."""
    if spec.server:
        from undeterred.link.http import transport

        return Link(*transport.link_parts(spec))
    files = FileArea(spec)
    # A supervisor ingests for its trials. A script may have nobody else to do it.
    ingestion = None if spec.managed else BackgroundIngestion(files.home)
    journal = Journal(
        files.home.journals, spec.uuid, ingestion.note_full_file if ingestion else None
    )
    if spec.placement:
        from undeterred.link.file_rpc import FileTransport

        return Link(spec, journal, files, FileTransport(spec, journal), ingestion)
    return Link(spec, journal, files, DirectTransport(spec), ingestion)


def end_script(
    home: Home, attempt_uuid: str, outcome: records.Outcome, error: str | None = None
) -> None:
    """End a plain script's attempt, in a local store or through its server."""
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

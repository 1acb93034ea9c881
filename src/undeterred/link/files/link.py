"""The link of a trial on a cluster's node. It writes to the store's folder, and asks by file."""

import time
import uuid
from typing import TYPE_CHECKING, Any

import msgspec

from undeterred import errors
from undeterred.journal import records
from undeterred.journal.records import StepCounts
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link, import_rows
from undeterred.link.files.questions import Answer, Question, answer_path, questions_folder
from undeterred.link.watching import Watch, publish
from undeterred.system import packing

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow, TrialRow


class SharedDiskLink(Link):
    def __init__(self, spec: AttemptSpec) -> None:
        super().__init__(spec)
        self._was_told_to_stop = False

    def preemption_requested(self) -> bool:
        """The flag is raised by this node's agent, and that may come later than a verdict."""
        if self.awaits_verdict and self.spec.is_judged:
            self.awaits_verdict = False
            self._was_told_to_stop |= self._ask(bool, "verdict")
        return self._was_told_to_stop or super().preemption_requested()

    def delete_checkpoint(self, storage_id: str) -> None:
        self._ask(None, "delete_checkpoint", storage_id)

    def experiment_best(self) -> float | None:
        best: float | None = self._ask(float | None, "experiment_best")
        return best

    def best_without_repeats(self) -> float | None:
        best: float | None = self._ask(float | None, "best_without_repeats")
        return best

    def automatic_splits(self, trial_id: int) -> dict[str, records.Split]:
        return dict(self._ask(dict[str, records.Split], "automatic_splits", trial_id))

    def last_steps(self) -> dict[str, int]:
        return dict(self._ask(dict[str, int], "last_steps"))

    def step_counts(self) -> StepCounts:
        counts: StepCounts = self._ask(StepCounts, "step_counts")
        return counts

    def trial(self) -> "TrialRow":
        row: TrialRow = self._ask(import_rows().TrialRow, "trial")
        return row

    def _checkpoint_row(self, storage_id: str) -> "CheckpointRow":
        row: CheckpointRow = self._ask(import_rows().CheckpointRow, "checkpoint", storage_id)
        return row

    def _remove_replaced_artifacts(self) -> None:
        self._ask(None, "remove_replaced_artifacts")

    def _ask(self, kind: Any, subject: str, *arguments: Any) -> Any:
        """It waits for as long as it takes: if the supervisor has gone, the job is ended."""
        self._journal.sync()  # Until then, its last records may be on this host alone.
        name = uuid.uuid4().hex
        question = Question(self.spec.trial_id, self.spec.number, subject, [*arguments])
        folder = questions_folder(self._home, self.spec.experiment_id)
        publish(folder / name, packing.encode(question))
        path = answer_path(self._home, question, name)
        watch = Watch(path.parent)
        while path.name not in watch.look():
            time.sleep(watch.pause)
        answer = packing.decode(path.read_bytes(), Answer)
        path.unlink()
        if answer.error:
            error_class, message = answer.error
            raise getattr(errors, error_class, errors.StorageError)(message)
        return msgspec.convert(answer.value, kind)

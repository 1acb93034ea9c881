"""The link of a managed trial on a node. Its agent delivers, unless it needs an answer first."""

import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link
from undeterred.link.http.attempt_client import AttemptClient, through_outage
from undeterred.link.http.link import RemoteLink
from undeterred.link.http.uploader import Uploader
from undeterred.storage import locations
from undeterred.system.disk import writing_to

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow


class NodeLink(RemoteLink):
    """Every answer is the one that the trial would get beside its store, however long it takes."""

    def __init__(self, spec: AttemptSpec) -> None:
        super().__init__(spec)
        self._dispatch = Uploader(self._outbox)
        # By trial, a checkpoint that this one has named, which entitles it to that trial's splits.
        self._named: dict[int, str] = {}

    def preemption_requested(self) -> bool:
        if self.awaits_verdict and self.spec.is_judged:
            self.awaits_verdict = False
            if self._ask("/verdict", bool, "POST"):
                with writing_to(self.spec.folder):
                    self._preemption_flag.touch()
        return super().preemption_requested()

    def experiment_best(self) -> float | None:
        best: float | None = self._ask("/best", float | None)
        return best

    def best_without_repeats(self) -> float | None:
        best: float | None = self._ask("/best?without_repeats=true", float | None)
        return best

    def commit_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if locations.is_url(self.spec.storage):
            through_outage(
                self._catch_up
            )  # If the node is lost, the store removes what it has begun.
        super().commit_checkpoint(*args, **kwargs)
        # A rank on another node may read it next, and can learn of it only from the server.
        if self.spec.placement and len(self.spec.placement.addresses) > 1:
            through_outage(self._catch_up)

    def delete_checkpoint(self, storage_id: str) -> None:
        self._ask(f"/checkpoints/{urllib.parse.quote(storage_id, safe='')}", None, "DELETE")
        self._unwanted.add(storage_id)

    def automatic_splits(self, trial_id: int) -> dict[str, records.Split]:
        path = f"/splits/{trial_id}?checkpoint={self._named.get(trial_id, '')}"
        return dict(self._ask(path, dict[str, records.Split]))

    @property
    def _sender(self) -> AttemptClient:
        return self._dispatch.sender

    def _new_journal(self) -> Journal:
        return Journal(self._home.journals, self.spec.uuid)

    def _checkpoint_row(self, storage_id: str) -> "CheckpointRow":
        row = super()._checkpoint_row(storage_id)
        self._named[row.trial_id] = row.uuid
        return row

    def _folder_of(self, row: "CheckpointRow") -> Path:
        """The node has keys for its own bucket. The server fetches from any other."""
        if locations.is_url(row.location) and row.location.startswith(f"{self.spec.storage}/"):
            return Link._folder_of(self, row)
        download = super()._folder_of
        return through_outage(lambda: download(row))

    def _catch_up(self) -> None:
        self._dispatch.deliver(with_folder=False)

    def _ask(self, path: str, kind: Any, method: str = "GET") -> Any:
        ask = super()._ask
        return through_outage(lambda: ask(path, kind, method))

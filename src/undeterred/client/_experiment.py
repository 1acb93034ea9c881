import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from undeterred.client import _sorting
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._checkpoint_owner import CheckpointOwner
from undeterred.client._enums import ExperimentState, OrderBy, TrialSortBy
from undeterred.client._messages import InvalidRequest, require_counts, warn_unused
from undeterred.client._stores import opened
from undeterred.client._trial import Trial
from undeterred.config import masked
from undeterred.errors import NotFoundException
from undeterred.store import snapshot
from undeterred.store.disk import writing_to
from undeterred.store.home import Home
from undeterred.store.rows import CheckpointRow, ExperimentRow


class Experiment(CheckpointOwner):
    """A config, a code snapshot and the trials made from them.

    Attributes keep their values until `reload`. Methods always read the newest.
    """

    def __init__(self, home: Home, row: ExperimentRow) -> None:
        self._home = home
        self._take(row)

    def __repr__(self) -> str:
        return f"Experiment(id={self.id}, name={self.name!r}, state={self.state.name})"

    def reload(self) -> None:
        with opened(self._home) as store:
            self._take(store.catalog.experiment(self.id))

    def wait(self, interval: float = 5.0) -> ExperimentState:
        """Return the state that the experiment ends in. A paused one raises `ValueError`."""
        self.reload()
        while not self._row.state.is_final:
            self._let_run(interval)
        return self.state

    def await_first_trial(self, interval: float = 0.1) -> Trial:
        self.reload()
        while not self._row.trial_count:
            if self._row.state.is_final:
                raise NotFoundException(f"Experiment {self.id} ended without starting a trial.")
            self._let_run(interval)
        return self.list_trials()[0]

    def list_trials(
        self, sort_by: TrialSortBy = TrialSortBy.ID, order_by: OrderBy = OrderBy.ASC
    ) -> list[Trial]:
        with opened(self._home) as store:
            rows = _sorting.sort_trials(store, self._row, sort_by, order_by)
        return [Trial(self._home, row) for row in rows]

    def iter_trials(
        self,
        sort_by: TrialSortBy = TrialSortBy.ID,
        order_by: OrderBy = OrderBy.ASC,
        limit: int | None = None,
    ) -> Iterator[Trial]:
        warn_unused("it is the size of a server's pages, and every trial is read", limit=limit)
        return iter(self.list_trials(sort_by, order_by))

    get_trials = list_trials  # Determined's older name.

    def top_n_checkpoints(
        self, limit: int, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> list[Checkpoint]:
        """The best checkpoint of each of the best `limit` trials, best first."""
        require_counts(limit=limit)
        return self._top(limit, sort_by, smaller_is_better)

    def download_code(self, output_dir: str | os.PathLike[str] | None = None) -> str:
        """Save the code snapshot as `exp-<id>_code.tar.gz`, and return the file's path."""
        if self._row.snapshot is None:
            raise NotFoundException(f"Experiment {self.id} was recorded without its code.")
        archive = snapshot.archive(self._home, self._row.snapshot)
        if not archive.exists():
            raise NotFoundException(f"Experiment {self.id} has lost its code, {archive}.")
        target = Path(output_dir or "", f"exp-{self.id}_code.tar.gz").expanduser()
        with writing_to(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(archive, target)
        return str(target)

    def _let_run(self, seconds: float) -> None:
        if self.state is ExperimentState.PAUSED:
            raise InvalidRequest(
                f"Experiment {self.id} is paused. Carry on with: undeterred resume {self.id}"
            )
        time.sleep(seconds)
        self.reload()

    def _checkpoints(self) -> tuple[ExperimentRow, list[CheckpointRow]]:
        with opened(self._home) as store:
            return self._row, store.checkpoints.of_experiment(self.id)

    def _take(self, row: ExperimentRow) -> None:
        self._row = row
        self.id = row.id
        self.name = row.name
        self.description = row.description
        self.labels = set(row.labels)
        self.state = ExperimentState[row.state.name]
        self.progress = row.progress
        self.config = masked(row.config)

import abc

from undeterred.catalog.rows import CheckpointRow, ExperimentRow
from undeterred.client import _sorting
from undeterred.client._checkpoint import Checkpoint
from undeterred.client._enums import CheckpointSortBy, OrderBy
from undeterred.errors import CheckpointNotFound
from undeterred.service.arguments import require_counts
from undeterred.system.home import Home


class CheckpointOwner(abc.ABC):
    """What experiments and trials have in common: checkpoints to list and to choose among."""

    id: int
    _home: Home

    def list_checkpoints(
        self,
        sort_by: CheckpointSortBy | str | None = None,
        order_by: OrderBy | None = None,
        max_results: int | None = None,
    ) -> list[Checkpoint]:
        """Best first by default. `sort_by` may name any validation metric.

        Those with no finite value come last. Ties go to the lower trial id, then to the earliest.
        """
        require_counts(max_results=max_results)
        rows = _sorting.sort_checkpoints(*self._checkpoints(), sort_by, order_by)
        return [Checkpoint(self._home, row) for row in rows[:max_results]]

    def top_checkpoint(
        self, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> Checkpoint:
        """The best by a validation metric. Both arguments default to the searcher's."""
        return self._first(self._top(1, sort_by, smaller_is_better))

    @abc.abstractmethod
    def _checkpoints(self) -> tuple[ExperimentRow, list[CheckpointRow]]:
        """The usable checkpoints, oldest first, and the experiment whose metric ranks them."""

    def _top(
        self, limit: int, sort_by: str | None, smaller_is_better: bool | None
    ) -> list[Checkpoint]:
        rows = _sorting.top_checkpoints(*self._checkpoints(), limit, sort_by, smaller_is_better)
        return [Checkpoint(self._home, row) for row in rows]

    def _first(self, checkpoints: list[Checkpoint]) -> Checkpoint:
        if not checkpoints:
            raise CheckpointNotFound(f"{type(self).__name__} {self.id} has no checkpoints.")
        return checkpoints[0]

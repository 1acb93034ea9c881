"""Compare trials where their results are, so that only the differences travel."""

from undeterred.catalog.store import Store
from undeterred.compare.reproduction import ReproductionResult, judge
from undeterred.compare.splits import SplitWarning, split_warnings
from undeterred.compare.trials import TrialComparison, compare_trials


class Comparisons:
    def __init__(self, store: Store) -> None:
        self._store = store

    def trials(self, one_id: int, other_id: int) -> TrialComparison:
        return compare_trials(self._store, one_id, other_id)

    def split_warnings(self, trial_ids: list[int]) -> list[SplitWarning]:
        return split_warnings(self._store, trial_ids)

    def verdict(self, experiment_id: int) -> ReproductionResult:
        return judge(self._store, experiment_id)

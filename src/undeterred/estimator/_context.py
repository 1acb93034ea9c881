"""What an `EstimatorTrial` is handed."""

from typing import TypeVar

from undeterred.harness import TrialContext

_Wrapped = TypeVar("_Wrapped")


class EstimatorTrialContext(TrialContext):
    """An Estimator trains on one slot, so wrapping leaves things as they are."""

    def wrap_optimizer(self, optimizer: _Wrapped) -> _Wrapped:
        return optimizer

    def wrap_dataset(self, dataset: _Wrapped, shard_dataset: bool = True) -> _Wrapped:
        return dataset

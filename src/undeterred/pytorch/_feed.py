"""Set up a trial's two loaders: their splits, their shards and their place after a resume."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.harness import Trainer
from undeterred.pytorch import _splits, _streams, samplers
from undeterred.pytorch._context import PyTorchTrialContext, torch_state_of
from undeterred.pytorch._data import (
    DataLoader,
    Share,
    has_distributed_sampler,
    is_indexed,
    length_of,
    sampler_chain,
)
from undeterred.pytorch._data_state import DataState
from undeterred.pytorch._iterables import IterableStream
from undeterred.pytorch._order import no_batches
from undeterred.pytorch._placement import Placement
from undeterred.pytorch._validation import no_validation_batches

logger = logging.getLogger("undeterred.pytorch")


class Feed:
    """Supplies one rank with its training and validation batches."""

    def __init__(
        self,
        context: PyTorchTrialContext,
        trainer: Trainer,
        training: Any,
        validation: Any,
    ) -> None:
        for method, loader in (("training", training), ("validation", validation)):
            if not isinstance(loader, Iterable):
                raise InvalidExperimentException(
                    f"build_{method}_data_loader must return a data loader, not "
                    f"{type(loader).__name__}."
                )
            if is_indexed(loader) and not getattr(loader, "in_order", True):
                logger.warning("in_order=False is ignored: the %s batches come in order.", method)
        self._state = state = torch_state_of(context)
        self._training = training
        self._validation = validation
        self._ranks = ranks = context.distributed
        device = context.device if state.auto_to_device else None
        self._placement = Placement(device, state.warned_types)
        self._share = Share.of(training, ranks, self._user_arranges(training))

        loaders = {_splits.TRAIN: training, _splits.VALIDATION: validation}
        own_shards = [
            name
            for name, loader in loaders.items()
            if self._user_arranges(loader) and not has_distributed_sampler(loader)
        ]
        _splits.settle_splits(trainer, loaders, own_shards)

        # A plain script is not seeded for the user, so its order follows torch.manual_seed.
        is_managed = state.core_context.info is not None
        trial_seed = context.get_trial_seed() if is_managed else torch.initial_seed()
        self.seed: int = ranks.broadcast(_streams.data_seed(training, trial_seed))
        self.epoch_length = self._epoch_length(ranks.allgather(length_of(training)))

    def require_validation_batches(self) -> None:
        """Raise if there is nothing to validate on, before the training and not after it."""
        if all(length == 0 for length in self._ranks.allgather(length_of(self._validation))):
            raise no_validation_batches()

    def training_stream(self, data: DataState) -> _streams.TrainingStream:
        loader, share, skips = self._training, self._share, self.user_skips
        if is_indexed(loader):
            return _streams.IndexedStream(
                loader, self.seed, share, self._ranks.rank, self._placement, data, user_skips=skips
            )
        return IterableStream(
            loader, self.seed, share, self._ranks, self._placement, data, user_skips=skips
        )

    def measure(self, is_changed: bool) -> tuple[int | None, bool]:
        """The length of an epoch that begins now, and whether any rank's data was changed."""
        lengths, changes = zip(
            *self._ranks.allgather((length_of(self._training), is_changed)), strict=True
        )
        return self._epoch_length(lengths), any(changes)

    def validation_batches(self) -> Iterator[tuple[Any, int | None]]:
        loader = self._validation
        return _streams.validation_batches(
            loader, self.seed, self._ranks, self._user_arranges(loader), self._placement
        )

    def _epoch_length(self, lengths: Sequence[Any]) -> int | None:
        if 0 in lengths:
            raise no_batches()
        return None if None in lengths else int(-(-min(lengths) // self._share.stride))

    def _user_arranges(self, loader: Any) -> bool:
        return self._state.user_arranges_data and not isinstance(loader, DataLoader)

    @property
    def user_skips(self) -> bool:
        if not self._state.asked_initial_batch:
            return False
        skips = any(isinstance(s, samplers.SkipSampler) for s in sampler_chain(self._training))
        return skips or self._user_arranges(self._training)

"""Set up a trial's two loaders: their splits, their shards and their place after a resume."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness import Trainer
from undeterred.harness._load_data import uuid_of
from undeterred.pytorch import _splits, _streams, samplers
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._data import (
    DataLoader,
    has_distributed_sampler,
    is_indexed,
    length_of,
    sampler_chain,
)
from undeterred.pytorch._order import no_batches
from undeterred.pytorch._placement import Placement
from undeterred.pytorch._share import Share
from undeterred.pytorch._validation import no_validation_batches
from undeterred.store.intake.records import Split

logger = logging.getLogger("undeterred.pytorch")


class Feed:
    def __init__(
        self,
        context: PyTorchTrialContext,
        trainer: Trainer,
        training: Any,
        validation: Any,
        load_path: Path | None,
    ) -> None:
        for method, loader in (("training", training), ("validation", validation)):
            if not isinstance(loader, Iterable):
                raise InvalidExperimentException(
                    f"build_{method}_data_loader must return a data loader, not "
                    f"{type(loader).__name__}."
                )
            if is_indexed(loader) and not getattr(loader, "in_order", True):
                logger.warning("in_order=False is ignored: the %s batches come in order.", method)
        self._context = context
        self._trainer = trainer
        self._training = training
        self._validation = validation
        self._ranks = ranks = context.distributed
        device = context.device if context.experimental._auto_to_device else None
        self._placement = Placement(device, context._warned_types)
        self._share = Share.of(training, ranks, self._user_arranges(training))
        self._stream: _streams.TrainingStream | None = None
        self._batches: Iterator[Any] | None = None
        self._saved_state: Any = None

        loaders = {_splits.TRAIN: training, _splits.VALIDATION: validation}
        own_shards = [
            name
            for name, loader in loaders.items()
            if self._user_arranges(loader) and not has_distributed_sampler(loader)
        ]
        _splits.settle(context._core, loaders, self._recorded_splits(load_path), own_shards)

        # A plain script is not seeded for the user, so its order follows torch.manual_seed.
        is_managed = context._core.info is not None
        trial_seed = context.get_trial_seed() if is_managed else torch.initial_seed()
        self.seed: int = ranks.broadcast(_streams.data_seed(training, trial_seed))
        lengths = ranks.allgather(length_of(training))
        if 0 in lengths:
            raise no_batches()
        self.epoch_length = None if None in lengths else -(-min(lengths) // self._share.stride)

    def require_validation_batches(self) -> None:
        """So that the mistake shows before the training and not after it."""
        if all(length == 0 for length in self._ranks.allgather(length_of(self._validation))):
            raise no_validation_batches()

    def resume(self, seed: int, state: Any) -> None:
        self.seed, self._saved_state = seed, state

    def state(self) -> Any:
        if self._stream is None:
            return self._saved_state
        return self._stream.state(self._trainer.global_step)

    def training_batches(self) -> Iterator[Any]:
        """One endless iterator, which starts at the trainer's step when first asked for."""
        if self._batches is None:
            self._stream = _streams.training_stream(
                self._training,
                self.seed,
                self._share,
                self._ranks,
                self._placement,
                lambda: self._trainer.global_step,
            )
            step, means = self._trainer.global_step, self._stream.resumes_by
            if self._user_skips():
                self._batches, means = self._stream.batches(0, None), "the trial's own skipping"
            else:
                self._batches = self._stream.batches(step, self._saved_state)
            if step and means and self._ranks.rank == 0:
                logger.info("The training data finds its place again by %s.", means)
        return self._batches

    def validation_batches(self) -> Iterator[tuple[Any, int | None]]:
        loader = self._validation
        return _streams.validation_batches(
            loader, self.seed, self._ranks, self._user_arranges(loader), self._placement
        )

    def close(self) -> None:
        """Loader workers exit once nothing refers to their iterator."""
        self._stream = self._batches = None

    def _user_arranges(self, loader: Any) -> bool:
        return self._context.experimental._user_arranges_data and not isinstance(loader, DataLoader)

    def _user_skips(self) -> bool:
        if not self._context._asked_initial_batch:
            return False
        skips = any(isinstance(s, samplers.SkipSampler) for s in sampler_chain(self._training))
        return skips or self._user_arranges(self._training)

    def _recorded_splits(self, load_path: Path | None) -> dict[str, Split]:
        link = self._context._core._link
        if self._ranks.rank != 0:
            return {}
        if link.spec.number > 1 or link.spec.is_reproduction:
            return link.automatic_splits(link.spec.trial_id)
        # Each run of a plain script is a new trial, so its splits lie with the checkpoint's.
        if self._trainer._is_resuming and load_path:
            with contextlib.suppress(CheckpointNotFound):
                return link.automatic_splits(link.checkpoint(uuid_of(load_path)).trial_id)
        return {}

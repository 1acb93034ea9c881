"""Point the state finder at a PyTorch trial, and keep what it finds in a file of its own."""

import functools
import pickle
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from undeterred import core
from undeterred.harness import Trainer, arrays
from undeterred.harness.found.state import Restored, Snapshot, StateFinder
from undeterred.pytorch._context import PyTorchTrialContext, torch_state_of
from undeterred.pytorch._data import index_sampler, is_indexed, sampler_chain
from undeterred.pytorch._data_state import DATASET, LOADER, SAMPLER, DataState
from undeterred.pytorch._parallel import unwrapped
from undeterred.pytorch._schedulers import scheduler_in

# Any pickle may be in it, so it is apart from the state file, which loads with `weights_only`.
FOUND_FILE = "found_state.zip"
_MODELS, _WRAPPED, _TRIAL, _CALLBACKS, _VALIDATION = (
    *("context.models", "context", "trial", "callbacks", "validation_loader"),
)
VALIDATION = "validation"
_OF_AN_OPTIMIZER = ("state", "param_groups", "defaults")
_WORTH_SHARING_BYTES = 2**16


class FoundState:
    """Saves and restores the state that a trial keeps in its own objects.

    Make one once the trial and its loaders are built, and before anything is loaded.
    """

    def __init__(
        self,
        context: PyTorchTrialContext,
        trainer: Trainer,
        training: Any,
        validation: Any,
        *,
        user_skips: bool,
    ) -> None:
        self._context = context
        self._wrapped = types.SimpleNamespace(**self._wrapped_now())
        self._wrapped.groups = self._groups = self._groups_now()
        dataset = training.dataset if isinstance(training, DataLoader) else training
        samplers = list(sampler_chain(training))
        steppers = [*context.optimizers, *map(scheduler_in, context.lr_schedulers)]
        known = [*self._saved_tensors(), torch_state_of(context).updates.scaler]
        known += [thing for thing in steppers if type(thing).__module__.startswith("torch.")]
        known += [g for o in context.optimizers for g in (o.param_groups, *o.param_groups)]
        if user_skips:  # These find their own place, from the state that they were built with.
            known += samplers if is_indexed(training) else [training, dataset]
        optimizers = set(map(id, context.optimizers))
        models = [unwrapped(model) for model in context.models]
        self.finder = StateFinder(
            {
                _MODELS: tuple(context.models),
                _WRAPPED: self._wrapped,
                _TRIAL: trainer.trial,
                _CALLBACKS: trainer.callbacks,
                _VALIDATION: validation,
            },
            data={
                DATASET: dataset,
                SAMPLER: index_sampler(training) if samplers else None,
                LOADER: training,
            },
            models=[*context.models, *models],
            known=known,
            declared=[
                training,
                dataset,
                *samplers,
                *steppers,
                *trainer.callbacks.values(),
                *models,
            ],
            excluded=torch_state_of(context).excluded,
            bookkeeping=lambda thing: _OF_AN_OPTIMIZER if id(thing) in optimizers else (),
            is_quiet=context.distributed.rank != 0,
        )
        self.data = DataState(self.finder, models)
        self.first_validation_call = functools.partial(self.finder.first_call, kind=VALIDATION)

    def capture(self, replayed: tuple[str, ...]) -> Snapshot:
        """Take a snapshot, on every rank. Its arrays are the live ones, less the chief's."""
        for name, now in self._wrapped_now().items():
            getattr(self._wrapped, name)[:] = now
        if _ids(groups := self._groups_now()) != _ids(self._wrapped.groups):
            self._wrapped.groups = groups
        snapshot = self.finder.capture(copy=False, replayed=replayed)
        return _without_the_chiefs(snapshot, self._context.distributed)

    def restore_structure(self, restored: Restored) -> None:
        """Give the models and optimizers the shape that their saved states expect: a trial may
        add a layer, a group of parameters or a whole optimizer as it trains."""
        context, wrapped = self._context, self._wrapped
        restored.apply(_MODELS, _WRAPPED)
        context.optimizers[:], context.lr_schedulers[:] = wrapped.optimizers, wrapped.schedulers
        if wrapped.groups is not self._groups:
            for optimizer, groups in zip(context.optimizers, wrapped.groups, strict=True):
                own = optimizer.param_groups
                own[len(groups) :] = []
                own += [dict(optimizer.defaults) for _ in groups[len(own) :]]
                for group, parameters in zip(own, groups, strict=True):
                    group["params"] = list(parameters)

    def restore_the_rest(self, restored: Restored) -> None:
        """All but the wrapped optimizers and schedulers, which a fork may have retuned."""
        restored.apply(DATASET, SAMPLER, LOADER, _MODELS, _TRIAL, _CALLBACKS, _VALIDATION)

    def _wrapped_now(self) -> dict[str, list[Any]]:
        context = self._context
        return {"optimizers": [*context.optimizers], "schedulers": [*context.lr_schedulers]}

    def _groups_now(self) -> list[list[tuple[Any, ...]]]:
        optimizers = self._context.optimizers
        return [[tuple(g["params"]) for g in optimizer.param_groups] for optimizer in optimizers]

    def _saved_tensors(self) -> Iterator[Any]:
        """The state file holds the chief's buffers, and another rank's may differ from those."""
        is_chief = self._context.distributed.rank == 0
        for model in self._context.models:
            state = unwrapped(model).state_dict(keep_vars=True).values()
            yield from filter(torch.is_tensor, state) if is_chief else model.parameters()


def write(folder: Path, ranks: list[dict[str, Any]]) -> None:
    with (folder / FOUND_FILE).open("wb") as file:
        torch.save(ranks, file, pickle, 5)  # The default protocol writes arrays as text.


def read(folder: Path, rank: int) -> dict[str, Any] | None:
    """One rank's entry. None if Determined, or a release that found no state, wrote the folder."""
    if not (folder / FOUND_FILE).exists():
        return None
    ranks = torch.load(folder / FOUND_FILE, map_location="cpu", weights_only=False)
    own: dict[str, Any] = ranks[rank % len(ranks)]
    chiefs = ranks[0]["found"]["arrays"]
    held = [chiefs[item] if isinstance(item, int) else item for item in own["found"]["arrays"]]
    return {**own, "found": {**own["found"], "arrays": held}}


def _without_the_chiefs(snapshot: Snapshot, ranks: core.DistributedContext) -> Snapshot:
    """Drop the arrays that the chief has too, such as an averaged model, to store them once."""
    if ranks.size == 1:
        return snapshot
    held = snapshot["arrays"]
    sums = [
        arrays.checksum(array) if arrays.size_of(array) >= _WORTH_SHARING_BYTES else None
        for array in held
    ]
    chiefs: Mapping[bytes, int] = ranks.broadcast({s: n for n, s in enumerate(sums) if s})
    if ranks.rank == 0:
        return snapshot
    own = [chiefs.get(s, array) if s else array for s, array in zip(sums, held, strict=True)]
    return {**snapshot, "arrays": own}


def _ids(groups: list[list[tuple[Any, ...]]]) -> list[list[list[int]]]:
    return [[list(map(id, group)) for group in optimizer] for optimizer in groups]

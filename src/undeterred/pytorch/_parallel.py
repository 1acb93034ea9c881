"""Data parallelism: the process group, and the wrapper that keeps ranks' models alike."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from undeterred import core


class Phase:
    """Where the loop stands. The context and its models share one."""

    def __init__(self, aggregation_frequency: int) -> None:
        self.aggregation_frequency = aggregation_frequency
        self.batch_idx: int | None = None
        self.is_validating = False

    @property
    def is_accumulating(self) -> bool:
        return self.batch_idx is not None and (self.batch_idx + 1) % self.aggregation_frequency != 0

    def __deepcopy__(self, memo: Any) -> "Phase":
        return self


class ParallelModel(DistributedDataParallel):
    """DDP that also answers for the attributes of the model inside it."""

    def __init__(self, module: torch.nn.Module, phase: Phase) -> None:
        # Without this flag DDP rebuilds its buckets after an attempt's first step. The order of
        # the sums then depends on where the attempt began, and from 4 ranks on so do the weights.
        super().__init__(module, find_unused_parameters=True)
        self._phase = phase
        _use_up_the_flags_warning(next(module.parameters()).device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._phase.is_validating:  # Ranks have unequal numbers of batches, so must not talk.
            return self.module(*args, **kwargs)
        with self.no_sync() if self._phase.is_accumulating else contextlib.nullcontext():
            return DistributedDataParallel.forward(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)

    def adopt_chiefs_buffers(self) -> None:
        """So that every rank validates the model that the checkpoint will hold."""
        for buffer in self.module.buffers():
            shared = buffer.contiguous()
            dist.broadcast(shared, src=0)
            buffer.copy_(shared)


def _use_up_the_flags_warning(device: torch.device) -> None:
    """The first model with no unused parameter makes DDP advise turning the flag off, which users
    cannot do. That comes once in a process, from C++, where no warnings filter reaches."""
    stand_in = torch.nn.PReLU(device=device)  # Unlike most layers, it draws no random weights.
    parallel = DistributedDataParallel(stand_in, find_unused_parameters=True)
    with open(os.devnull, "wb") as nowhere, os.fdopen(os.dup(2), "wb") as stderr:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
        try:
            parallel(torch.zeros(1, device=device))
        finally:
            os.dup2(stderr.fileno(), 2)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    inner: torch.nn.Module = model.module if isinstance(model, ParallelModel) else model
    return inner


def device_of(ranks: core.DistributedContext) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", ranks.local_rank)
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def launched_ranks(
    ranks: core.DistributedContext | None = None,
) -> Iterator[core.DistributedContext | None]:
    """Join these ranks, or else those that a launcher started; None if there are neither."""
    if ranks is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        ranks = core.DistributedContext.from_torch_distributed()
    if ranks is None or ranks.size == 1 or dist.is_initialized():
        yield ranks
        return
    dist.init_process_group("nccl" if device_of(ranks).type == "cuda" else "gloo")
    yield ranks
    # Not after an error, when it could wait for ranks that will never come.
    dist.destroy_process_group()

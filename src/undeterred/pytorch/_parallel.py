"""Data parallelism: the process group, and the wrapper that keeps ranks' models alike."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from undeterred import core
from undeterred.errors import InvalidExperimentException
from undeterred.journal.spec import managed_spec

_SHARDED = frozenset(("DTensor", "ShardedTensor", "FullyShardedDataParallel"))


class Phase:
    """Where the loop stands. The context and its models share one."""

    def __init__(self, aggregation_frequency: int) -> None:
        self.aggregation_frequency = aggregation_frequency
        self.batch_idx: int | None = None
        self.is_validating = False
        # The ids of the parallel models that this batch has called, with gradients.
        self.called: set[int] = set()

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
        # Private, as a public name would hide the inner model's attribute of that name.
        self._averaged = [parameter for parameter in module.parameters() if parameter.requires_grad]
        _use_up_the_flags_warning(next(module.parameters()).device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._phase.is_validating:  # Ranks have unequal numbers of batches, so must not talk.
            return self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            self._phase.called.add(id(self))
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
        """Copy the chief's buffers, so that every rank validates the model that is saved."""
        for buffer in self.module.buffers():
            shared = buffer.contiguous()
            dist.broadcast(shared, src=0)
            buffer.copy_(shared)


class StrayGradients:
    """Averages the gradients that DDP does not, without which the ranks would drift apart.

    They are those of a model that a batch uses without calling it, as in `model.encode(x)`, and
    of parameters that were frozen when their model was wrapped, were added later, or are in none.
    """

    def __init__(
        self, models: Sequence[torch.nn.Module], optimizers: Sequence[Any], phase: Phase
    ) -> None:
        self._models = models
        self._optimizers = optimizers
        self._phase = phase
        self._sizes: list[int] = []
        # The optimizers' parameters, by the id of the parallel model that averages them, or None.
        self._by_model: dict[int | None, list[torch.Tensor]] = {}
        self._are_averaged = False

    def before_step(self) -> None:
        """Average now if that is still due, as when a trial calls `loss.backward()` itself."""
        if not self._are_averaged:
            self.average()
        self._are_averaged = False

    def average(self) -> None:
        self._are_averaged = True
        if not (parameters := [p for p in self._outside_ddp() if p.requires_grad]):
            return
        used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)
        dist.all_reduce(used := used.to(parameters[0].device))
        gradients = []
        for parameter in itertools.compress(parameters, used.tolist()):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad.detach().div_(dist.get_world_size()))
        for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
            work.wait()

    def _outside_ddp(self) -> list[torch.Tensor]:
        groups = [g["params"] for optimizer in self._optimizers for g in optimizer.param_groups]
        if (sizes := [len(self._models), *map(len, groups)]) != self._sizes:
            parts = (part for model in self._models for part in model.modules())
            owners = {
                id(p): id(m)
                for m in parts
                if isinstance(m, ParallelModel)
                for p in m._averaged  # noqa: SLF001
            }
            self._sizes, self._by_model = sizes, {}
            for parameter in dict.fromkeys(itertools.chain.from_iterable(groups)):
                self._by_model.setdefault(owners.get(id(parameter)), []).append(parameter)
        called = self._phase.called
        return [p for model, own in self._by_model.items() if model not in called for p in own]


def is_sharded(tensors: Iterable[Any]) -> bool:
    return any(kind.__name__ in _SHARDED for kind in set(map(type, tensors)))


def refuse_sharded(models: Iterable[torch.nn.Module]) -> None:
    """Raise for a sharded model, of which a checkpoint would hold only the chief's part."""
    for model in models:
        kinds = {type(part).__name__ for part in (*model.parameters(), *model.modules())}
        if sharded := kinds & _SHARDED:
            raise InvalidExperimentException(
                f"The model {type(unwrapped(model)).__name__} is sharded ({min(sharded)}), and a "
                "checkpoint would hold only one rank's part of it. Sharded models are not "
                "supported: pass the whole model to wrap_model, and do not shard it afterwards."
            )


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
    """Choose this rank's device. A managed trial uses only the GPUs that it holds."""
    spec = managed_spec()
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if spec is not None and spec.gpu_uuids and usable <= ranks.local_rank:
        cause = (
            f"PyTorch {torch.__version__} was built without CUDA"
            if not torch.backends.cuda.is_built()
            else f"PyTorch {torch.__version__} cannot reach it: check the driver's version"
        )
        raise InvalidExperimentException(
            f"The trial holds a GPU, but {cause}. Install a build that suits this machine, or "
            "train on the CPU with resources.slots_per_trial: 0."
        )
    if not usable or (spec is not None and not spec.gpu_uuids):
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

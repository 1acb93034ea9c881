"""Open the Core API context for a callback that was given none."""

from typing import TYPE_CHECKING

from undeterred import core
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.lightning._logger import Logger

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# By attempt. A managed script's callbacks share one, as it holds the ranks' connections.
_managed: dict[str, core.Context] = {}


def for_trainer(trainer: "Trainer") -> core.Context:
    """A plain script whose trainer has our logger goes on with that logger's trial."""
    spec = managed_spec()
    if spec and spec.uuid in _managed and not _managed[spec.uuid]._closed:
        return _managed[spec.uuid]
    ranks = core.DistributedContext(
        rank=trainer.global_rank,
        size=trainer.world_size,
        local_rank=trainer.local_rank,
        local_size=trainer.world_size // trainer.num_nodes,
        cross_rank=trainer.node_rank,
        cross_size=trainer.num_nodes,
        chief_ip=trainer._accelerator_connector.cluster_environment.main_address,
    )
    shared = None if spec else ranks.broadcast(_loggers_attempt(trainer))
    if shared:
        manual = core.TensorboardMode.MANUAL
        return core.Context(shared, ranks, tensorboard_mode=manual, _is_guest=True)
    context = core.init(distributed=ranks)
    context.start()
    if spec:
        _managed[spec.uuid] = context
    return context


def _loggers_attempt(trainer: "Trainer") -> AttemptSpec | None:
    links = (each.run._link for each in trainer.loggers if isinstance(each, Logger))
    return next((link.spec for link in links if link), None)

"""The Core API as module attributes, for recording a plain script as an experiment.

After `init` it has `train`, `checkpoint`, `distributed`, `preempt`, `searcher` and `info`.
"""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

from undeterred import core
from undeterred.core import DistributedContext as DistributedContext
from undeterred.core import PreemptMode as PreemptMode
from undeterred.core import TensorboardMode as TensorboardMode
from undeterred.journal.spec import AttemptSpec
from undeterred.runtime.attempt import attempt_of, open_context
from undeterred.tracking import scripts

logger = logging.getLogger("undeterred.core")

_Storage = str | os.PathLike[str] | Mapping[str, Any]
_FORWARDED = ("train", "checkpoint", "distributed", "preempt", "searcher", "info")
_context: core.Context | None = None


@dataclasses.dataclass
class Config:
    """What a plain script is recorded as. A managed script's is ignored, but for `hparams`.

    Args:
        name: The experiment's name.
        hparams: The hyperparameters. A managed trial's values are written into them.
        data: As in an experiment's config, as are `description`, `labels`, `searcher` and
            `checkpoint_storage`.
        workspace: The workspace, which is created as needed.
        project: The project, which is created as needed.
        external_experiment_id: Runs that give the same one are trials of one experiment.
        external_trial_id: A run that repeats both ids continues that trial.
    """

    name: str | None = None
    hparams: Mapping[str, Any] | None = None
    data: Mapping[str, Any] | None = None
    description: str | None = None
    labels: list[str] | None = None
    workspace: str | None = None
    project: str | None = None
    checkpoint_storage: _Storage | None = None
    searcher: Mapping[str, Any] | None = None
    external_experiment_id: str | None = None
    external_trial_id: str | None = None


DefaultConfig = UnmanagedConfig = Config


def init_context(
    *,
    config: Config | None = None,
    defaults: Config | None = None,
    unmanaged: Config | None = None,
    client: Any = None,
    distributed: DistributedContext | None = None,
    checkpoint_storage: _Storage | None = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> core.Context:
    """Make a context for a `with` block.

    Args:
        config: What the script is recorded as.
        defaults: An older name for `config`, whose fields give way to the other two.
        unmanaged: An older name for `config`, whose fields give way to that one's.
        client: Has no effect, as every client reads the same store.
        distributed: The ranks. The default is one rank.
        checkpoint_storage: A folder, a URL, or a dict as in a config. The default is the config's,
            or else the store.
        preempt_mode: Which ranks call `should_preempt`.
        tensorboard_mode: Which TensorBoard files are kept.
    """
    given = [vars(part) for part in (defaults, unmanaged, config) if part is not None]
    settings = {key: value for part in given for key, value in part.items() if value is not None}
    owners: list[Config] = []
    if settings and core.get_cluster_info() is not None:
        owners = [p for p in (config, unmanaged, defaults) if p and p.hparams is not None]
        logger.info("The experiment's own config applies, and not the one given to core_v2.")
        settings = {}
    hparams = settings.pop("hparams", {})
    ids = {key: settings.pop(key, None) for key in ("external_experiment_id", "external_trial_id")}
    if ids["external_trial_id"] is not None and ids["external_experiment_id"] is None:
        raise ValueError("external_trial_id needs an external_experiment_id.")

    def begin() -> AttemptSpec:
        names: dict[str, Any] = {
            key: None if value is None else str(value) for key, value in ids.items()
        }
        return scripts.begin({**settings, "hyperparameters": hparams}, hparams, **names)

    storage = checkpoint_storage or settings.get("checkpoint_storage")
    # Unlike `core.init`, this does not insist on ranks where a trial has several slots.
    ranks = distributed or DistributedContext.alone()
    make = functools.partial(
        core.Context, preempt_mode=preempt_mode, tensorboard_mode=tensorboard_mode
    )
    context = open_context(make, begin, ranks, storage)
    if owners:
        attempt_of(context).recorder.connect_hparams(owners[0].hparams, owners[0])
    context.info = core.ClusterInfo(attempt_of(context).spec)
    return context


def init(**arguments: Any) -> None:
    """Open the module's context, with the `arguments` of `init_context`, closing any earlier one.

    The run ends at `close`, or when the script does.
    """
    global _context
    close()
    _context = init_context(**arguments).__enter__()


def close() -> None:
    """End the run that `init` began, if one is open."""
    global _context
    context, _context = _context, None
    if context is not None:
        context.close()


def url_reverse_webui_exp_view() -> str:
    """The experiment's page or, with no server, the command that shows the experiment."""
    spec = attempt_of(_open()).spec
    if spec.server is None:
        return f"undeterred experiment describe {spec.experiment_id}"
    # A run that began while its server was down has no id yet.
    return f"{spec.server}/experiments/{spec.experiment_id}" if spec.experiment_id else spec.server


def __getattr__(name: str) -> Any:
    if name not in _FORWARDED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_open(), name)


def _open() -> core.Context:
    if _context is None:
        raise AttributeError("Call core_v2.init() first.")
    return _context

"""Open a process's connection to its trial, and close it with the right outcome."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from undeterred.core._checkpoint import CheckpointContext
from undeterred.core._distributed import DistributedContext
from undeterred.core._info import ClusterInfo
from undeterred.core._preempt import PreemptContext, PreemptMode
from undeterred.core._profiler import ProfilerContext
from undeterred.core._searcher import SearcherContext
from undeterred.core._tensorboard import Tensorboard, TensorboardMode
from undeterred.core._train import TrainContext
from undeterred.errors import InvalidConfigurationException, StorageError
from undeterred.journal import records
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.link.base import Link, open_link
from undeterred.storage import locations
from undeterred.tracking import Run, capture, exiting, scripts, sequence
from undeterred.tracking.endings import ending

logger = logging.getLogger("undeterred.core")

_ALERT_LEVELS = {"debug": 10, "info": 20, "warn": 30, "warning": 30, "error": 40}


class ExperimentalCoreContext:
    def __init__(self, link: Link) -> None:
        self._link = link

    def report_task_using_checkpoint(self, checkpoint: Any) -> None:
        """Make this trial's metrics show in `checkpoint.get_metrics()`."""
        self._link.append(records.CheckpointUsed(checkpoint.uuid))

    def report_task_using_model_version(self, model_version: Any) -> None:
        self.report_task_using_checkpoint(model_version.checkpoint)


class Context:
    """One process's view of its trial. Use it in a `with` block, which records how it ended.

    One that is left open is closed when the process exits. A guest writes to an attempt that
    something else in the process has opened, and leaves the ending to that.
    """

    def __init__(
        self,
        spec: AttemptSpec,
        distributed: DistributedContext,
        preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
        tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
        *,
        _is_guest: bool = False,
    ) -> None:
        self._link = link = open_link(spec)
        self._pid = os.getpid()
        self._closed = _is_guest
        self._tensorboard = Tensorboard(link, distributed.rank, TensorboardMode(tensorboard_mode))
        self.info = ClusterInfo(spec) if spec.managed else None
        self.distributed = distributed
        self.run = Run(spec.trial_id, link if distributed.rank == 0 else None, spec)
        if distributed.rank == 0:
            self.run._earlier_steps = link.earlier_steps(of_context=True)
        self.run._broadcast = distributed.broadcast
        if self.run._script_hparams and not _is_guest:
            self.run._script_hparams.record_given([])
        self.train = TrainContext(link, distributed, self._tensorboard, self.run)
        self.checkpoint = CheckpointContext(link, distributed, self.train, self.run.flush)
        self.preempt = PreemptContext(link, distributed, preempt_mode)
        self.searcher = SearcherContext(link, distributed, self.train)
        self.profiler = ProfilerContext(link, distributed.rank)
        self.experimental = ExperimentalCoreContext(link)
        self._watching = contextlib.ExitStack()
        self._origin = sequence.Origin()
        if not _is_guest:
            self._watch_exit()

    def alert(
        self, title: str | None = None, description: str | None = None, level: str = "info"
    ) -> None:
        """Put a marked line in the trial's log."""
        if level not in _ALERT_LEVELS:
            raise ValueError(f"level must be one of {', '.join(_ALERT_LEVELS)}, not {level!r}.")
        text = ": ".join(part for part in (title, description) if part)
        lines = f"{logging.getLevelName(_ALERT_LEVELS[level])}: Alert: {text}".splitlines()
        self._link.append(records.LogLines(time.time(), self.distributed.rank, "stdout", lines))

    def start(self) -> None:
        if self._link.spec.managed:
            self._watching.enter_context(capture.start(self.run, capture.IN_A_TRIAL))
        if (self._link.spec.config.get("profiling") or {}).get("enabled"):
            self.profiler.on()

    def __enter__(self) -> "Context":
        self.run.__enter__()
        self.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._close(error) is records.Outcome.INVALID_HP:
            if not self._link.spec.managed:  # A supervisor says so itself.
                logger.warning("The script ends early. InvalidHP: %s", error)
            sys.exit(0)

    def close(
        self,
        exc_type: type[BaseException] | None = None,
        exc_val: BaseException | None = None,
        exc_tb: TracebackType | None = None,
    ) -> None:
        self._close(exc_val)

    def _watch_exit(self) -> None:
        spec, self._closed = self._link.spec, False

        def close(cause: BaseException | None) -> None:
            self._close(cause if spec.managed else self._origin.outcome(cause))

        self._watching.enter_context(exiting.watching(spec, close))

    def _close(self, error: BaseException | None) -> records.Outcome | None:
        if self.run._take_up:  # The script's own account counts over ours.
            self.run._take_up()
        if self._closed or os.getpid() != self._pid:
            return None
        self._closed = True
        sequence.forget(self.run)
        self._watching.close()
        ended = ending(error, self.distributed.rank if self.distributed.size > 1 else None)
        ends_a_script = not self._link.spec.managed and self.distributed.rank == 0
        is_known = not isinstance(error, exiting.UnknownExit)
        try:
            self.run.flush()
            self.profiler.off()
            self._tensorboard.close()
            # Before the other ranks learn of the exit, so that theirs are the later errors. And a
            # script's journal often has room when the catalog has none.
            if ended.error is not None or (ends_a_script and is_known):
                self._link.append(ended)
            self._link.close()
            if ends_a_script:
                scripts.finish(self._link.spec, ended.outcome, error)
        except StorageError:
            if error is None:
                raise
        finally:
            self.distributed.close()
        return ended.outcome


def init(
    *,
    distributed: DistributedContext | None = None,
    checkpoint_storage: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> Context:
    """Connect to the trial that this process was started for, or else record a new one."""
    return open_context(
        scripts.begin, distributed, checkpoint_storage, preempt_mode, tensorboard_mode
    )


def open_context(
    begin: Callable[[], AttemptSpec],
    distributed: DistributedContext | None,
    checkpoint_storage: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> Context:
    """`begin` makes the attempt of a plain script, and is called on its chief alone."""
    storage = locations.for_checkpoints(checkpoint_storage) if checkpoint_storage else None
    spec = managed_spec()
    if spec and spec.total_slots > 1 and distributed is None:
        raise InvalidConfigurationException(
            f"This trial has {spec.total_slots} slots, so core.init needs a DistributedContext, "
            "such as distributed=DistributedContext.from_torch_distributed()."
        )
    ranks = distributed or DistributedContext.alone()
    is_in_sequence = spec is None and ranks.size == 1
    if is_in_sequence:
        sequence.end_left_behind(sequence.Origin())
    spec = spec or ranks.broadcast(begin() if ranks.rank == 0 else None)
    spec = scripts.with_storage(spec, "checkpoint_storage", storage=storage)
    context = Context(spec, ranks, preempt_mode, tensorboard_mode)
    if not is_in_sequence:
        return context
    return sequence.join(context, context.run, context._origin, context._close, context._watch_exit)

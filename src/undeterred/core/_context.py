"""The Core API's entry point, and the context that holds its parts."""

import functools
import logging
import os
import sys
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from undeterred.core._checkpoint import CheckpointContext
from undeterred.core._info import ClusterInfo
from undeterred.core._preempt import PreemptContext, PreemptMode
from undeterred.core._profiler import ProfilerContext
from undeterred.core._searcher import SearcherContext
from undeterred.core._train import TrainContext
from undeterred.journal import records
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link
from undeterred.runtime.attempt import Attempt, open_context
from undeterred.runtime.distributed import DistributedContext
from undeterred.runtime.tensorboard import TensorboardMode
from undeterred.tracking import scripts

logger = logging.getLogger("undeterred.core")

_ALERT_LEVELS = {"debug": 10, "info": 20, "warn": 30, "warning": 30, "error": 40}


class ExperimentalCoreContext:
    """Links a trial to the checkpoints that it evaluates. It is `context.experimental`."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def report_task_using_checkpoint(self, checkpoint: Any) -> None:
        """Make this trial's metrics show in the `get_metrics()` of `checkpoint`."""
        self._link.append(records.CheckpointUsed(checkpoint.uuid))

    def report_task_using_model_version(self, model_version: Any) -> None:
        """Make this trial's metrics show in those of the checkpoint of `model_version`."""
        self.report_task_using_checkpoint(model_version.checkpoint)


class Context:
    """One process's view of its trial, from `core.init`.

    Use it in a `with` block, which records how it ended. One that is left open is closed when a
    later one takes its place, or the process exits.

    Attributes:
        train: Reports metrics, progress and metadata.
        checkpoint: Saves and restores checkpoints.
        preempt: Tells when to save and exit.
        searcher: Tells how long to train.
        distributed: This process's rank, and the collectives.
        info: What `get_cluster_info()` returns.
        run: The trial's `Run`, for further series, media, artifacts and splits.
        profiler: Records the machine's use.
        experimental: Links the trial to checkpoints that it evaluates.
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
        self._attempt = attempt = Attempt(spec, distributed, tensorboard_mode, is_guest=_is_guest)
        self.info = ClusterInfo(spec) if spec.managed else None
        self.distributed = distributed
        self.run = attempt.run
        self.train = TrainContext(attempt)
        self.checkpoint = CheckpointContext(attempt)
        self.preempt = PreemptContext(attempt.link, distributed, preempt_mode)
        self.searcher = SearcherContext(attempt, self.train)
        self.profiler = ProfilerContext(attempt)
        self.experimental = ExperimentalCoreContext(attempt.link)

    def alert(
        self, title: str | None = None, description: str | None = None, level: str = "info"
    ) -> None:
        """Put a marked line with `title` and `description` in the trial's log.

        `level` is `debug`, `info`, `warn`, `warning` or `error`. No webhook is called.
        """
        if level not in _ALERT_LEVELS:
            raise ValueError(f"level must be one of {', '.join(_ALERT_LEVELS)}, not {level!r}.")
        text = ": ".join(part for part in (title, description) if part)
        lines = f"{logging.getLevelName(_ALERT_LEVELS[level])}: Alert: {text}".splitlines()
        self._attempt.link.append(
            records.LogLines(time.time(), self.distributed.rank, "stdout", lines)
        )

    def start(self) -> None:
        """Start capture, and profiling if the config enables it, as a `with` block does."""
        self._attempt.start_capture()
        if (self._attempt.spec.config.get("profiling") or {}).get("enabled"):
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
        if self._attempt.close(error) is records.Outcome.INVALID_HP:
            if not self._attempt.spec.managed:  # A supervisor says so itself.
                logger.warning("The script ends early. InvalidHP: %s", error)
            sys.exit(0)

    def close(
        self,
        exc_type: type[BaseException] | None = None,
        exc_val: BaseException | None = None,
        exc_tb: TracebackType | None = None,
    ) -> None:
        """End the trial, as failed if `exc_val` is an error. `exc_type` and `exc_tb` are unused."""
        self._attempt.close(exc_val)

    def __attempt__(self) -> Attempt:
        return self._attempt


def init(
    *,
    distributed: DistributedContext | None = None,
    checkpoint_storage: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> Context:
    """Connect to the trial that this process was started for, or else record a new one.

    Args:
        distributed: The ranks. A trial with several slots must give them.
        checkpoint_storage: A folder, a URL, or a dict as in a config. The default is the config's,
            or else the store.
        preempt_mode: Which ranks call `should_preempt`.
        tensorboard_mode: Which TensorBoard files are kept.
    """
    make = functools.partial(Context, preempt_mode=preempt_mode, tensorboard_mode=tensorboard_mode)
    return open_context(make, scripts.begin, distributed, checkpoint_storage)

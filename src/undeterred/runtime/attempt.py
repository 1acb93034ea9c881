"""Open a process's connection to its attempt, and close it with the right outcome."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from undeterred.errors import InvalidConfigurationException, StorageError
from undeterred.journal import records
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.link.base import open_link
from undeterred.runtime.distributed import DistributedContext
from undeterred.runtime.reporter import Reporter
from undeterred.runtime.tensorboard import Tensorboard, TensorboardMode
from undeterred.storage import locations
from undeterred.tracking import capture, exiting, scripts, sequence
from undeterred.tracking.capture.resources import Monitor
from undeterred.tracking.endings import ending
from undeterred.tracking.run import Run, recorder_of


class Attempt:
    """One process's share of an attempt: the state behind a `core.Context`.

    Every rank has a link here, while `run` writes only on the chief. A guest writes to an attempt
    that something else in the process has opened, and leaves the ending to that.
    """

    def __init__(
        self,
        spec: AttemptSpec,
        ranks: DistributedContext,
        tensorboard_mode: TensorboardMode,
        *,
        is_guest: bool,
    ) -> None:
        self.link = link = open_link(spec)
        self.ranks = ranks
        self.is_closed = is_guest
        self.tensorboard = Tensorboard(link, ranks.rank, TensorboardMode(tensorboard_mode))
        self.run = Run(spec.trial_id, link if ranks.rank == 0 else None, spec)
        self.recorder = recorder = recorder_of(self.run)
        if ranks.rank == 0:
            recorder.earlier_steps = link.earlier_steps(of_context=True)
        recorder.broadcast = ranks.broadcast
        if recorder.script_hparams and not is_guest:
            recorder.script_hparams.record_given([])
        self.reporter = Reporter(link, self.tensorboard, recorder)
        self.profiler: Monitor | None = None
        self._pid = os.getpid()
        self._watching = contextlib.ExitStack()
        self._origin = sequence.Origin()
        if not is_guest:
            self._watch_exit()

    @property
    def spec(self) -> AttemptSpec:
        return self.link.spec

    def start_capture(self) -> None:
        """In a managed trial, capture TensorBoard's writers and `torch.save` until the end."""
        if self.spec.managed:
            self._watching.enter_context(capture.start(self.recorder, capture.IN_A_TRIAL))

    def stop_profiler(self) -> None:
        if self.profiler is not None:
            self.profiler.stop()
            self.profiler = None

    def join_sequence(self, context: object) -> None:
        """Let a later run end this attempt, once the script has left `context` behind."""
        sequence.join(context, self.recorder, self._origin, self.close, self._watch_exit)

    def close(self, error: BaseException | None) -> records.Outcome | None:
        """End the attempt and return its outcome, or None if it is not this call's to end."""
        if self.recorder.reopen:  # The script's own account counts over ours.
            self.recorder.reopen()
        if self.is_closed or os.getpid() != self._pid:
            return None
        self.is_closed = True
        sequence.forget(self.recorder)
        self._watching.close()
        ended = ending(error, self.ranks.rank if self.ranks.size > 1 else None)
        ends_a_script = not self.spec.managed and self.ranks.rank == 0
        is_known = not isinstance(error, exiting.UnknownExit)
        try:
            self.recorder.flush()
            self.stop_profiler()
            self.tensorboard.close()
            # Before the other ranks learn of the exit, so that theirs are the later errors. And a
            # script's journal often has room when the catalog has none.
            if ended.error is not None or (ends_a_script and is_known):
                self.link.append(ended)
            self.link.close()
            if ends_a_script:
                scripts.finish(self.spec, ended.outcome, error)
        except StorageError:
            if error is None:
                raise
        finally:
            self.ranks.close()
        return ended.outcome

    def _watch_exit(self) -> None:
        spec, self.is_closed = self.spec, False

        def close(cause: BaseException | None) -> None:
            self.close(cause if spec.managed else self._origin.outcome(cause))

        self._watching.enter_context(exiting.watching(spec, close))


class _HasAttempt(Protocol):
    def __attempt__(self) -> Attempt: ...


_Context = TypeVar("_Context", bound=_HasAttempt)


def attempt_of(context: _HasAttempt) -> Attempt:
    """The state behind a `core.Context`. The special method keeps it from the names users see."""
    return context.__attempt__()


def open_context(
    make_context: Callable[[AttemptSpec, DistributedContext], _Context],
    begin: Callable[[], AttemptSpec],
    distributed: DistributedContext | None,
    checkpoint_storage: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> _Context:
    """Make a context for the managed attempt of this process, or else for the one from `begin`.

    `begin` is called on a plain script's chief alone.
    """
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
    context = make_context(spec, ranks)
    if is_in_sequence:
        attempt_of(context).join_sequence(context)
    return context

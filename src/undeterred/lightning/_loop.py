"""Reach the places in Lightning's fit loop that have no hook, and resume from them exactly.

Every hook fires with part of a step or an epoch still to do: the module's own hook, validation,
a scheduler, logging. A checkpoint taken there loses that part, so ours are taken between them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.lightning._framework import capture_random_state, restore_random_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

RandomState = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Draws:
    """One rank's random state, which Lightning's checkpoints lack.

    A loader shuffles either when its iterator is made or when that is first read. Both are None
    between epochs.
    """

    now: RandomState
    at_iterator: RandomState | None
    at_first_batch: RandomState | None


@contextlib.contextmanager
def wrapped(owner: object, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of one object's method go to `wrapper`, with the original as the first argument."""
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        delattr(owner, method)


def resuming_from(trainer: "Trainer", path: Path) -> contextlib.AbstractContextManager[None]:
    """As if `fit`, which has begun by the time that a callback hears of it, was given `path`."""

    def load(resume_start: Callable[..., None], *_: Any, **__: Any) -> None:
        resume_start(path, weights_only=False)

    return wrapped(trainer._checkpoint_connector, "resume_start", load)


def is_between_epochs(trainer: "Trainer") -> bool:
    return bool(_epochs(trainer).started == _epochs(trainer).processed)


def epochs_completed(trainer: "Trainer") -> float:
    whole = float(_epochs(trainer).processed)
    if is_between_epochs(trainer):
        return whole
    batches = trainer.fit_loop.epoch_loop.batch_progress
    done = 1 if batches.is_last_batch else batches.current.completed / trainer.num_training_batches
    return whole + done


def _epochs(trainer: "Trainer") -> Any:
    """Unlike `current_epoch`, `processed` counts an epoch before its means are logged."""
    return trainer.fit_loop.epoch_progress.current


class Gaps:
    """Calls `visit` once after each optimizer step that another follows, when all else is done."""

    def __init__(self, trainer: "Trainer", visit: Callable[[], None], saved: Draws | None) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._visit = visit
        self._saved = saved
        self._visited_step = 0
        self._at_start = capture_random_state()
        self._at_iterator: RandomState | None = None
        self._at_first_batch: RandomState | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._visited_step = self._trainer.global_step
        with (
            wrapped(self._loop, "on_advance_start", self._start_epoch),
            wrapped(self._loop.epoch_loop, "advance", self._train_batch),
        ):
            yield

    def draws(self) -> Draws:
        if is_between_epochs(self._trainer):
            return Draws(capture_random_state(), None, None)
        return Draws(capture_random_state(), self._at_iterator, self._at_first_batch)

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if self._saved and self._saved.at_iterator is None:
            self._take_up(self._saved)
        self._visit_once()
        start()
        # The first epoch's iterator is made before training starts.
        is_first = self._trainer.current_epoch == 0
        self._at_iterator = self._at_start if is_first else capture_random_state()
        self._at_first_batch = None

    def _train_batch(self, train: Callable[[Any], None], fetcher: Any) -> None:
        if self._saved:
            self._replay(fetcher, self._saved)
            self._take_up(self._saved)
        self._at_first_batch = self._at_first_batch or capture_random_state()
        self._visit_once()
        train(fetcher)

    def _visit_once(self) -> None:
        if self._trainer.global_step != self._visited_step:
            self._visited_step = self._trainer.global_step
            self._visit()

    def _replay(self, fetcher: Any, saved: Draws) -> None:
        """Left alone, Lightning would fill the rest of the epoch from the start of a new order."""
        assert saved.at_iterator
        assert saved.at_first_batch
        self._at_iterator, self._at_first_batch = saved.at_iterator, saved.at_first_batch
        if fetcher.combined_loader._state_dicts():  # Such loaders have been put back already.
            return
        restore_random_state(saved.at_iterator)
        iter(fetcher)
        restore_random_state(saved.at_first_batch)
        # Not `for` over the fetcher, which would begin another pass.
        done = self._loop.epoch_loop.batch_progress.current.completed
        for _ in range(done):
            next(fetcher, None)

    def _take_up(self, saved: Draws) -> None:
        """No step is half done, so Lightning must make none of its amends for a restart."""
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()
        restore_random_state(saved.now)
        self._saved = None

"""Follow a trainer's loaders, and put them back where they were.

Left alone, the trainer skips batches without loading them, so what they would have drawn is drawn
by later ones, and it takes a stream's length from `max_steps`.
"""

import collections
import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate.data_loader import DataLoaderShard  # type: ignore[import-untyped]

from undeterred.harness import script_state
from undeterred.harness.bridge import wrapped
from undeterred.harness.found.state import Snapshot, StateFinder
from undeterred.harness.torch.passes import Evaluations, Pass, Passes, draws_its_order_once
from undeterred.harness.torch.persistent_workers import Workers, has_persistent_workers

_END = object()


class Loaders:
    """Records a fit's passes over its loaders, so that a restart can repeat them."""

    def __init__(self, trainer: Any, finder: StateFinder, workers: Workers) -> None:
        self._trainer = trainer
        self._workers = workers
        self._get_eval_dataloader = trainer.get_eval_dataloader
        self._loader = trainer.callback_handler.train_dataloader
        self._is_ordered_once = draws_its_order_once(self._loader)
        self._passes = Passes([self._loader], finder, workers)
        workers.follow(self._loader)
        self._iterator: Any = None
        # The batch that Accelerate had read ahead when the checkpoint was taken.
        self._read_ahead: list[Any] = []
        # By the data set's name, for loaders whose workers persist.
        self._evaluations: dict[str | None, Evaluations]
        self._evaluations = collections.defaultdict(lambda: Evaluations(workers))
        # How many batches this epoch has had, and how many of those the trainer itself skipped.
        self.batches = self._skipped = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            wrapped(self._trainer, "get_batch_samples", self._fetch),
            wrapped(self._trainer, "get_eval_dataloader", self._note_evaluation),
        ):
            yield

    def begin_epoch(self, epoch: int, skipped: int) -> None:
        self._passes.begin(epoch)
        self.batches = self._skipped = skipped

    def capture(self, *, is_between_epochs: bool) -> dict[str, Any] | None:
        """Return the loaders' state, or None if a restart could not put them back."""
        evaluations = {name: each.capture() for name, each in self._evaluations.items()}
        saved: dict[str, Any] = {"evaluations": evaluations, "batches": self.batches}
        if self._skipped or (is_between_epochs and not self._passes.persist):
            return saved
        frame = getattr(self._iterator, "gi_frame", None)
        reads_ahead = frame and type(self._loader) is DataLoaderShard and not is_between_epochs
        ahead = [frame.f_locals.get("next_batch")] if frame and reads_ahead else []
        saved |= {"passes": self._passes.capture(), "ahead": script_state.pickled(ahead)}
        return saved if self._passes.can_repeat and saved["ahead"] else None

    def restore(self, saved: Mapping[str, Any], found: Snapshot, *, is_fork: bool) -> None:
        for name, passes in saved["evaluations"].items():
            loader = self._get_eval_dataloader(name)
            self._workers.follow(loader)
            self._evaluations[name].repeat(passes, [loader], lambda _, own=loader: own)  # type: ignore[misc]
        self.batches = saved["batches"]
        self._skipped = 0 if "passes" in saved else self.batches
        self._passes.repeat(saved.get("passes", []), found, self._start_again, is_fork=is_fork)
        self._read_ahead = pickle.loads(saved["ahead"]) if "ahead" in saved else []

    def _start_again(self, saved: Pass) -> Iterator[Any]:
        batches = getattr(getattr(self._loader, "batch_sampler", None), "batch_sampler", None)
        for holder in (self._loader, batches):
            if set_epoch := getattr(holder, "set_epoch", None):
                set_epoch(saved.epoch)
        iterator: Iterator[Any] = iter(self._loader)
        self._iterator = iterator
        return iterator

    def rest_of_epoch(self, skip: Callable[..., Any], *arguments: Any) -> Any:
        """Stands in for the trainer's `get_resumed_dataloader`."""
        return skip(*arguments) if self._skipped else self._iterator

    def _fetch(self, fetch: Callable[..., Any], iterator: Any, *arguments: Any) -> Any:
        if iterator is not self._iterator:
            self._iterator, self._read_ahead = iterator, []
        return fetch(self._watched(iterator), *arguments)

    def _watched(self, iterator: Any) -> Iterator[Any]:
        while True:
            if self._skipped:  # This pass cannot be repeated.
                batch = next(iterator, _END)
            else:
                self._passes.before_fetch(may_affect_order=not self._is_ordered_once)
                batch = next(iterator, _END)
                self._passes.after_fetch(affects_order=not self._is_ordered_once)
            if batch is _END:
                return
            self.batches += 1
            yield self._read_ahead.pop() if self._read_ahead else batch

    def _note_evaluation(self, get: Callable[..., Any], eval_dataset: Any = None) -> Any:
        loader = get(eval_dataset)
        if has_persistent_workers(loader):
            name = eval_dataset if isinstance(eval_dataset, str) else None
            self._workers.follow(loader)
            self._evaluations[name].begin([loader])
        return loader

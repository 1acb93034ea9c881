"""Follow a trainer's loaders, and put them back where they were.

Left alone, the trainer skips batches without loading them, so what they would have drawn is drawn
by later ones, and it takes a stream's length from `max_steps`.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate.data_loader import DataLoaderShard

from undeterred.harness import _script_state
from undeterred.harness._found_state import Snapshot, StateFinder
from undeterred.harness._passes import Passes, draws_its_order_once, has_persistent_workers
from undeterred.harness._torch_state import RandomState, capture_random_state, restore_random_state
from undeterred.harness._wrapping import wrapped

_END = object()


class Loaders:
    def __init__(self, trainer: Any, finder: StateFinder) -> None:
        self._trainer = trainer
        self._finder = finder
        self._loader = trainer.callback_handler.train_dataloader
        self._is_ordered_once = draws_its_order_once(self._loader)
        self._passes = Passes()
        self._iterator: Any = None
        # The batch that Accelerate had read ahead when the checkpoint was taken.
        self._read_ahead: list[Any] = []
        # Only for workers that persist: each evaluation's data set, and the generators then.
        self._evaluations: list[tuple[str | None, RandomState]] = []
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
        self._passes.begin(epoch, self._finder.mark(), [self._loader])
        self.batches = self._skipped = skipped

    def capture(self, *, is_between_epochs: bool) -> dict[str, Any] | None:
        """None if a restart could not put the loaders back."""
        saved: dict[str, Any] = {"evaluations": self._evaluations, "batches": self.batches}
        if self._skipped or (is_between_epochs and not has_persistent_workers(self._loader)):
            return saved
        frame = getattr(self._iterator, "gi_frame", None)
        reads_ahead = frame and type(self._loader) is DataLoaderShard and not is_between_epochs
        ahead = [frame.f_locals.get("next_batch")] if frame and reads_ahead else []
        saved |= {"passes": self._passes.state_dict(), "ahead": _script_state.pickled(ahead)}
        return saved if self._passes.can_repeat and saved["ahead"] else None

    def restore(self, saved: Mapping[str, Any], found: Snapshot, *, is_fork: bool) -> None:
        for dataset, random in saved["evaluations"]:
            restore_random_state(random)
            for _ in self._trainer.get_eval_dataloader(dataset):
                pass
        self.batches = saved["batches"]
        self._skipped = 0 if "passes" in saved else self.batches
        self._passes.load_state_dict(saved.get("passes", []))
        for each in self._passes.kept:
            self._finder.rewind(each.found, found, is_fork=is_fork)
            batches = getattr(getattr(self._loader, "batch_sampler", None), "batch_sampler", None)
            for holder in (self._loader, batches):
                if hasattr(holder, "set_epoch"):
                    holder.set_epoch(each.epoch)
            restore_random_state(each.random)
            self._iterator = iter(self._loader)
            each.repeat(lambda: next(self._iterator, None))
        if not self._passes.kept:
            self._passes.begin(0, None, [])  # Nothing of it will be repeated.
        self._read_ahead = pickle.loads(saved["ahead"]) if "ahead" in saved else []

    def rest_of_epoch(self, skip: Callable[..., Any], *arguments: Any) -> Any:
        """Stands in for the trainer's `get_resumed_dataloader`."""
        return skip(*arguments) if self._skipped else self._iterator

    def _fetch(self, fetch: Callable[..., Any], iterator: Any, *arguments: Any) -> Any:
        if iterator is not self._iterator:
            self._iterator, self._read_ahead = iterator, []
        return fetch(self._watched(iterator), *arguments)

    def _watched(self, iterator: Any) -> Iterator[Any]:
        while True:
            if not self._is_ordered_once:
                self._passes.before_fetch()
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
            self._evaluations.append((name, capture_random_state(of_gpus=False)))
        return loader

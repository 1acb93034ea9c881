"""Follow a fit's loaders, and put them back where they were.

Left alone, Lightning fills the rest of an epoch from the start of a new order.
"""

# Lightning has no public way to its fetchers and combined loaders.
# ruff: noqa: SLF001

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from undeterred.harness import script_state
from undeterred.harness.bridge import wrapped
from undeterred.harness.found.state import Snapshot, StateFinder
from undeterred.harness.torch.fit_state import (
    RandomState,
    capture_random_state,
    restore_random_state,
)
from undeterred.harness.torch.passes import Evaluations, Pass, Passes, draws_its_order_once
from undeterred.harness.torch.persistent_workers import Workers, has_persistent_workers
from undeterred.lightning import _loop

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainingLoaders:
    """The loaders that a fit starts with. A restart builds these, and none that were reloaded."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        loop: Any = trainer.fit_loop
        self._combined, self._fetcher = loop._combined_loader, loop._data_fetcher
        self.loaders = list(self._combined.flattened)
        # Those with a position of their own, which need not be read again.
        self.stateful = [each for each in self.loaders if _is_stateful(each)]
        self._is_ordered_once = all(map(draws_its_order_once, self.loaders))
        self._draws_as_it_goes = len(self.loaders) > 1 or not self._is_ordered_once
        self._iterators: list[Any] = []

    @contextlib.contextmanager
    def watching(self, finder: StateFinder, workers: Workers) -> Iterator[None]:
        self._passes = Passes(self.loaders, finder, workers)
        loop = self._trainer.fit_loop.epoch_loop
        with (
            wrapped(loop, "on_run_start", self._begin_pass),
            wrapped(loop, "_on_before_fetch", self._before_fetch),
            wrapped(loop, "_on_after_fetch", self._after_fetch),
        ):
            yield

    def capture(self) -> dict[str, Any] | None:
        """Return the loaders' state, or None if a restart could not put them back."""
        is_between = _loop.is_between_epochs(self._trainer)
        if self._is_reloaded():
            now = self._trainer.fit_loop._combined_loader.flattened  # type: ignore[union-attr]
            lives_on = (x for x in now if any(x is first for first in self.loaders))
            if any(has_persistent_workers(each) or _is_stateful(each) for each in lives_on):
                return None
            return {} if is_between and self._trainer.fit_loop._should_reload_train_dl else None
        saved: dict[str, Any] = {}
        if self.stateful:
            if not is_between and len(self.stateful) < len(self.loaders):
                return None
            saved["states"] = [each.state_dict() for each in self.stateful]
        elif not is_between or self._passes.persist:
            if not self._passes.can_repeat:
                return None
            saved["passes"] = self._passes.capture()
        if not is_between:
            kept = vars(self._fetcher).keys() & {"fetched", "done", "batches"}
            saved["fetcher"] = script_state.pickled({k: vars(self._fetcher)[k] for k in kept})
            if saved["fetcher"] is None:
                return None
        return saved

    def restore(self, saved: Mapping[str, Any], found: Snapshot | None, *, is_fork: bool) -> None:
        fetcher = self._fetcher
        if "states" in saved:
            self._set_epoch(self._trainer.current_epoch)
            for loader, state in zip(self.stateful, saved["states"], strict=True):
                loader.load_state_dict(state)
            fetcher.iterator = iter(self._combined)
        self._passes.repeat(saved.get("passes", []), found, self._start_again, is_fork=is_fork)
        if "fetcher" in saved:
            vars(fetcher).update(pickle.loads(saved["fetcher"]))
            self._listen()

    def from_draws(self, draws: Mapping[str, Any]) -> dict[str, Any]:
        """What `capture` gives, for a checkpoint that holds only a rank's random state."""
        if draws["at_iterator"] is None:
            return {}
        loop = self._trainer.fit_loop
        done = loop.epoch_loop.batch_progress.current.completed
        if self.stateful:
            states = self._trainer._checkpoint_connector._loaded_checkpoint["loops"]["fit_loop"]
            saved = {"states": states["state_dict"]["combined_loader"]}
        else:
            begun = {"epoch": self._trainer.current_epoch, "random": draws["at_iterator"]}
            saved = {"passes": [{**begun, "fetches": done, "draws": {0: draws["at_first_batch"]}}]}
        return {**saved, "fetcher": pickle.dumps({"fetched": done, "batches": []})}

    def _start_again(self, saved: Pass) -> Iterator[Any]:
        self._set_epoch(saved.epoch)
        if saved.has_own_iterator:
            self._fetcher.iterator = iter(self._combined)
        iterator: Iterator[Any] = self._fetcher.iterator
        return iterator

    def _is_reloaded(self) -> bool:
        return self._trainer.fit_loop._data_fetcher is not self._fetcher

    def _is_recording(self) -> bool:
        return not (self.stateful or self._is_reloaded())

    def _set_epoch(self, epoch: int) -> None:
        for loader in self.loaders:
            batches = getattr(loader, "batch_sampler", None)
            for holder in (loader, batches):
                if hasattr(sampler := getattr(holder, "sampler", None), "set_epoch"):
                    sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def _listen(self) -> None:
        """A fetcher calls these around each read, also when it reads ahead."""
        loop = self._trainer.fit_loop.epoch_loop
        self._fetcher._start_profiler = loop._on_before_fetch
        self._fetcher._stop_profiler = loop._on_after_fetch

    def _begin_pass(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        if not self._is_recording():
            begin(fetcher)
            return
        begun = self._passes.begin(self._trainer.current_epoch)
        earlier = self._combined._iterator
        self._listen()
        begin(fetcher)
        begun.has_own_iterator = self._combined._iterator is not earlier

    def _before_fetch(self, before: Callable[[], None]) -> None:
        if self._is_recording():
            self._iterators = list(self._combined._iterator.iterators)
            self._passes.before_fetch(may_affect_order=self._draws_as_it_goes)
        before()

    def _after_fetch(self, after: Callable[[], None]) -> None:
        after()
        if self._is_recording():
            # Of combined loaders, a short one starts over within the epoch.
            pairs = zip(self._iterators, self._combined._iterator.iterators, strict=False)
            has_cycled = any(then is not now for then, now in pairs)
            self._passes.after_fetch(affects_order=has_cycled or not self._is_ordered_once)


class ValidationLoaders:
    """The validation loaders that a fit first builds, and the passes that it makes over them."""

    def __init__(self, trainer: "Trainer", workers: Workers) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._builds = 0
        self._at_build: RandomState | None = None
        self._passes = Evaluations(workers)

    @property
    def loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            wrapped(self._loop, "setup_data", self._build),
            wrapped(self._loop, "reset", self._begin_pass),
        ):
            yield

    def capture(self) -> dict[str, Any] | None:
        """Return the loaders' state, or None if the next validation would use a reloaded one."""
        if self._builds <= 1:
            return {
                "at_build": self._at_build,
                "passes": self._passes.capture(),
                "builds": self._builds,
            }
        trainer = self._trainer
        period = trainer.check_val_every_n_epoch or 1
        next_epoch = trainer.current_epoch + -(trainer.current_epoch + 1) % period
        age = next_epoch - self._loop._last_val_dl_reload_epoch
        if age < trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            return None
        return {"at_build": self._at_build, "passes": [], "builds": self._builds}

    def restore(self, saved: Mapping[str, Any]) -> None:
        if saved["at_build"] and not self.loaders:
            restore_random_state(saved["at_build"])
            self._trainer.validating = True
            self._loop.setup_data()
            self._trainer.training = True
        self._passes.repeat(saved["passes"], self.loaders, self._start_again)
        self._builds = saved["builds"]

    def _start_again(self, lengths: list[int | float]) -> Iterable[Any]:
        combined: Any = self._loop._combined_loader
        combined.limits = lengths
        return combined  # type: ignore[no-any-return]

    def _build(self, build: Callable[[], None]) -> None:
        earlier = self._loop._combined_loader
        is_due = earlier is None or self._loop._should_reload_val_dl
        if is_due and not self._builds:
            self._at_build = capture_random_state(of_gpus=False)
        build()
        self._builds += is_due

    def _begin_pass(self, begin: Callable[[], None]) -> None:
        if self._builds == 1 and any(map(has_persistent_workers, self.loaders)):
            self._passes.begin(self.loaders, [*self._loop.max_batches])
        begin()


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")

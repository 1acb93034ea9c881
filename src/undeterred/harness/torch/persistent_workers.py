"""Carry the state of a loader's persistent workers across a restart.

Their generators and their copies of the data set run on from one epoch to the next. So as each pass
starts, every worker takes any state that it is given, and reports its own. They exchange files, as
a loader's queues take only its own messages.
"""

# PyTorch has no public way into a loader's workers.
# ruff: noqa: SLF001

import contextlib
import functools
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from undeterred.harness.bridge import wrapped
from undeterred.harness.found.state import StateFinder
from undeterred.harness.torch.fit_state import capture_random_state, restore_random_state

# By worker.
States = list[bytes]


def has_persistent_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


class Workers:
    """Follows the persistent workers that loaders start until `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        # By the loader's id. The states are those of its first pass since `forget`.
        self._folders: dict[int, Path] = {}
        self._states: dict[int, States | None] = {}

    def follow(self, loader: Any) -> None:
        loader = _own(loader)
        if has_persistent_workers(loader) and "_get_iterator" not in vars(loader):
            start = functools.partial(self._start, loader)
            self._stack.enter_context(wrapped(loader, "_get_iterator", start))

    def forget(self, loaders: list[Any]) -> None:
        for loader in loaders:
            self._states.pop(id(_own(loader)), None)

    def states(self, loaders: list[Any]) -> list[States] | None:
        """As each loader's pass began. None unless all the persistent workers have told theirs."""
        found = [
            self._states.get(id(_own(each))) for each in loaders if has_persistent_workers(each)
        ]
        return [states for states in found if states] if found and all(found) else None

    def give(self, loaders: list[Any], states: list[States]) -> None:
        """Have running workers begin their next pass from these states."""
        for loader, own in zip(filter(has_persistent_workers, loaders), states, strict=False):
            for worker, state in enumerate(own):
                (self._folders[id(_own(loader))] / f"given-{worker}").write_bytes(state)

    def _start(self, loader: Any, start: Callable[[], Any]) -> Any:
        folder = Path(
            self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        own = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(_init_worker, folder, own)
        try:
            iterator = start()
        finally:
            loader.worker_init_fn = own
        self._folders[id(loader)] = folder
        _collect(folder, iterator)
        self._states[id(loader)] = None  # A restart has these by starting them in the same way.
        begin = functools.partial(self._begin_pass, loader)
        self._stack.enter_context(wrapped(iterator, "_reset", begin))
        return iterator

    def _begin_pass(self, loader: Any, reset: Callable[..., None], *arguments: Any) -> None:
        reset(*arguments)
        self._states.setdefault(id(loader), _collect(self._folders[id(loader)], loader._iterator))


def _own(loader: Any) -> Any:
    """The loader within one of Accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def _collect(folder: Path, iterator: Any) -> States | None:
    """Wait for every worker's report. None if one has died, or holds what cannot be saved."""
    states = []
    for worker, process in enumerate(iterator._workers):
        report = folder / f"told-{worker}"
        while not report.exists():
            if not process.is_alive():
                return None
            time.sleep(0.001)
        states.append(report.read_bytes())
        report.unlink()
    return states if all(states) else None


def _init_worker(folder: Path, own: Callable[[int], None] | None, worker: int) -> None:
    """Runs in a worker, where PyTorch makes a fetcher as each pass starts."""
    data = sys.modules["torch"].utils.data
    try:
        if own:
            own(worker)
    finally:
        _tell(folder, worker, b"")
    create = data._DatasetKind.create_fetcher
    finder: StateFinder | None = None

    def create_fetcher(kind: Any, dataset: Any, batched: Any, collate: Any, *rest: Any) -> Any:
        nonlocal finder
        if finder is not None:
            _exchange(folder, worker, finder)
            return create(kind, dataset, batched, collate, *rest)
        finder = first = _find_state(dataset, collate)
        fetcher = create(kind, dataset, batched, collate, *rest)

        def first_fetch(*arguments: Any) -> Any:
            del fetcher.fetch
            with first.first_call(may_cache=True):
                return fetcher.fetch(*arguments)

        fetcher.fetch = first_fetch
        return fetcher

    data._DatasetKind.create_fetcher = create_fetcher


def _find_state(dataset: Any, collate: Any) -> StateFinder:
    """A worker's copy of a model never changes, and may be on a GPU that it cannot use."""
    models = (sys.modules["torch"].nn.Module,)
    return StateFinder({"dataset": dataset, "collate_fn": collate}, opaque=models, is_quiet=True)


def _exchange(folder: Path, worker: int, finder: StateFinder) -> None:
    if (given := folder / f"given-{worker}").exists():
        random, found = pickle.loads(given.read_bytes())
        given.unlink()
        finder.restore(found)
        restore_random_state(random)
    found = finder.capture(copy=False)
    state = capture_random_state(of_gpus=False), found
    _tell(folder, worker, b"" if found["lost"] else pickle.dumps(state))


def _tell(folder: Path, worker: int, state: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):  # The workers may outlive the fit.
        (folder / f"telling-{worker}").write_bytes(state)
        (folder / f"telling-{worker}").rename(folder / f"told-{worker}")

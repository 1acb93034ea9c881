"""Finish checkpoints, in the background where the controller allows it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from undeterred.journal import records
from undeterred.link.base import Link
from undeterred.system.disk import DiskFull, means_disk_full
from undeterred.tracking import ranks


class Saver:
    """Finishes checkpoints one at a time. An error in the background surfaces at the next call."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._in_flight: Future[None] | None = None
        if ranks.is_chief():  # Another rank may get here while the chief still sets up.
            link.append(records.LoopStarted())

    def begin(self) -> Path:
        self.wait()
        return self._link.begin_checkpoint()

    def finish(
        self,
        folder: Path,
        metadata: Mapping[str, Any],
        write: Callable[[], None],
        *,
        in_background: bool,
    ) -> None:
        """Call `write`, then commit the folder."""
        captured, mark = time.time(), records.StateCaptured(folder.name)

        def save() -> None:
            with self.abandoning_on_error(folder):
                write()
                if not in_background:  # What its hooks logged is part of it.
                    self._link.append(mark)
                replays_after = captured if in_background else time.time()
                step = metadata["steps_completed"]
                self._link.commit_checkpoint(folder, step, captured, metadata, replays_after)

        if in_background:
            self._link.append(mark)
            self._in_flight = self._thread.submit(save)
        else:
            save()

    def abandon(self, folder: Path) -> None:
        self._link.abandon_checkpoint(folder)

    @contextlib.contextmanager
    def abandoning_on_error(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abandon(folder)
            if means_disk_full(error):
                raise DiskFull(folder.parent) from error
            raise

    def poll(self) -> None:
        if self._in_flight is not None and self._in_flight.done():
            self.wait()

    def wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.result()

    def close(self) -> None:
        self._thread.shutdown()

"""Record what is written through PyTorch's and tensorboardX's `SummaryWriter`."""

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from undeterred.journal import records
from undeterred.tracking.patching import Guard, Patch, once_imported, patched
from undeterred.tracking.recorder import Recorder
from undeterred.tracking.values import checked_name, one_number


@contextlib.contextmanager
def watching(recorder: Recorder, *, managed: bool) -> Iterator[None]:
    listener = _Listener(recorder, managed)
    with (
        once_imported("torch.utils.tensorboard.writer", listener.guard, listener.patches),
        once_imported("tensorboardX.writer", listener.guard, listener.patches),
    ):
        yield


class _Listener:
    def __init__(self, recorder: Recorder, managed: bool) -> None:
        self.guard = Guard("tensorboard")
        self._recorder = recorder
        self._managed = managed
        # The folder, the writer and the step that each series was last written from.
        self._latest: dict[str, tuple[str, weakref.ref[Any], int]] = {}
        self._prefixes = weakref.WeakKeyDictionary[Any, dict[str, str]]()
        self._threads_in_add_scalars: set[int] = set()

    def patches(self, module: Any) -> list[Patch]:
        return [
            patched(module.FileWriter, "add_summary", self.guard.after(self._take_summary)),
            patched(module.SummaryWriter, "add_scalars", self._around_add_scalars),
        ]

    def _take_summary(
        self,
        _result: None,
        writer: Any,
        summary: Any,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        from undeterred.tracking.summaries import records_of

        if threading.get_ident() in self._threads_in_add_scalars or not summary.value:
            return
        step = int(global_step or 0)
        prefix = self._prefix(summary.value[0].tag, writer, step)
        when = time.time() if walltime is None else walltime
        for record in records_of(summary, step, when, prefix=prefix):
            if isinstance(record, records.Hparams):
                if self._recorder.trial_values:  # Its hyperparameters are the searcher's.
                    self._recorder.trial_values.compare(record.values)
                else:
                    self._recorder.log_hparams(record.values)
            elif isinstance(record, records.LogLines):
                self._recorder.append(record)
            elif isinstance(record, records.Scalars):
                record.values = self._well_named(record.values)
                self._recorder.log_scalars(record)
            else:
                self._recorder.store(record)

    def _around_add_scalars(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record the call itself, as its summaries all bear the main tag and differ by folder."""
        self._threads_in_add_scalars.add(threading.get_ident())
        try:
            return self.guard.after(self._take_scalars)(call, *args, **kwargs)
        finally:
            self._threads_in_add_scalars.discard(threading.get_ident())

    def _take_scalars(
        self,
        _result: None,
        writer: Any,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        file_writer = writer._get_file_writer()  # noqa: SLF001
        step, values = int(global_step or 0), {}
        for tag, value in tag_scalar_dict.items():
            name = self._prefix(f"{main_tag}/{tag}", file_writer, step) + f"{main_tag}/{tag}"
            if (number := one_number(name, value)) is not None:
                values[name] = number
        when = time.time() if walltime is None else walltime
        named = self._well_named(values)
        self._recorder.log_scalars(records.Scalars(records.TRAINING, step, when, named))

    def _well_named(self, values: Mapping[str, float]) -> dict[str, float]:
        """The values whose names are within the limit. Any other is dropped with a warning."""
        kept = {}
        for name, value in values.items():
            with self.guard:
                kept[checked_name(name)] = value
        return kept

    def _prefix(self, tag: str, writer: Any, step: int) -> str:
        """Keep a tag apart from a managed trial's own metrics, and from another writer's tag.

        A later writer's gets the last parts of its folder's path, as few as make it unique. In
        the same folder it gets a number, unless it goes on from where the other writer stopped.
        """
        folder, own = os.path.normpath(writer.get_logdir()), self._prefixes.setdefault(writer, {})
        parts = folder.split(os.sep)  # noqa: PTH206 - It may be a URL.
        name, prefix, numbers = parts[-1], own.get(tag, ""), itertools.count(2)
        while latest := self._latest.get(prefix + tag):
            its_folder, its_writer, last = latest
            if its_folder != folder:
                prefix = f"{parts.pop() if parts else 'other'}/{prefix}"
            elif its_writer() is writer or step > last or (step == last and not its_writer()):
                break
            else:
                prefix = f"{name} ({next(numbers)})/"
        own[tag], self._latest[prefix + tag] = prefix, (folder, weakref.ref(writer), step)
        return f"tensorboard/{prefix}" if self._managed else prefix

"""The handle through which a process records values for its trial."""

import contextlib
import functools
import itertools
import logging
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

import msgspec

from undeterred._masking import Masker
from undeterred.errors import ServerUnreachable, StorageError
from undeterred.store.intake import records
from undeterred.store.link import AttemptSpec, Link, open_link
from undeterred.store.processes import interrupts, liveness
from undeterred.tracking import _hparams, _ranks
from undeterred.tracking._device_queue import DeviceQueue, is_on_a_device
from undeterred.tracking.values import (
    checked_group,
    checked_name,
    checked_step,
    one_number,
    plain,
    texts,
)

logger = logging.getLogger("undeterred")

_READY_TO_PACK = frozenset((float, int, bool))
_Encoded = tuple[records.MediaKind, bytes]


class Run:
    """Records values for one trial. Each survives `kill -9` once its call has returned.

    Threads may share it, and a forked or unpickled copy writes to the same trial. Only rank 0
    writes, so every rank may make the same calls. `id` is the trial's, as `client.get_trial`
    takes it.
    """

    def __init__(self, trial_id: int, link: Link | None) -> None:
        self._id = trial_id
        self.name: str | None = link.spec.config.get("name") if link else None
        self.project: str | None = link.spec.config.get("project") if link else None
        self.closed = False
        self._own_link = link
        self._home_pid: int | None = liveness.own_pid
        self._device_queue = DeviceQueue(self._append)
        self._steps: dict[str, Iterator[int]] = {}
        self._masker = Masker()
        self._latest_step = 0
        self._media_steps: dict[tuple[str, str], int] = {}
        # Set where a training loop knows the current step.
        self._clock: Callable[[], int] | None = None
        # Set by `init`. A supervised trial would rather pause than go on with a full disk.
        self._outlives_failures = False
        self._has_warned = False
        self._end: Callable[[BaseException | None], None] | None = None

    @property
    def id(self) -> int:
        """0 while a run that began without its server has yet to reach it."""
        return self._id or (self._own_link.trial_id if self._own_link else 0)

    @id.setter
    def id(self, trial_id: int) -> None:
        self._id = trial_id

    def __repr__(self) -> str:
        return f"Run(id={self.id}, name={self.name!r})"

    def log(
        self, values: Mapping[str, Any], step: int | None = None, group: str = records.TRAINING
    ) -> None:
        """Add a point to each named series. Charts group names of the form `title/series`.

        The default step is the number of batches completed in a class-based trial, and
        otherwise one more than the group's last. A value on a GPU is not waited for, and counts
        as logged once it has been fetched, within about a second.
        """
        try:
            kinds = map(type, values.values())
        except (AttributeError, TypeError):
            raise TypeError(f"log takes a dict, such as {{'loss': 0.3}}, not {values!r}.") from None
        names, pack = _layout(group, *values)
        later = None
        if not _READY_TO_PACK.issuperset(kinds):
            later = {name: value for name, value in values.items() if is_on_a_device(value)}
            values = {n: one_number(n, value) for n, value in values.items() if n not in later}
            names, pack = _layout(group, *values)
        packed = pack(*values.values())
        if step is not None:
            step = checked_step(step)
            self._steps[group] = itertools.count(step + 1)
        elif self._clock:
            step = self._clock()
        else:
            step = next(self._steps.setdefault(group, itertools.count()))
        self._latest_step = step
        if later and self._link:
            self._device_queue.add(group, step, later)
        if packed:
            self._append(records.Points(group, step, time.time(), names, packed))

    def log_hparams(self, hparams: Any, section: str | None = None) -> None:
        """Add to the hyperparameters, from a dict, a `Namespace`, a dataclass or an object.

        Those of a managed trial are its searcher's to choose, so there they go to the metadata.
        """
        values = self._masker.value(_hparams.as_dict(hparams))
        values = {str(section): values} if section else values
        if (link := self._link) and link.spec.managed:
            with self._guarding():
                known = link.metadata().get("hparams")
                self.set_metadata({"hparams": records.overlaid(known, values)})
        else:
            self._append(records.Hparams(values))

    def add_tags(self, tags: str | Iterable[str]) -> None:
        """Tags are the labels of the trial's experiment."""
        self._append(records.Labels(texts("tags", tags)))

    def log_split(self, name: str, ids: Iterable[int | str]) -> None:
        """Record which samples a part of the data holds, in place of any earlier record."""
        listed = plain(ids if hasattr(ids, "tolist") else list(ids))
        if isinstance(ids, str) or not all(type(sample) in (int, str) for sample in listed):
            raise TypeError(f"The ids of split {name!r} must be whole numbers or strings.")
        self._append(records.Splits({str(name): records.Split(listed)}, automatic=False))

    def log_text(self, text: str) -> None:
        """Add lines to the trial's log."""
        lines = self._masker.text(plain(str(text))).splitlines()
        self._append(records.LogLines(time.time(), 0, "stdout", lines))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Set these keys of the trial's metadata, and keep the others."""
        self._append(records.Metadata(plain(dict(metadata)), replace=False))

    def log_image(
        self,
        title: str,
        series: str,
        image: Any,
        step: int | None = None,
        layout: str | None = None,
    ) -> None:
        """From a path, a PIL image, an array or a tensor; `layout` is "CHW" or "HWC".

        Here and for the other media, the default step is that of the latest `log`, or one more
        than this series' last if that is higher.
        """
        self._log_media(lambda: _media().image(image, layout=layout), title, series, step)

    def log_histogram(
        self, title: str, series: str, values: Any, step: int | None = None, bins: int = 64
    ) -> None:
        self._log_media(lambda: _media().histogram(values, bins), title, series, step)

    def log_table(self, title: str, series: str, table: Any, step: int | None = None) -> None:
        """From a DataFrame, a list of dicts, a dict of columns, or rows with a header first."""
        self._log_media(lambda: _media().table(table), title, series, step)

    def log_confusion_matrix(
        self,
        title: str,
        series: str,
        matrix: Any,
        step: int | None = None,
        labels: Iterable[Any] | None = None,
    ) -> None:
        """Rows are the true classes and columns the predicted ones, as in scikit-learn."""
        self._log_media(lambda: _media().confusion_matrix(matrix, labels), title, series, step)

    def log_figure(self, title: str, series: str, figure: Any, step: int | None = None) -> None:
        """A plotly figure stays interactive, and a matplotlib one becomes an image."""
        self._log_media(lambda: _media().figure(figure), title, series, step)

    def log_artifact(
        self,
        name: str,
        artifact: Any,
        metadata: Mapping[str, Any] | None = None,
        delete_after_upload: bool = False,
    ) -> None:
        """Store a file, folder, glob, dict, DataFrame, array or image, under a name of its own."""
        from undeterred.tracking import artifacts

        if link := self._link:
            with self._guarding():
                artifacts.save(link, name, artifact, metadata, delete_after_upload)

    @property
    def last_step(self) -> int | None:
        """The highest step of any series, from this process or another. It asks the store."""
        self.flush()
        if self._own_link:
            with self._guarding(), contextlib.suppress(ServerUnreachable):
                return max(_of_results(self._own_link.last_steps()), default=None)
        return self._latest_step if self._steps else None

    def flush(self) -> None:
        """Wait for the values that are still on a GPU. All others are written already."""
        self._device_queue.fetch()

    def close(self, error: BaseException | None = None) -> None:
        """End a run that `init` began in this process. What is logged afterwards is still kept."""
        if not isinstance(error, BaseException | None):
            raise TypeError(f"close takes the exception that ended the run, not {error!r}.")
        self.flush()
        if self._end and not self.closed and liveness.own_pid == self._home_pid:
            with interrupts.deferred(), self._guarding():
                self.closed = True
                self._end(error)

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close(error)

    def __reduce__(self) -> tuple[Any, ...]:
        spec = self._own_link.spec if self._own_link else None
        kept = ("name", "project", "_latest_step", "_media_steps", "_outlives_failures")
        next_steps = {group: self._peek(group) for group in list(self._steps)}
        return _copy, (self.id, spec, next_steps), {name: getattr(self, name) for name in kept}

    def _peek(self, group: str) -> int:
        step = next(self._steps[group])
        self._steps[group] = itertools.count(step)
        return step

    def _carry_on_from(self, next_steps: Mapping[str, int]) -> None:
        self._steps = {group: itertools.count(step) for group, step in next_steps.items()}
        self._latest_step = max(_of_results(next_steps), default=1) - 1

    @property
    def _link(self) -> Link | None:
        # A copy is asked each time, as it may be made before its process knows its rank.
        is_home = liveness.own_pid == self._home_pid
        return self._own_link if is_home or _ranks.is_chief() else None

    def _log_media(
        self, encode: Callable[[], _Encoded], title: str, series: str, step: int | None
    ) -> None:
        key = plain(str(title)), plain(str(series))
        if step is None and self._clock:
            step = self._clock()
        elif step is None:
            step = max(self._latest_step, self._media_steps.get(key, -1) + 1)
        step = checked_step(step)
        if self._link:
            kind, data = encode()
            self._append(records.Media(kind, *key, step, time.time(), data))
        self._media_steps[key] = step

    def _append(self, record: records.Record) -> None:
        if link := (self._own_link if liveness.own_pid == self._home_pid else self._link):
            try:
                link.append(record)
            except StorageError:  # `log` is too hot a path to enter the guard beforehand.
                with self._guarding():
                    raise

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if not self._outlives_failures:
                raise
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Training goes on, but some of it is not being tracked. %s", error)


@functools.lru_cache(maxsize=1024)
def _layout(group: str, *names: Any) -> tuple[bytes, Callable[..., bytes]]:
    """A loop logs the same names every time, so they are checked and encoded once."""
    checked_group(group)
    encoded = msgspec.msgpack.encode([checked_name(name) for name in names])
    return encoded, struct.Struct(f"<{len(names)}d").pack


def _of_results(steps: Mapping[str, int]) -> list[int]:
    """The steps of resource use count seconds."""
    return [step for group, step in steps.items() if group != records.SYSTEM]


def _media() -> Any:
    from undeterred.tracking import media  # It brings NumPy and Pillow.

    return media


def _copy(trial_id: int, spec: AttemptSpec | None, next_steps: Mapping[str, int]) -> Run:
    run = Run(trial_id, open_link(spec) if spec else None)
    run._home_pid = None
    run._carry_on_from(next_steps)
    return run

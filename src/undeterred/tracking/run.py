"""The handle through which a process records values for its trial."""

import contextlib
import copy
import functools
import itertools
import logging
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

import msgspec

from undeterred.errors import ServerUnreachable, StorageError
from undeterred.journal import notes, records
from undeterred.journal.jobs import Stage
from undeterred.journal.records import StepCounts
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.link.base import Link, open_link
from undeterred.system import interrupts, processes
from undeterred.system.masking import Masker
from undeterred.system.packing import is_long
from undeterred.tracking import (
    device_queue,
    older_hparams,
    ranks,
    search_metric,
    settings,
    trial_values,
)
from undeterred.tracking.continuing import ScriptHparams
from undeterred.tracking.device_queue import is_on_a_device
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
_MOST_COPIED_RUNS = 128
_copies_links: dict[tuple[str | None, ...], Link] = {}
_Encoded = tuple[records.MediaKind, bytes]


class Run:
    """Records values for one trial. Each survives `kill -9` once its call has returned.

    Threads may share it, and a forked or unpickled copy writes to the same trial. Only rank 0
    writes, so every rank may make the same calls. `id` is the trial's, as `client.get_trial`
    takes it.
    """

    def __init__(self, trial_id: int, link: Link | None, spec: AttemptSpec | None = None) -> None:
        """`spec` is for a rank that has no link."""
        self._id = trial_id
        self.name: str | None = None
        self.project: str | None = None
        self.closed = False
        self._home_pid: int | None = processes.own_pid
        self._steps: dict[str, Iterator[int]] = {}
        self._masker = Masker()
        self._latest_step = 0
        self._media_steps: dict[tuple[str, str], int] = {}
        # Where an earlier attempt's default steps stood. It is asked when one is first needed.
        self._earlier_steps: Callable[[], StepCounts] | None = None
        # Set where a training loop knows the current step.
        self._clock: Callable[[], int] | None = None
        # Set by `init`. A supervised trial would rather pause than go on with a full disk.
        self._outlives_failures = False
        self._has_warned = False
        self._end: Callable[[BaseException | None], None] | None = None
        self._is_in_a_block = False
        # Set by a logger between its trainer's fits and tests, when a later run may take its place.
        self._is_idle = False
        # Set while it is closed only because a later run has taken its place.
        self._take_up: Callable[[], None] | None = None
        # Set where there are ranks of the Core API: gives every rank the answer of rank 0.
        self._broadcast: Callable[[Any], Any] = ranks.broadcast
        self._has_asked = self._is_stopping = False
        self._given: dict[str, Any] = {}
        self._hparams: dict[str, Any] | None = None
        self._moving = threading.RLock()
        self._attach(link, spec)

    @property
    def id(self) -> int:
        """0 while a run that began without its server has yet to reach it."""
        self._reach(Stage.USES_TRIAL)
        return self._id or (self._own_link.trial_id if self._own_link else 0)

    @id.setter
    def id(self, trial_id: int) -> None:
        self._id = trial_id

    @property
    def hparams(self) -> dict[str, Any]:
        """The hyperparameters: those that the script has given, and over them a managed trial's.

        A script that continues a run by its id or name also finds that run's here, under its own.
        """
        if self._trial_values:
            self._trial_values.note_read()
        if self._hparams is None:
            self._hparams = self._merged_hparams()
        return self._hparams

    def __repr__(self) -> str:
        return f"Run(id={self.id}, name={self.name!r})"

    def log(
        self, values: Mapping[str, Any], step: int | None = None, group: str = records.TRAINING
    ) -> None:
        """Add a point to each named series. Charts group names of the form `title/series`.

        The default step is the number of batches completed in a class-based trial, and
        otherwise one more than the group's last. A value on a GPU is not waited for, and counts
        as logged once it has arrived, within a second of being computed.

        A missing value, such as None, adds no point.

        The searcher sees the value that `searcher.metric` names, which is waited for.
        """
        try:
            kinds = map(type, values.values())
        except (AttributeError, TypeError):
            raise TypeError(f"log takes a dict, such as {{'loss': 0.3}}, not {values!r}.") from None
        names, pack = _layout(group, *values)
        metric = self._search_metric
        if metric and metric.names.isdisjoint(values):
            metric = None
        later = None
        if not _READY_TO_PACK.issuperset(kinds):
            values, later = _now_and_later(values, metric.waits_for(group) if metric else ())
            names, pack = _layout(group, *values)
        packed = pack(*values.values())
        if not self._is_working:
            self._reach(Stage.WORKING)
        if step is not None:
            step = checked_step(step)
            self._steps[group] = itertools.count(step + 1)
        elif self._clock:
            step = self._clock()
        else:
            if self._earlier_steps:
                self._count_on()
            step = next(self._steps.get(group) or self._steps.setdefault(group, itertools.count()))
        self._latest_step = step
        if later and self._link:
            device_queue.add(self._log_scalars, group, step, later)
        # Even with no values, as the store counts default steps from these.
        self._append(records.Points(group, step, time.time(), names, packed))
        if metric:
            self._show_searcher(group, step, {str(n): float(v) for n, v in values.items()})

    def should_stop(self) -> bool:
        """Whether a managed trial should end now, as it is paused or its searcher has stopped it.

        Cheap enough to ask after every batch. After the searcher's metric has been logged, it
        waits for the verdict. Every rank must ask at the same point, and gets the same answer.
        """
        if not (self._spec and self._spec.managed):
            return False
        if not self._has_asked:  # One that never asks is stopped with SIGTERM instead.
            self._has_asked = True
            notes.leave(notes.ASKS)
        link = self._link
        if link and self._search_metric:
            with self._guarding():
                self._search_metric.release(link)
        is_due = link.preemption_requested() if link else self._spec.preemption_flag.exists()
        if self._broadcast(is_due) and not self._is_stopping:
            self._is_stopping = True
            notes.leave(notes.ACKNOWLEDGED)
            self._append(records.Ended(time.time(), records.Outcome.PREEMPTED))
        return self._is_stopping

    def log_hparams(self, hparams: Any, section: str | None = None) -> None:
        """Add to the hyperparameters, from a dict, a `Namespace`, a dataclass or an object.

        Those of a managed trial are its searcher's to choose, so there they go to the metadata.
        Those of a script that continues a run are kept with its attempt.
        """
        values = settings.as_dict(hparams)
        section = str(section) if section else None
        self._note_older_form(hparams, section)
        self._compare_hparams(values, section)
        self._record_hparams(values, section)

    def add_tags(self, tags: str | Iterable[str]) -> None:
        """Tags are the labels of the trial's experiment."""
        self._store(records.Labels(texts("tags", tags)))

    def log_split(self, name: str, ids: Iterable[int | str]) -> None:
        """Record which samples a part of the data holds, in place of any earlier record."""
        listed = plain(ids if hasattr(ids, "tolist") else list(ids))
        if isinstance(ids, str) or any(type(i) not in (int, str) or is_long(i) for i in listed):
            raise TypeError(f"The ids of split {name!r} must be whole numbers or strings.")
        self._store(records.Splits({str(name): records.Split(listed)}, automatic=False))

    def log_text(self, text: str) -> None:
        """Add lines to the trial's log."""
        lines = plain(str(text)).splitlines()
        self._append(records.LogLines(time.time(), 0, "stdout", lines))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Set these keys of the trial's metadata, and keep the others."""
        self._store(records.Metadata(settings.as_dict(metadata), replace=False))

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
        """From a frame of any library, an array, a list of records, a dict of columns, or rows."""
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

        self._reach(Stage.USES_TRIAL)
        if link := self._link:
            with self._guarding():
                artifacts.save(link, name, artifact, metadata, delete_after_upload)

    @property
    def last_step(self) -> int | None:
        """The highest step of any series, from this process or another. It asks the store."""
        self._reach(Stage.USES_TRIAL)
        self.flush()
        if self._own_link:
            with self._guarding(), contextlib.suppress(ServerUnreachable):
                return max(_of_results(self._own_link.last_steps()), default=None)
        return self._latest_step if self._steps else None

    def flush(self) -> None:
        """Wait for the values that are still on a GPU. All others are written already."""
        device_queue.flush()
        if self._search_metric and (link := self._link):
            with self._guarding():
                self._search_metric.release(link)

    def close(self, error: BaseException | None = None) -> None:
        """End a run that `init` began in this process. What is logged afterwards is still kept."""
        if not isinstance(error, BaseException | None):
            raise TypeError(f"close takes the exception that ended the run, not {error!r}.")
        self.flush()
        if self._take_up:  # The script's own account counts over ours.
            with self._guarding():
                self._take_up()
        if self._end and not self.closed and processes.own_pid == self._home_pid:
            with interrupts.deferred(), self._guarding():
                self.closed = True
                if self._search_metric and self._own_link:
                    self._search_metric.release(self._own_link, is_last_chance=True)
                self._end(error)

    def __enter__(self) -> "Run":
        self._is_in_a_block = True
        if self._take_up:
            with self._guarding():
                self._take_up()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close(error)

    def __reduce__(self) -> tuple[Any, ...]:
        self._reach(Stage.USES_TRIAL)
        self._count_on()
        spec = self._own_link.spec if self._own_link else None
        kept = ("name", "project", "_latest_step", "_media_steps", "_outlives_failures", "_given")
        next_steps = {group: self._peek(group) for group in list(self._steps)}
        return _copy, (self.id, spec, next_steps), {name: getattr(self, name) for name in kept}

    def _attach(self, link: Link | None, spec: AttemptSpec | None = None) -> None:
        """Write to this attempt from now on."""
        self._own_link = link
        self._spec = spec = link.spec if link else spec
        self._trial_values = trial_values.of(spec) if spec and spec.managed else None
        self._search_metric = search_metric.of(link) if link else None
        self._script_hparams = None
        if link:
            self._id = link.spec.trial_id
            self.name, self.project = link.spec.config.get("name"), link.spec.config.get("project")
        if link and not link.spec.managed:
            known = self._masker.value(link.spec.hparams)
            self._script_hparams = ScriptHparams(link.spec, self._append, known)
        self._is_working = self._script_hparams is None

    def _reach(self, stage: Stage) -> None:
        """Say how far the script has come. With `resume=True`, that may change its trial."""
        if not self._is_working:
            with self._moving:
                while (hparams := self._script_hparams) and hparams.stage < stage:
                    with self._guarding():
                        hparams.reach(stage)
                self._is_working = stage is Stage.WORKING

    def _connect(
        self, holder: Any, section: str | None = None, *, via: Any = None, is_kept: bool = False
    ) -> None:
        """Record a script's settings, once a managed trial's values have been put into them."""
        if self._trial_values:
            self._watch_hparams()
            self._trial_values.connect(holder, section, via=via, is_kept=is_kept)
        values = settings.as_dict(holder)
        self._note_older_form(holder, section)
        if self._trial_values:
            values = self._trial_values.applied_to(values, section)
        self._record_hparams(values, section)

    def _note_older_form(self, holder: Any, section: str | None) -> None:
        if (script := self._script_hparams) and script.job:
            script.job = older_hparams.added_to(script.job, holder, section)

    def _compare_hparams(self, values: Mapping[str, Any], section: str | None = None) -> None:
        if self._trial_values:
            self._watch_hparams()
            self._trial_values.compare(values, section)

    def _watch_hparams(self) -> None:
        if self._trial_values and self._link:
            self._trial_values.watch()

    def _record_hparams(self, hparams: Any, section: str | None = None) -> None:
        values = settings.as_dict(hparams)
        values = {section: values} if section else values
        self._given, self._hparams = records.overlaid(self._given, values), None
        if self._script_hparams:
            self._script_hparams.add(self._masker.value(values))
        elif values and (link := self._link):
            with self._guarding():
                known = link.metadata().get("hparams")
                self.set_metadata({"hparams": records.overlaid(known, self._masker.value(values))})

    def _merged_hparams(self) -> dict[str, Any]:
        spec, merged = self._spec, self._given
        if spec and self._trial_values:
            merged = records.overlaid(self._trial_values.applied_to(merged), spec.hparams)
        elif spec:
            merged = records.overlaid(spec.hparams, merged)
            if spec.number > 1 and not spec.prior_run and self._own_link:
                merged = records.overlaid(self._own_link.trial().hparams, merged)
        return copy.deepcopy(merged)

    def _log_scalars(self, scalars: records.Scalars) -> None:
        self._reach(Stage.WORKING)
        self._append(scalars)
        self._show_searcher(scalars.group, scalars.step, scalars.values)

    def _show_searcher(self, group: str, step: int, values: Mapping[str, float]) -> None:
        if self._search_metric and (link := self._link):
            in_loop = self._clock is not None
            with self._guarding():
                self._search_metric.take_logged(link, group, step, values, in_loop=in_loop)

    def _store(self, record: records.Record) -> None:
        """Append a record that belongs to the trial, and not only to the attempt."""
        self._reach(Stage.USES_TRIAL)
        self._append(record)

    def _peek(self, group: str) -> int:
        step = next(self._steps[group])
        self._steps[group] = itertools.count(step)
        return step

    def _count_on(self) -> None:
        """Take up an earlier attempt's default steps, for whatever has not been logged since."""
        earlier, self._earlier_steps = self._earlier_steps, None
        if earlier:
            counts = earlier()
            # What a script logs at step 0 whenever it starts says nothing of where it goes on.
            moved_on = {group for group in [*self._steps] if self._peek(group) > 1}
            if not moved_on:
                self._latest_step = counts.latest
            for group in counts.groups.keys() - moved_on:
                self._steps[group] = itertools.count(counts.groups[group])
            media = {(title, series): step for title, series, step in counts.media}
            self._media_steps = media | self._media_steps

    def _carry_on_from(self, next_steps: Mapping[str, int]) -> None:
        self._steps = {group: itertools.count(step) for group, step in next_steps.items()}
        self._latest_step = max(_of_results(next_steps), default=1) - 1

    @property
    def _link(self) -> Link | None:
        # A copy is asked each time, as it may be made before its process knows its rank.
        is_home = processes.own_pid == self._home_pid
        return self._own_link if is_home or ranks.is_chief() else None

    def _log_media(
        self, encode: Callable[[], _Encoded], title: str, series: str, step: int | None
    ) -> None:
        self._reach(Stage.USES_TRIAL)
        key = plain(str(title)), plain(str(series))
        if step is None and self._clock:
            step = self._clock()
        elif step is None:
            self._count_on()
            step = max(self._latest_step, self._media_steps.get(key, -1) + 1)
        step = checked_step(step)
        if self._link:
            kind, data = encode()
            self._append(records.Media(kind, *key, step, time.time(), data))
        self._media_steps[key] = step

    def _append(self, record: records.Record) -> None:
        if link := (self._own_link if processes.own_pid == self._home_pid else self._link):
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


def connect_hparams(run: Run, holder: Any, via: Any = None) -> dict[str, Any]:
    """Put a managed trial's values into a script's settings, if it has any, and return them all."""
    if holder is None:
        return run.hparams
    run._connect(holder, via=via)
    # Not the recorded form, in which a class or a function is only text.
    own = settings.items_of(holder) if isinstance(holder, Mapping) else run._given
    return dict(records.overlaid(own, copy.deepcopy(run._spec.hparams if run._spec else {})))


@functools.lru_cache(maxsize=1024)
def _layout(group: str, *names: Any) -> tuple[bytes, Callable[..., bytes]]:
    """A loop logs the same names every time, so they are checked and encoded once."""
    checked_group(group)
    encoded = msgspec.msgpack.encode([checked_name(name) for name in names])
    return encoded, struct.Struct(f"<{len(names)}d").pack


def _now_and_later(
    values: Mapping[str, Any], awaited: Collection[str]
) -> tuple[dict[str, float], dict[str, Any]]:
    """The numbers, and the values that are left on a device. In `log` it would slow every call."""
    later = {n: value for n, value in values.items() if is_on_a_device(value) and n not in awaited}
    numbers = {name: one_number(name, value) for name, value in values.items() if name not in later}
    return {name: number for name, number in numbers.items() if number is not None}, later


def _of_results(steps: Mapping[str, int]) -> list[int]:
    """The steps of resource use count seconds."""
    return [step for group, step in steps.items() if group != records.SYSTEM]


def _media() -> Any:
    from undeterred.tracking import media  # It brings NumPy and Pillow.

    return media


def _link_for_copies(spec: AttemptSpec) -> Link:
    """A pool unpickles a run for every task, and each link has a journal. So copies share one."""
    key = spec.uuid, spec.storage, spec.artifact_storage
    known = _copies_links.pop(key, None)
    link = _copies_links[key] = known or open_link(spec)
    for oldest in list(_copies_links)[:-_MOST_COPIED_RUNS]:
        with contextlib.suppress(KeyError, StorageError):
            _copies_links.pop(oldest).close()
    return link


def _copy(trial_id: int, spec: AttemptSpec | None, next_steps: Mapping[str, int]) -> Run:
    around = None if spec else managed_spec()
    own = around if around and around.trial_id == trial_id else None
    run = Run(trial_id, _link_for_copies(spec) if spec else None, own)
    run._home_pid = None
    run._carry_on_from(next_steps)
    return run

"""The state behind a `Run`, which is what the rest of Undeterred records through."""

import contextlib
import copy
import functools
import itertools
import logging
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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
_COPIED = ("name", "project", "latest_step", "media_steps", "outlives_failures", "given")
_Encoded = tuple[records.MediaKind, bytes]


class Recorder:
    """Writes one run's records to its attempt, and keeps its steps and hyperparameters.

    It never refers to the `Run` that wraps it, so that `sequence` can tell when a script has let go
    of that. The methods that `Run` also has are described there.
    """

    def __init__(self, trial_id: int, link: Link | None, spec: AttemptSpec | None = None) -> None:
        self.known_id = trial_id  # Unlike `id`, reading it does not count as using the trial.
        self.name: str | None = None
        self.project: str | None = None
        self.closed = False
        self._home_pid: int | None = processes.own_pid
        self._steps: dict[str, Iterator[int]] = {}
        self.masker = Masker()
        self.latest_step = 0
        self.media_steps: dict[tuple[str, str], int] = {}
        # Where an earlier attempt's default steps stood. It is asked when one is first needed.
        self.earlier_steps: Callable[[], StepCounts] | None = None
        # Set where a training loop knows the current step.
        self.clock: Callable[[], int] | None = None
        # Set by `init`. A supervised trial would rather pause than go on with a full disk.
        self.outlives_failures = False
        self.has_warned = False
        self.on_close: Callable[[BaseException | None], None] | None = None
        self.is_in_a_block = False
        # Set by a logger between its trainer's fits and tests, when a later run may take its place.
        self.is_idle = False
        # Set while it is closed only because a later run has taken its place.
        self.reopen: Callable[[], None] | None = None
        # Set where there are ranks of the Core API: gives every rank the answer of rank 0.
        self.broadcast: Callable[[Any], Any] = ranks.broadcast
        self._has_asked = self._is_stopping = False
        self.given: dict[str, Any] = {}
        self._hparams: dict[str, Any] | None = None
        # Held while the run changes its attempt, or is closed or opened by a later one.
        self.lock = threading.RLock()
        self.attach(link, spec)

    @property
    def id(self) -> int:
        self.reach(Stage.USES_TRIAL)
        return self.known_id or (self.own_link.trial_id if self.own_link else 0)

    @property
    def link(self) -> Link | None:
        """The link to write through, which only rank 0 has."""
        # A copy is asked each time, as it may be made before its process knows its rank.
        is_home = processes.own_pid == self._home_pid
        return self.own_link if is_home or ranks.is_chief() else None

    @property
    def hparams(self) -> dict[str, Any]:
        if self.trial_values:
            self.trial_values.note_read()
        if self._hparams is None:
            self._hparams = self._merged_hparams()
        return self._hparams

    def log(self, values: Mapping[str, Any], step: int | None, group: str) -> None:
        try:
            kinds = map(type, values.values())
        except (AttributeError, TypeError):
            raise TypeError(f"log takes a dict, such as {{'loss': 0.3}}, not {values!r}.") from None
        names, pack = _layout(group, *values)
        metric = self.search_metric
        if metric and metric.names.isdisjoint(values):
            metric = None
        later = None
        if not _READY_TO_PACK.issuperset(kinds):
            values, later = _now_and_later(values, metric.waits_for(group) if metric else ())
            names, pack = _layout(group, *values)
        packed = pack(*values.values())
        if not self.is_working:
            self.reach(Stage.WORKING)
        if step is not None:
            step = checked_step(step)
            self._steps[group] = itertools.count(step + 1)
        elif self.clock:
            step = self.clock()
        else:
            if self.earlier_steps:
                self._count_on()
            step = next(self._steps.get(group) or self._steps.setdefault(group, itertools.count()))
        self.latest_step = step
        if later and self.link:
            device_queue.add(self.log_scalars, group, step, later)
        # Even with no values, as the store counts default steps from these.
        points = records.Points(group, step, time.time(), names, packed)
        # This is `append`, written out to save a call on the hottest path.
        if link := (self.own_link if processes.own_pid == self._home_pid else self.link):
            try:
                link.append(points)
            except StorageError as error:
                self._tolerate(error)
        if metric:
            self.show_searcher(group, step, {str(n): float(v) for n, v in values.items()})

    def should_stop(self) -> bool:
        if not (self.spec and self.spec.managed):
            return False
        if not self._has_asked:  # One that never asks is stopped with SIGTERM instead.
            self._has_asked = True
            notes.leave(notes.ASKS)
        link = self.link
        if link and self.search_metric:
            with self.guarding():
                self.search_metric.release(link)
        is_due = link.preemption_requested() if link else self.spec.preemption_flag.exists()
        if self.broadcast(is_due) and not self._is_stopping:
            self._is_stopping = True
            notes.leave(notes.ACKNOWLEDGED)
            self.append(records.Ended(time.time(), records.Outcome.PREEMPTED))
        return self._is_stopping

    def log_hparams(self, hparams: Any, section: str | None = None) -> None:
        values = settings.as_dict(hparams)
        section = str(section) if section else None
        self._note_older_form(hparams, section)
        self.compare_hparams(values, section)
        self.record_hparams(values, section)

    def add_tags(self, tags: str | Iterable[str]) -> None:
        self.store(records.Labels(texts("tags", tags)))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        self.store(records.Metadata(settings.as_dict(metadata), replace=False))

    def log_artifact(
        self,
        name: str,
        artifact: Any,
        metadata: Mapping[str, Any] | None = None,
        delete_after_upload: bool = False,
    ) -> None:
        from undeterred.tracking import artifacts

        self.reach(Stage.USES_TRIAL)
        if link := self.link:
            with self.guarding():
                artifacts.save(link, name, artifact, metadata, delete_after_upload)

    @property
    def last_step(self) -> int | None:
        self.reach(Stage.USES_TRIAL)
        self.flush()
        if self.own_link:
            with self.guarding(), contextlib.suppress(ServerUnreachable):
                return max(_of_results(self.own_link.last_steps()), default=None)
        return self.latest_step if self._steps else None

    def flush(self) -> None:
        device_queue.flush()
        if self.search_metric and (link := self.link):
            with self.guarding():
                self.search_metric.release(link)

    def close(self, error: BaseException | None = None) -> None:
        if not isinstance(error, BaseException | None):
            raise TypeError(f"close takes the exception that ended the run, not {error!r}.")
        self.flush()
        self._reopen_if_replaced()  # The script's own account counts over ours.
        if self.on_close and not self.closed and processes.own_pid == self._home_pid:
            with interrupts.deferred(), self.guarding():
                self.closed = True
                if self.search_metric and self.own_link:
                    self.search_metric.release(self.own_link, is_last_chance=True)
                self.on_close(error)

    def enter_block(self) -> None:
        """Note that a `with` block will end the run, so that no later run takes its place."""
        self.is_in_a_block = True
        self._reopen_if_replaced()

    def copy_state(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What a copy of the run needs: its trial, spec and next steps, and its attributes."""
        self.reach(Stage.USES_TRIAL)
        self._count_on()
        spec = self.own_link.spec if self.own_link else None
        next_steps = {group: self._peek(group) for group in list(self._steps)}
        return (self.id, spec, next_steps), {name: getattr(self, name) for name in _COPIED}

    def become_copy(self, spec: AttemptSpec | None, next_steps: Mapping[str, int]) -> None:
        """Write to another run's attempt, from each group's next step on, and never end it."""
        around = None if spec else managed_spec()
        own = around if around and around.trial_id == self.known_id else None
        self.attach(_link_for_copies(spec) if spec else None, own)
        self._home_pid = None
        self._steps = {group: itertools.count(step) for group, step in next_steps.items()}

    def attach(self, link: Link | None, spec: AttemptSpec | None = None) -> None:
        """Write to this attempt from now on. `spec` is for a rank that has no link."""
        self.own_link = link
        self.spec = spec = link.spec if link else spec
        self.trial_values = trial_values.of(spec) if spec and spec.managed else None
        self.search_metric = search_metric.of(link) if link else None
        self.script_hparams = None
        if link:
            self.known_id = link.spec.trial_id
            self.name, self.project = link.spec.config.get("name"), link.spec.config.get("project")
        if link and not link.spec.managed:
            known = self.masker.value(link.spec.hparams)
            self.script_hparams = ScriptHparams(link.spec, self.append, known)
        self.is_working = self.script_hparams is None

    def reach(self, stage: Stage) -> None:
        """Say how far the script has come. With `resume=True`, that may change its trial."""
        if not self.is_working:
            with self.lock:
                while (hparams := self.script_hparams) and hparams.stage < stage:
                    with self.guarding():
                        hparams.reach(stage)
                self.is_working = stage is Stage.WORKING

    def connect(
        self, holder: Any, section: str | None = None, *, via: Any = None, is_kept: bool = False
    ) -> None:
        """Record a script's settings, once a managed trial's values have been put into them."""
        if self.trial_values:
            self.watch_hparams()
            self.trial_values.connect(holder, section, via=via, is_kept=is_kept)
        values = settings.as_dict(holder)
        self._note_older_form(holder, section)
        if self.trial_values:
            values = self.trial_values.applied_to(values, section)
        self.record_hparams(values, section)

    def connect_hparams(self, holder: Any, via: Any = None) -> dict[str, Any]:
        """Connect a script's settings, if it has any, and return all the hyperparameters."""
        if holder is None:
            return self.hparams
        self.connect(holder, via=via)
        # Not the recorded form, in which a class or a function is only text.
        own = settings.items_of(holder) if isinstance(holder, Mapping) else self.given
        return dict(records.overlaid(own, copy.deepcopy(self.spec.hparams if self.spec else {})))

    def compare_hparams(self, values: Mapping[str, Any], section: str | None = None) -> None:
        """Check values that the script shows against those of its managed trial."""
        if self.trial_values:
            self.watch_hparams()
            self.trial_values.compare(values, section)

    def watch_hparams(self) -> None:
        """Fail a managed trial if its script turns out to run without the trial's values."""
        if self.trial_values and self.link:
            self.trial_values.watch()

    def record_hparams(self, hparams: Any, section: str | None = None) -> None:
        """Store hyperparameters, which in a managed trial go to its metadata."""
        values = settings.as_dict(hparams)
        values = {section: values} if section else values
        self.given, self._hparams = records.overlaid(self.given, values), None
        if self.script_hparams:
            self.script_hparams.add(self.masker.value(values))
        elif values and (link := self.link):
            with self.guarding():
                known = link.metadata().get("hparams")
                self.set_metadata({"hparams": records.overlaid(known, self.masker.value(values))})

    def log_scalars(self, scalars: records.Scalars) -> None:
        self.reach(Stage.WORKING)
        self.append(scalars)
        self.show_searcher(scalars.group, scalars.step, scalars.values)

    def show_searcher(self, group: str, step: int, values: Mapping[str, float]) -> None:
        """Pass logged values on to the searcher, if its metric is among them."""
        if self.search_metric and (link := self.link):
            in_loop = self.clock is not None
            with self.guarding():
                self.search_metric.take_logged(link, group, step, values, in_loop=in_loop)

    def store(self, record: records.Record) -> None:
        """Append a record that belongs to the trial, and not only to the attempt."""
        self.reach(Stage.USES_TRIAL)
        self.append(record)

    def log_media(
        self, encode: Callable[[], _Encoded], title: str, series: str, step: int | None
    ) -> None:
        self.reach(Stage.USES_TRIAL)
        key = plain(str(title)), plain(str(series))
        if step is None and self.clock:
            step = self.clock()
        elif step is None:
            self._count_on()
            step = max(self.latest_step, self.media_steps.get(key, -1) + 1)
        step = checked_step(step)
        if self.link:
            kind, data = encode()
            self.append(records.Media(kind, *key, step, time.time(), data))
        self.media_steps[key] = step

    def append(self, record: records.Record) -> None:
        """Write a record to the attempt, unless this is a rank that does not write."""
        if link := self.link:
            try:
                link.append(record)
            except StorageError as error:
                self._tolerate(error)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Turn a failure of the store into one warning, in a run that outlives failures."""
        try:
            yield
        except StorageError as error:
            self._tolerate(error)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Record nothing within the block, as on any rank but the first."""
        own = dict(vars(self))
        vars(self).update(vars(Recorder(self.id, None)))
        try:
            yield
        finally:
            vars(self).update(own)

    def _note_older_form(self, holder: Any, section: str | None) -> None:
        if (script := self.script_hparams) and script.job:
            script.job = older_hparams.added_to(script.job, holder, section)

    def _merged_hparams(self) -> dict[str, Any]:
        spec, merged = self.spec, self.given
        if spec and self.trial_values:
            merged = records.overlaid(self.trial_values.applied_to(merged), spec.hparams)
        elif spec:
            merged = records.overlaid(spec.hparams, merged)
            if spec.number > 1 and not spec.prior_run and self.own_link:
                merged = records.overlaid(self.own_link.trial().hparams, merged)
        return copy.deepcopy(merged)

    def _peek(self, group: str) -> int:
        step = next(self._steps[group])
        self._steps[group] = itertools.count(step)
        return step

    def _count_on(self) -> None:
        """Take up an earlier attempt's default steps, for whatever has not been logged since."""
        earlier, self.earlier_steps = self.earlier_steps, None
        if earlier:
            counts = earlier()
            # What a script logs at step 0 whenever it starts says nothing of where it goes on.
            moved_on = {group for group in [*self._steps] if self._peek(group) > 1}
            if not moved_on:
                self.latest_step = counts.latest
            for group in counts.groups.keys() - moved_on:
                self._steps[group] = itertools.count(counts.groups[group])
            media = {(title, series): step for title, series, step in counts.media}
            self.media_steps = media | self.media_steps

    def _reopen_if_replaced(self) -> None:
        if self.reopen:
            with self.guarding():
                self.reopen()

    def _tolerate(self, error: StorageError) -> None:
        if not self.outlives_failures:
            raise error
        if not self.has_warned:
            self.has_warned = True
            logger.warning("Training goes on, but some of it is not being tracked. %s", error)


@functools.lru_cache(maxsize=1024)
def _layout(group: str, *names: Any) -> tuple[bytes, Callable[..., bytes]]:
    """The encoded names and a packer for their values, cached as a loop repeats its names."""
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
    """The steps of every group but that of resource use, which counts seconds."""
    return [step for group, step in steps.items() if group != records.SYSTEM]


def _link_for_copies(spec: AttemptSpec) -> Link:
    """The link that copies share, as a pool unpickles a run per task and each has a journal."""
    key = spec.uuid, spec.storage, spec.artifact_storage
    known = _copies_links.pop(key, None)
    link = _copies_links[key] = known or open_link(spec)
    for oldest in list(_copies_links)[:-_MOST_COPIED_RUNS]:
        with contextlib.suppress(KeyError, StorageError):
            _copies_links.pop(oldest).close()
    return link

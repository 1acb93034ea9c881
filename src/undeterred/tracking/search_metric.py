"""Bring the metric that a config names to the searcher, however a script records it.

Searchers and rankings read validation reports. So a value that comes in any other way is repeated
in one, under the name that the config has for it, and adds no point to any series.
"""

import time
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from undeterred.journal import records
from undeterred.journal.records import TRAINING, VALIDATION
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link
from undeterred.tracking import trial_values

_NO_POINTS = records.Column(b"", b"", b"")


class SearchMetric:
    """One attempt's `searcher.metric`, in this process. See `of`."""

    def __init__(self, spec: AttemptSpec) -> None:
        searcher = spec.config["searcher"]
        self.name: str = searcher["metric"]
        self._time_name: str | None = searcher.get("time_metric")
        # `a.b` is the series `b` of the group `a`, or else a validation's `a.b`.
        group, _, name = self.name.partition(".")
        self._series = [(VALIDATION, self.name), *([(group, name)] if name else [])]
        self.names = frozenset(filter(None, (self.name, name, self._time_name)))
        self._values = trial_values.of(spec) if spec.managed else None
        self.links: weakref.WeakSet[Link] = weakref.WeakSet()
        # Whether Core API reports have it. A logger may repeat those at steps of its own.
        self.is_reported = False
        self._time: float | None = None
        self._step: int | None = None
        self._withheld: list[records.Report] = []
        # The latest value that a training loop's next validation is to be judged by.
        self._latest: float | None = None

    def needed_in_validations(self) -> set[str]:
        """The names that a trainer's validations must have, for the searcher to judge them."""
        own = set() if self._series[-1][0] == TRAINING else {self.name.removeprefix("validation.")}
        return own | ({self._time_name} if self._time_name else set())

    def waits_for(self, group: str) -> Collection[str]:
        """The names in a group whose values cannot be left on a GPU for later."""
        return self.names if any(own == group for own, _ in self._series) else ()

    def value_for(self, validation: Mapping[str, Any]) -> Any:
        """The value by which a training loop's validation will be judged, if there is one."""
        return self._value_in(VALIDATION, validation, self._latest)

    def take_logged(
        self, link: Link, group: str, step: int, values: Mapping[str, float], *, in_loop: bool
    ) -> None:
        """Take a call of `run.log`. `in_loop` says that a loop of ours validates and keeps time."""
        if self._time_name and self._time_name in values:
            self._time = values[self._time_name]
        value = self._value_in(group, values)
        if self.is_reported:
            return
        if value is None:
            if self._time_name in values and step == self._step and not in_loop:
                self._tell(link, step, self._timed(step))  # It came in a call of its own.
        elif in_loop and group != VALIDATION:
            self._latest = value
        else:
            others = values if group == VALIDATION else {}
            self._tell(
                link, step, {**({} if in_loop else self._timed(step)), **others, self.name: value}
            )

    def take_reported(
        self, link: Link, group: str, step: int, metrics: Mapping[str, Any], *, in_loop: bool
    ) -> None:
        """Take a report of the Core API, once it is written."""
        if self._time_name and self._time_name in metrics:
            self._time = metrics[self._time_name]
        own = self._value_in(group, metrics)
        self.is_reported |= own is not None
        value = self.value_for(metrics) if group == VALIDATION else own
        if value is None:
            return
        if group == VALIDATION:
            self._tell(link, step, {} if self.name in metrics else {self.name: value})
        elif in_loop:
            self._latest = value
        else:
            self._tell(link, step, {**self._timed(step), self.name: value})

    def release(self, link: Link, *, is_last_chance: bool = False) -> None:
        """Write what has been withheld, if the script has read its hyperparameters since."""
        if not self._withheld:
            return
        if self._values and (complaint := self._values.complaint()):
            if is_last_chance:
                self._values.refuse(complaint)
            return
        while self._withheld:
            link.report(self._withheld.pop(0))
        for other in self.links:  # The script may ask whether to stop through any of them.
            other.awaits_verdict = True

    def _tell(self, link: Link, step: int, metrics: dict[str, Any]) -> None:
        """A script without its hyperparameters may validate once, as some do before training."""
        if self._values:
            self._values.has_results = True
            is_due = self._step not in (None, step) and not self._values.may_read_later
            if is_due and (complaint := self._values.complaint()):
                raise self._values.refuse(complaint)
        self._step = step
        if metrics:
            columns = dict.fromkeys(metrics, _NO_POINTS)
            self._withheld.append(
                records.Report(VALIDATION, step, time.time(), metrics, None, columns)
            )
        self.release(link)

    def _timed(self, step: int) -> dict[str, float]:
        if self._time_name is None:
            return {}
        return {self._time_name: step if self._time is None else self._time}

    def _value_in(self, group: str, values: Mapping[str, Any], default: Any = None) -> Any:
        return next((values[n] for g, n in self._series if g == group and n in values), default)


_by_attempt: dict[str, SearchMetric] = {}


def of(link: Link) -> SearchMetric | None:
    """The `SearchMetric` that a process shares between its links to an attempt, if it has one."""
    spec = link.spec
    if not isinstance((spec.config.get("searcher") or {}).get("metric"), str):
        return None
    if spec.uuid not in _by_attempt:
        _by_attempt[spec.uuid] = SearchMetric(spec)
    _by_attempt[spec.uuid].links.add(link)
    return _by_attempt[spec.uuid]

"""Give every result its place in the journal, relative to its attempt's checkpoints.

An attempt's records are cut into sections, numbered from 0. A section ends where our own loop
starts, and wherever a checkpoint captures its state. Points, reports and media keep their section,
and a checkpoint keeps the last one that it covers. So no clock says which came first.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from undeterred.catalog import schema as t
from undeterred.journal import records
from undeterred.journal.records import StepCounts

# Before our own loop starts, this section holds the trial's set-up, which every attempt repeats.
FIRST = 0
# For results that were stored before there were sections.
UNKNOWN = -1

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

_decode_names = msgspec.msgpack.Decoder(list[str]).decode


class Bookmark(msgspec.Struct, omit_defaults=True):
    """What ingestion remembers of an attempt between one batch of records and the next."""

    section: int = FIRST
    counts: StepCounts = msgspec.field(default_factory=StepCounts)
    # Whether the attempt began before steps were counted, so that `counts` may lack some.
    is_partial: bool = False
    # Whether the attempt began with the counts of its checkpoint.
    went_back: bool = False
    # The last section before our own loop, if that has started.
    before_loop: int | None = None
    # The section and counts of each checkpoint that is not yet committed, or is `just_saved`.
    captured: dict[str, tuple[int, StepCounts]] = {}
    # A script's latest checkpoint, for as long as its own validation may still follow.
    just_saved: str | None = None
    # The validation metrics and media since the last training result, and this section's others.
    evaluated: set[str] = msgspec.field(default_factory=set)
    trained: set[str] = msgspec.field(default_factory=set)

    @classmethod
    def of(cls, stored: Any) -> "Bookmark":
        return cls(is_partial=True) if stored is None else msgspec.convert(stored, cls)


class Sectioner:
    """Follows a batch of an attempt's records, each with its `place` in the batch.

    Many scripts save first and validate next. So a script's checkpoint also covers what follows it
    until the work goes on, which shows in a series that came before the save and comes again.
    """

    def __init__(self, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        # The columns to set for each checkpoint that was committed, or that now covers more.
        self.checkpoints: dict[str, dict[str, Any]] = {}
        self._first = bookmark.section
        self._starts: list[int] = []
        # The calls whose names are in `trained`, so that a loop's are decoded only once.
        self._known: set[tuple[str, bytes]] = set()

    def sections_at(self, places: Integers) -> Integers:
        return self._first + np.searchsorted(self._starts, places, side="right")

    def take_call(self, place: int, call: records.Points) -> None:
        mark, group = self.bookmark, call.group
        if mark.just_saved or mark.evaluated or (group, call.names) not in self._known:
            self._take_result(place, group, _decode_names(call.names) or [""])
            if group != records.VALIDATION:
                self._known.add((group, call.names))
        mark.counts.groups[group] = call.step + 1
        mark.counts.latest = call.step
        # A training result may as well open the next epoch, and so is not counted.
        if mark.just_saved and group != records.TRAINING:
            counts = mark.captured[mark.just_saved][1]
            counts.groups[group], counts.latest = call.step + 1, call.step
            self._cover(mark.just_saved)

    def take(self, place: int, record: records.Record) -> None:
        mark = self.bookmark
        match record:
            case records.Scalars():
                self._take_result(place, record.group, record.values)
            case records.Report():
                self._take_result(
                    place, record.group, record.metrics.keys() - record.without_points
                )
            case records.Media():
                self._take_evaluation(place, [f"{record.title}\n{record.series}"])
            case records.LoopStarted() if mark.before_loop is None:
                mark.before_loop = mark.section
                self._start_section(place)
            case records.StateCaptured():
                mark.captured[record.uuid] = mark.section, copy.deepcopy(mark.counts)
                self._start_section(place)
            case records.CheckpointSaved() if record.uuid in mark.captured:
                self._cover(record.uuid)
                if record.uuid != mark.just_saved:
                    del mark.captured[record.uuid]
            case records.CheckpointSaved() if record.replays_after is None:
                if mark.just_saved:
                    self._start_section(place)
                mark.captured[record.uuid] = mark.section, copy.deepcopy(mark.counts)
                mark.just_saved = record.uuid
                self._cover(record.uuid)

    def _take_result(self, place: int, group: str, names: Iterable[str]) -> None:
        mark = self.bookmark
        if group == records.VALIDATION:
            self._take_evaluation(place, names)
        elif group != records.SYSTEM:
            new = {f"{group}\n{name}" for name in names}
            if mark.just_saved and (new & mark.trained or not mark.trained):
                self._start_section(place)
            if not mark.just_saved:
                mark.evaluated.clear()
            mark.trained |= new

    def _take_evaluation(self, place: int, names: Iterable[str]) -> None:
        mark, new = self.bookmark, set(names)
        if mark.just_saved and new & mark.evaluated:
            self._start_section(place)
        mark.evaluated |= new

    def _start_section(self, place: int) -> None:
        mark = self.bookmark
        self._starts.append(place)
        mark.section += 1
        if mark.just_saved:
            del mark.captured[mark.just_saved]
        mark.just_saved = None
        for names in (mark.evaluated, mark.trained, self._known):
            names.clear()

    def _cover(self, uuid: str) -> None:
        section, counts = self.bookmark.captured[uuid]
        known = None if self.bookmark.is_partial else msgspec.to_builtins(counts)
        self.checkpoints[uuid] = {"section": section, "step_counts": known}


def packed(sections: Integers) -> list[tuple[int, int]]:
    """Return each run of equal sections and its length, as a chunk keeps them."""
    if sections[0] == sections[-1]:  # They never fall.
        return [(int(sections[0]), len(sections))]
    values, counts = np.unique(sections, return_counts=True)
    return [*zip(values.tolist(), counts.tolist(), strict=True)]


def unpacked(runs: Any, points: int) -> Integers:
    values, counts = zip(*(runs or [(UNKNOWN, points)]), strict=True)
    return np.repeat(np.array(values, np.int64), counts)


@dataclass(frozen=True)
class Places:
    """Where some results of one series lie, in the order that they were logged."""

    attempt_id: Integers
    section: Integers
    step: Integers
    time: NDArray[np.float64]

    @classmethod
    def of_rows(cls, rows: "Iterable[sa.Row[Any]]") -> "Places":
        """For reports or media, of which there is at least one."""
        listed = [
            (row.attempt_id, UNKNOWN if row.section is None else row.section, row.step, row.time)
            for row in rows
        ]
        return cls(*map(np.array, zip(*listed, strict=True)))


@dataclass(frozen=True)
class Cut:
    """The place that a trial goes back to. By default it is before everything."""

    attempt_id: int = 0
    section: int | None = FIRST
    # Those of its checkpoint, if it has one.
    step: int | None = None
    replays_after: float | None = None
    # Whether our own loop goes on from here, and so does just the work that came after it again.
    is_own_loop: bool = False

    @classmethod
    def at_checkpoint(cls, connection: sa.Connection, uuid: str | None) -> "Cut":
        query = sa.select(*t.checkpoints.c["attempt_id", "section", "step", "replays_after"])
        row = connection.execute(query.filter_by(uuid=uuid)).first() if uuid else None
        if row is None:
            return cls()
        return cls(**row._asdict(), is_own_loop=row.replays_after is not None)

    def may_be_past(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """A condition that spares reading the reports or media that are surely before the cut."""
        if self.section is None:
            return sa.true()
        return (table.c.attempt_id > self.attempt_id) | (table.c.section > self.section)

    def is_past(self, places: Places, *, free_steps: bool) -> Mask:
        """Which results came after the cut. `free_steps` are of the user's choosing."""
        is_later: Mask
        if self.section is not None:
            is_later = places.section > self.section
        # The rest is all that is known of a checkpoint from before there were sections.
        elif free_steps and self.replays_after is not None:
            is_later = places.time > self.replays_after
        else:
            return (places.attempt_id > self.attempt_id) | (places.step > (self.step or 0))
        is_own: Mask = places.attempt_id == self.attempt_id
        return (places.attempt_id > self.attempt_id) | (is_own & is_later)

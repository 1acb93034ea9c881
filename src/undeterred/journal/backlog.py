"""Read all of an attempt's journals in the order that their records were written.

Each process has a stream of its own, and each record a stamp from its machine's monotonic clock.
Sorting by stamp is not enough while processes still write: a reader that has just passed one file
would miss a record there, and then find a later one in the next file. So the files are measured
twice. What the first look saw is *settled*: all that was written before it is within the second
look. Reading stops at the latest settled stamp, and so needs no clock of its own.
"""

import bisect
import contextlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from undeterred.journal import files as journal
from undeterred.journal.files import JournalFile
from undeterred.system import processes

_FIRST_READ_BYTES = 4096
_Position = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Slice(msgspec.Struct, frozen=True):
    """Bytes of a writer's stream from `start`, out of the file that begins at `file_start`."""

    writer: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    file_start: _Position
    start: _Position
    data: bytes


@dataclass
class _Extent:
    """A file as the two looks found it."""

    file: JournalFile
    settled: int
    # The order of these matters: a file that is final or closed cannot grow past `end`.
    is_final: bool
    is_closed: bool
    end: int
    machine: str
    # Whether the rest of it is torn or damaged, and will stay so.
    is_given_up: bool = False


class Backlog:
    """What one attempt's journals held at one moment. It is read in rounds of bounded size."""

    def __init__(self) -> None:
        self._streams: defaultdict[str, list[_Extent]] = defaultdict(list)

    @classmethod
    def survey(
        cls, folder: Path, files: Iterable[JournalFile], is_final: Callable[[JournalFile], bool]
    ) -> dict[str, "Backlog"]:
        """Return a backlog for each attempt, given all of its files.

        `is_final` says whether a file can no longer change, as when its writer has gone.
        """
        settled = {}
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # Another process has read it all.
                settled[file] = file.end()
        backlogs = {file.attempt: cls() for file in settled}
        for file in JournalFile.all_in(folder) if settled else []:
            with contextlib.suppress(FileNotFoundError):
                if backlog := backlogs.get(file.attempt):
                    looks = settled.get(file, 0), is_final(file), file.is_closed(), file.end()
                    process = file.writer_process()
                    extent = _Extent(file, *looks, process.machine if process else "")
                    backlog.add(extent)
        return backlogs

    def add(self, extent: _Extent) -> None:
        self._streams[extent.file.writer].append(extent)

    @property
    def writers(self) -> list[str]:
        return [*self._streams]

    @property
    def files(self) -> list[JournalFile]:
        return [extent.file for stream in self._streams.values() for extent in stream]

    def file_of(self, part: Slice) -> JournalFile:
        return next(e.file for e in self._streams[part.writer] if e.file.start == part.file_start)

    def next_slices(self, positions: Mapping[str, int]) -> list[Slice]:
        """Return what comes next after each writer's position, for `journal.in_order` to merge.

        Machines have no clock in common, so they take turns. This one is last, since the others
        may be itself before a reboot.
        """
        by_machine = defaultdict(list)
        for writer, stream in self._streams.items():
            if reader := _reader_at(stream, positions.get(writer, 0)):
                by_machine[reader.extent.machine].append(reader)
        for machine in sorted(by_machine, key=lambda name: name == processes.this_machine()):
            if slices := _earliest(by_machine[machine]):
                return slices
        return []

    def is_read(self, positions: Mapping[str, int]) -> bool:
        return all(
            extent.is_given_up or positions.get(writer, 0) >= extent.settled
            for writer, stream in self._streams.items()
            for extent in stream
        )

    def spent(self, positions: Mapping[str, int]) -> list[JournalFile]:
        """Return the files that can be deleted once these positions are stored."""
        return [
            extent.file
            for writer, stream in self._streams.items()
            for extent in stream
            if extent.is_given_up
            or (
                (extent.is_final or extent.is_closed)
                and max(positions.get(writer, 0), extent.file.start) >= extent.end
            )
        ]


class _Reader:
    """Reads on in one file, and notes each record's stamp and where it ends."""

    def __init__(self, extent: _Extent, start: int, *, has_successor: bool) -> None:
        self.extent = extent
        self.has_successor = has_successor
        self.stamps: list[int] = []
        self.ends: list[int] = []
        self.size = 0
        self._start = start
        self._data = bytearray()

    def read_on(self) -> bool:
        """Read about as much again. Return False if no sound record follows."""
        position, wanted = self._start + self.size, max(self.size, _FIRST_READ_BYTES)
        left = self.extent.end - position
        while True:
            data = self._bytes_from(position, min(wanted, left))
            frames = [*journal.frames(data, position, self.stamps[-1] if self.stamps else 0)]
            if frames or len(data) < wanted:
                break
            wanted *= 4
        for stamp, _, end in frames:
            self.stamps.append(stamp)
            self.ends.append(end)
        self._data += data[: frames[-1][2] - position] if frames else b""
        self.size = len(self._data)
        return bool(frames)

    def last_settled_stamp(self) -> int:
        count = bisect.bisect_right(self.ends, self.extent.settled)
        return self.stamps[count - 1] if count else -1

    def slice_until(self, stamp: float) -> Slice:
        count = bisect.bisect_right(self.stamps, stamp)
        return self._slice(bytes(self._data[: self.ends[count - 1] - self._start]))

    def settled_slice(self) -> Slice:
        size = self.extent.settled - self._start
        return self._slice(
            bytes(self._data[:size]) + self._bytes_from(self.ends[-1], size - self.size)
        )

    def _slice(self, data: bytes) -> Slice:
        return Slice(self.extent.file.writer, self.extent.file.start, self._start, data)

    def _bytes_from(self, position: int, size: int) -> bytes:
        try:
            return self.extent.file.bytes_from(position, size) if size > 0 else b""
        except FileNotFoundError:
            return b""  # Another process has read it all.


def _reader_at(stream: Sequence[_Extent], position: int) -> _Reader | None:
    """Return a reader that has the stream's next record, if that is sound."""
    for extent in stream:
        file, start = extent.file, max(position, extent.file.start)
        if extent.is_given_up or start >= extent.end:
            continue
        if position < start and _has_unlisted_predecessor(file, stream):
            return None
        reader = _Reader(extent, start, has_successor=extent is not stream[-1])
        if reader.read_on():
            return reader
        with contextlib.suppress(FileNotFoundError):
            is_damaged = file.read(start).damaged
            if not extent.is_final:
                return None
            if is_damaged:
                file.keep_as_damaged()
            extent.is_given_up = True
    return None


def _has_unlisted_predecessor(file: JournalFile, stream: Sequence[_Extent]) -> bool:
    """Whether records before this file's are still to come, as opposed to read or lost for good."""
    unlisted = {*JournalFile.all_in(file.path.parent, file.attempt)} - {e.file for e in stream}
    return any(other.writer == file.writer and other.start < file.start for other in unlisted)


def _earliest(readers: Sequence[_Reader]) -> list[Slice]:
    """Return about a file's worth of records, such that all that is left was written later."""
    if len(readers) == 1:  # As it nearly always is, and then no stamp need be read.
        return [r.settled_slice() for r in readers if r.last_settled_stamp() >= 0]
    behind = [(reader.stamps[-1], index) for index, reader in enumerate(readers)]
    heapq.heapify(behind)
    room, limit = journal.ROTATE_BYTES, math.inf
    while behind and limit == math.inf:
        stamp, index = heapq.heappop(behind)
        reader = readers[index]
        size = reader.size
        if room > 0 and reader.read_on():
            room -= reader.size - size
            heapq.heappush(behind, (reader.stamps[-1], index))
        elif room <= 0 or reader.has_successor:
            limit = stamp
    limit = min(limit, max(reader.last_settled_stamp() for reader in readers))
    return [reader.slice_until(limit) for reader in readers if reader.stamps[0] <= limit]

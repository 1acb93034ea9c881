"""The append-only files through which every result enters the store.

A writer's records form one stream, cut into files named `<attempt>.<writer>.<position>.journal`.
A record is numbered by its byte position in that stream, and framed as a little-endian uint32
length, a uint32 CRC-32 seeded with the position, and a payload. The payload is the byte 0xC1,
which MessagePack never uses, a uint64 stamp, and the record in MessagePack. The stamp is the
machine's monotonic clock in nanoseconds. A payload that is only a record has the stamp before it.
"""

import contextlib
import errno
import logging
import operator
import os
import re
import struct
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from undeterred.journal.masking import masked
from undeterred.journal.records import Closed, Opened, Points, Record
from undeterred.system import packing, processes
from undeterred.system.disk import sync_path, writing_to
from undeterred.system.processes import Process

logger = logging.getLogger(__name__)

# A file is deleted once it is closed and ingested, so this bounds the disk that a long run's
# journal takes, and the memory that ingesting one file does.
ROTATE_BYTES = 8 * 2**20

# A process may write to any number of runs, so it keeps only the latest files open.
_MOST_OPEN_FILES = 32

_FRAME = struct.Struct("<II")
_STAMP = struct.Struct("<BQ")
_STAMPED = 0xC1
_NAME = re.compile(r"([^.]+)\.([^.]+)\.([0-9]+)\.journal")
_SEED_BITS = 0xFFFFFFFF
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(Record, ext_hook=packing.from_extension).decode
_open: dict["Journal", None] = {}
os.register_at_fork(after_in_child=_open.clear)


class Journal:
    """One process's journal. A record has reached the kernel when `append` returns.

    Threads may share it. A forked child that appends starts a stream of its own.
    """

    _pid: int
    _is_mid_write: bool
    _aside: "Journal | None"

    def __init__(
        self,
        folder: Path,
        attempt: str,
        on_full_file: Callable[[int], None] | None = None,
        on_new_file: Callable[[], None] | None = None,
    ) -> None:
        self._folder = folder
        self._attempt = attempt
        self._on_full_file = on_full_file
        self._on_new_file = on_new_file
        self._start_stream()

    def append(self, record: Record) -> None:
        if type(record) is not Points:  # Which hold only numbers, and must cost nothing more.
            record = masked(record)
        try:
            payload = _encode(record)
        except OverflowError:  # Calling only this would make every `log` slower.
            payload = packing.encode(record)
        if processes.own_pid != self._pid:
            self._start_stream()
        with self._lock:
            if self._is_mid_write:
                # A signal handler or a finalizer has cut in, and needs a stream of its own.
                self._aside = self._aside or Journal(self._folder, self._attempt)
                self._aside.append(record)
                return
            try:
                self._is_mid_write = True
                if (size := self._position - self._file_start) > ROTATE_BYTES:
                    self._close_file()
                    if self._on_full_file:
                        self._on_full_file(size)
                if self._fd is None:
                    self._open_file()
                    if self._on_new_file:
                        self._on_new_file()
                # Stamped here, where no signal handler can put a later stamp before it.
                self._write(_STAMP.pack(_STAMPED, time.monotonic_ns()) + payload)
            finally:
                self._is_mid_write = False

    def sync(self) -> None:
        """Make everything appended so far survive a power cut."""
        with self._lock, writing_to(self._folder):
            if self._aside:
                self._aside.sync()
            if self._position > self._file_start:
                os.fsync(self._open_file() if self._fd is None else self._fd)
                sync_path(self._folder)

    def close(self) -> None:
        if processes.own_pid != self._pid:
            return
        with self._lock:
            if self._aside:
                self._aside.close()
            if not self._is_mid_write:
                try:
                    self._is_mid_write = True
                    self._close_file()
                finally:
                    self._is_mid_write = False

    def _start_stream(self) -> None:
        self._lock = threading.RLock()
        self._writer = uuid.uuid4().hex
        self._fd: int | None = None
        self._position = self._file_start = 0
        self._is_mid_write = False
        self._aside = None
        self._pid = processes.own_pid

    def _open_file(self) -> int:
        """Begin a file, or reopen the one whose descriptor was released."""
        for oldest in list(_open)[: 1 - _MOST_OPEN_FILES]:
            oldest.release_descriptor()
        path = self._folder / f"{self._attempt}.{self._writer}.{self._file_start:016d}.journal"
        with writing_to(self._folder):
            self._fd = fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if self._position == self._file_start:
            try:
                self._write(_encode(Opened(self._attempt, Process.current())))
            except BaseException:
                os.close(fd)
                self._fd = None
                path.unlink()
                raise
        _open[self] = None
        return fd

    def release_descriptor(self) -> None:
        """Close the file for now, unless it is in use. The next write opens it again."""
        if self._lock.acquire(blocking=False):
            try:
                if not self._is_mid_write:
                    self._close_descriptor()
            finally:
                self._lock.release()

    def _close_descriptor(self) -> None:
        fd, self._fd = self._fd, None
        _open.pop(self, None)
        if fd is not None:
            with _unless_deleted():
                os.close(fd)

    def _close_file(self) -> None:
        if self._position == self._file_start:
            return
        fd = self._open_file() if self._fd is None else self._fd
        self._write(_encode(Closed()))
        with writing_to(self._folder), _unless_deleted():
            os.fsync(fd)
        self._close_descriptor()
        self._file_start = self._position

    def _write(self, payload: bytes) -> None:
        assert self._fd is not None
        start = self._position
        frame = _FRAME.pack(len(payload), zlib.crc32(payload, start & _SEED_BITS)) + payload
        end = start + len(frame)
        try:
            written = os.write(self._fd, frame)
            while written < len(frame):
                written += os.write(self._fd, frame[written:])
            self._position = end
        except BaseException:
            # A whole record stays, since a reader may already have it. Part of one must go, or
            # it would hide every record after it.
            if os.fstat(self._fd).st_size == end - self._file_start:
                self._position = end
            else:
                os.ftruncate(self._fd, start - self._file_start)
            with writing_to(self._folder):
                raise


@contextlib.contextmanager
def _unless_deleted() -> Iterator[None]:
    """Another host may ingest and delete a file as soon as it says `Closed`, and NFS minds that."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise


@dataclass(frozen=True, order=True)
class JournalFile:
    """One file of a writer's journal, which begins at position `start` of its stream."""

    attempt: str
    writer: str
    start: int
    path: Path

    @classmethod
    def all_in(cls, folder: Path, attempt: str = "*") -> list["JournalFile"]:
        """The journal files in a folder, each writer's in the order it wrote them."""
        files = []
        for path in folder.glob(f"{attempt}.*.*.journal"):
            if name := _NAME.fullmatch(path.name):  # Finder and sync tools leave other files.
                files.append(cls(name[1], name[2], int(name[3]), path))
        return sorted(files)

    def writer_process(self) -> Process | None:
        with self.path.open("rb") as file:
            records = RecordBatch.of(file.read(1024), self.start).records
        return records[0].process if records and isinstance(records[0], Opened) else None

    def writer_has_gone(self, *, if_unknown: bool = False) -> bool:
        """Whether the writer has ended, or `if_unknown` for one on another host."""
        if (process := self.writer_process()) is None:
            return if_unknown
        return not (process.runs_here() if if_unknown else process.may_be_alive())

    def end(self) -> int:
        """Return the file's end in its writer's stream. On NFS, only opening shows its size."""
        with self.path.open("rb") as file:
            return self.start + file.seek(0, os.SEEK_END)

    def is_closed(self) -> bool:
        last = self.end() - _FRAME.size - len(_encode(Closed()))
        return last >= self.start and self.read(last).records[:1] == [Closed()]

    def read(self, position: int) -> "RecordBatch":
        """Read the sound records from a position of the writer's stream to this file's end."""
        position = max(position, self.start)
        return RecordBatch.of(self.bytes_from(position), position)

    def bytes_from(self, position: int, size: int = -1) -> bytes:
        with self.path.open("rb") as file:
            file.seek(position - self.start)
            return file.read(size)

    def keep_as_damaged(self, loss: str = "its later records were not read") -> None:
        kept = self.path.with_suffix(".damaged")
        logger.warning("A journal is damaged, and %s: %s", loss, kept)
        with contextlib.suppress(FileExistsError):
            kept.hardlink_to(self.path)


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive records of one writer, and the position at which they end."""

    records: list[Record]
    end: int
    # A record that is all there but fails its checksum, as opposed to a torn tail.
    damaged: bool
    # What is wrong with a record that was passed over, though its checksum held.
    malformed: str | None = None
    stamps: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, data: bytes, position: int) -> "RecordBatch":
        """The sound records in bytes that begin at a position of their writer's stream."""
        records, stamps, malformed, end = [], [], None, position
        for stamp, payload, end in frames(data, position):  # noqa: B007
            try:
                records.append(_decode(payload))
                stamps.append(stamp)
            except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
                malformed = str(error)
        return cls(records, end, _holds_a_whole_frame(data[end - position :]), malformed, stamps)


def in_order(stretches: Sequence[RecordBatch]) -> list[Record]:
    """Merge the records of several writers on one machine."""
    if len(stretches) == 1:
        return stretches[0].records
    stamped = [pair for one in stretches for pair in zip(one.stamps, one.records, strict=True)]
    return [record for _, record in sorted(stamped, key=operator.itemgetter(0))]


def frames(data: bytes, position: int, stamp: int = 0) -> Iterator[tuple[int, bytes, int]]:
    """Yield each record's stamp, bytes and end, up to the first that is torn or damaged.

    Stamps never fall, whatever a clock did, so a writer's own order always stands.
    """
    offset, size, header, stamp_size = 0, len(data), _FRAME.size, _STAMP.size
    unpack, unpack_stamp, crc32 = _FRAME.unpack_from, _STAMP.unpack_from, zlib.crc32
    while (start := offset + header) <= size:
        length, checksum = unpack(data, offset)
        end = start + length
        payload = data[start:end]
        if not length or end > size or crc32(payload, (position + offset) & _SEED_BITS) != checksum:
            return
        if payload[0] == _STAMPED and length > stamp_size:
            if (own := unpack_stamp(payload)[1]) > stamp:
                stamp = own
            payload = payload[stamp_size:]
        offset = end
        yield stamp, payload, position + end


def _holds_a_whole_frame(data: bytes) -> bool:
    if len(data) < _FRAME.size:
        return False
    length: int = _FRAME.unpack_from(data)[0]
    return 0 < length <= len(data) - _FRAME.size

"""The archive as a file: a line that names the format, a stream of entries, and a hash.

This is a stored format, which docs/guide/moving-results.md describes.
A change that an earlier release would misread needs a new `VERSION`, and every earlier
version must still be read.
"""

import contextlib
import hashlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import msgspec
import zstandard

from undeterred.errors import StorageError, UndeterredError
from undeterred.journal.records import FileDigest
from undeterred.system.disk import atomic_write, sync_path, writing_to

VERSION = 2
# The folder of the files that `Copy` entries refer to, which is no part of the store.
SHARED = "shared"

_MAGIC = b"undeterred archive "
_FIRST_LINE = re.compile(_MAGIC + rb"([1-9][0-9]{0,8})\n")
_LENGTH = struct.Struct("<I")
_HASH_BYTES = 32
_BLOCK_BYTES = 2**20
_MAX_ENTRY_BYTES = 2**30  # More than a row of the catalog can hold.


class BadArchive(UndeterredError):
    """An archive is malformed. The message completes "Cannot import FILE: "."""


class Header(msgspec.Struct, tag="header"):
    catalog: str  # The revision of the schema that the rows follow.


class Rows(msgspec.Struct, tag="rows"):
    table: str
    columns: Annotated[list[str], msgspec.Meta(max_length=1000)]
    # Decoded only to its table's types, as a byte of anything else can ask for 100 of memory.
    rows: msgspec.Raw


class Folder(msgspec.Struct, tag="folder"):
    path: bytes


class File(msgspec.Struct, tag="file"):
    """The entry of a file, whose content follows it in the stream."""

    path: bytes
    size: Annotated[int, msgspec.Meta(ge=0)]
    executable: bool
    modified: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]  # Nanoseconds.


class Symlink(msgspec.Struct, tag="link"):
    path: bytes
    target: bytes


class Copy(msgspec.Struct, tag="copy"):
    """A file that is the same as the earlier one at `source`, in `SHARED`."""

    path: bytes
    source: bytes


class End(msgspec.Struct, tag="end"):
    pass


Entry = Header | Rows | Folder | File | Copy | Symlink | End
_decode = msgspec.msgpack.Decoder(Entry).decode


class Writer:
    """Appends entries to an archive, and ends it with their hash."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._sha256 = hashlib.sha256()
        self._compressor = zstandard.ZstdCompressor(level=3).compressobj()
        self._store(b"%b%d\n" % (_MAGIC, VERSION))

    def add(self, entry: Entry) -> None:
        payload = msgspec.msgpack.encode(entry)
        self.write(_LENGTH.pack(len(payload)) + payload)

    def add_file(self, name: str, source: Path) -> FileDigest:
        try:
            file = source.open("rb")
        except OSError as error:
            raise StorageError(f"Cannot read {source}: {error.strerror}.") from None
        with file:
            facts, sha256 = os.fstat(file.fileno()), hashlib.sha256()
            left, executable = facts.st_size, bool(facts.st_mode & 0o100)
            self.add(File(os.fsencode(name), left, executable, facts.st_mtime_ns))
            while left:
                if not (block := file.read(min(left, _BLOCK_BYTES))):
                    raise StorageError(f"{source} shrank while it was being exported.")
                sha256.update(block)
                self.write(block)
                left -= len(block)
        return FileDigest(facts.st_size, sha256.hexdigest())

    def write(self, data: bytes) -> None:
        self._store(self._compressor.compress(data))

    def finish(self) -> None:
        self.add(End())
        self._store(self._compressor.flush())
        self._file.write(self._sha256.digest())

    def _store(self, data: bytes) -> None:
        self._sha256.update(data)
        self._file.write(data)


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Writer]:
    with new_file(path) as partial, partial.open("wb") as file:
        writer = Writer(file)
        yield writer
        writer.finish()


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a private path to write to, which becomes `path` only if the block succeeds."""
    if os.path.lexists(path):
        raise UndeterredError(f"{path} already exists. Remove it, or name another file.")
    with writing_to(path), atomic_write(path, sync_parent=True) as partial:
        partial.touch(0o600)
        yield partial
        sync_path(partial)
        path.touch(exist_ok=False)  # A rename alone would replace a file that has come since.


class Reader:
    """Reads an archive an `entry` at a time. Read a file's `content` before advancing."""

    def __init__(self, file: IO[bytes]) -> None:
        self._stream = zstandard.ZstdDecompressor().stream_reader(file, closefd=False)
        self.advance()

    def advance(self) -> None:
        (length,) = _LENGTH.unpack(b"".join(self.content(_LENGTH.size)))
        if length > _MAX_ENTRY_BYTES:
            limit = f"{_MAX_ENTRY_BYTES:,}"
            raise BadArchive(f"it claims an entry of {length:,} bytes, and the limit is {limit}")
        try:
            self.entry: Entry = _decode(b"".join(self.content(length)))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise BadArchive(f"it holds a malformed entry ({error})") from None

    def content(self, size: int) -> Iterator[bytes]:
        while size:
            try:
                block = self._stream.read(min(size, _BLOCK_BYTES))
            except zstandard.ZstdError as error:
                raise BadArchive(f"it cannot be decompressed ({error})") from None
            if not block:
                raise BadArchive("it ends in the middle of an entry")
            size -= len(block)
            yield block


@contextlib.contextmanager
def opening(path: Path) -> Iterator[Reader]:
    """Open an archive, after checking the whole file against its hash."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            first_line = _FIRST_LINE.fullmatch(file.readline(64))
            if not first_line:
                raise BadArchive("it is not an archive that `undeterred export` wrote")
            if int(first_line[1]) > VERSION:
                raise BadArchive("a newer Undeterred wrote it, so upgrade to read it")
            if not _matches_its_hash(file):
                raise BadArchive("it is truncated or damaged")
            file.seek(first_line.end())
        except OSError as error:
            raise BadArchive(error.strerror or str(error)) from None
        yield Reader(file)


def _matches_its_hash(file: IO[bytes]) -> bool:
    left, sha256 = file.seek(0, os.SEEK_END) - _HASH_BYTES, hashlib.sha256()
    file.seek(0)
    while left > 0 and (block := file.read(min(left, _BLOCK_BYTES))):
        sha256.update(block)
        left -= len(block)
    return file.read() == sha256.digest()

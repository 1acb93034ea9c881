"""Check records and code from another host, before they are trusted as local ones are."""

import contextlib
import gzip
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeGuard

import msgspec

from undeterred.journal import records
from undeterred.journal.records import ArtifactKind
from undeterred.link.http.messages import UUID, BadDelivery, require_form, require_sound
from undeterred.storage import snapshot

# A record that commits a folder of files.
Commit = records.CheckpointSaved | records.ArtifactSaved

_decode_names = msgspec.msgpack.Decoder(list[str]).decode


def is_commit(record: records.Record) -> TypeGuard[Commit]:
    if type(record) is records.ArtifactSaved:
        return record.kind != ArtifactKind.REFERENCE
    return type(record) is records.CheckpointSaved


def folder_name(commit: Commit) -> str:
    """The UUID by which both sides speak of its folder. Nothing else of a location counts."""
    if isinstance(commit, records.CheckpointSaved):
        return commit.uuid
    return commit.location.rpartition("/")[2]


def require_snapshot(archive: Path, name: str) -> None:
    sha256 = hashlib.sha256()
    with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(archive) as tar:
        while tar.tell() <= snapshot.MAX_TAR_BYTES and (block := tar.read(2**20)):
            sha256.update(block)
    if sha256.hexdigest() != name:
        raise BadDelivery(f"The code snapshot {name} does not match its hash.")


def checked(batch: Iterable[records.Record]) -> Iterator[records.Record]:
    sizes: dict[bytes, int] = {}
    for record in batch:
        if type(record) is records.Points:
            if record.names not in sizes:
                sizes[record.names] = 8 * len(_decode_names(record.names))
            if len(record.values) != sizes[record.names]:
                raise BadDelivery("A record of points does not have one value for each name.")
        elif isinstance(record, records.CheckpointBegun):
            require_form(record.uuid, UUID, "the UUID of a checkpoint")
        elif is_commit(record):
            require_form(folder_name(record), UUID, "the UUID of a checkpoint or an artifact")
            require_sound(record.files)
        elif isinstance(record, records.Report):
            for column in record.columns.values():
                if not len(column.steps) == len(column.times) == len(column.values):
                    raise BadDelivery("The columns of a report differ in length.")
        if isinstance(record, records.ArtifactSaved):
            kind = ArtifactKind(record.kind)
            if kind is ArtifactKind.REFERENCE and record.files:
                raise BadDelivery(f"The reference {record.name!r} cannot have files.")
        yield record

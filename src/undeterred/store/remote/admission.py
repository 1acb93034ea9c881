"""Check records from another host, before they are trusted as a local journal's are."""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

import msgspec

from undeterred.store import records
from undeterred.store.artifact_kinds import ArtifactKind
from undeterred.store.remote.messages import UUID, BadDelivery, require_form, require_sound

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


def checked(batch: Iterable[records.Record]) -> Iterator[records.Record]:
    """`CheckpointBegun` is left out: here a checkpoint has no folder until it is whole."""
    sizes: dict[bytes, int] = {}
    for record in batch:
        if type(record) is records.Points:
            if record.names not in sizes:
                sizes[record.names] = 8 * len(_decode_names(record.names))
            if len(record.values) != sizes[record.names]:
                raise BadDelivery("A record of points does not have one value for each name.")
        elif isinstance(record, records.CheckpointBegun):
            continue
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

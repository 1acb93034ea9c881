"""What a remote attempt delivers to its server, and the checks before either trusts the other.

Messages travel as MessagePack, which keeps NaN. A spool stores the start and finish requests.
"""

import contextlib
import dataclasses
import gzip
import hashlib
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeGuard, TypeVar

import msgspec

from undeterred.errors import UndeterredError
from undeterred.journal import records
from undeterred.journal.files import RecordBatch
from undeterred.journal.jobs import Job
from undeterred.journal.records import ArtifactKind, FileDigest, Outcome
from undeterred.storage import snapshot
from undeterred.system import packing
from undeterred.system.processes import Process

MEDIA_TYPE = "application/vnd.msgpack"
UUID = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
SHA256 = r"^[0-9a-f]{64}$"
# The parts of a trial's folder that its processes fill.
TRIAL_FOLDERS = ("tensorboard", "model_dir", "work")

# A record that commits a folder of files.
Commit = records.CheckpointSaved | records.ArtifactSaved

_decode_names = msgspec.msgpack.Decoder(list[str]).decode
_Message = TypeVar("_Message")
_Time = Annotated[float, msgspec.Meta(gt=0)]


class BadDelivery(UndeterredError):
    """What was sent is malformed, and none of it was stored."""


class StartRequest(msgspec.Struct, frozen=True, kw_only=True):
    """Request to start a script's attempt. See `catalog.runs.scripts.begin`."""

    process: Process
    time: _Time
    config: dict[str, Any]
    hparams: dict[str, Any]
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    snapshot: str | None = None
    external_experiment_id: str | None = None
    external_trial_id: str | None = None
    resume: bool | int | str = False
    job: Job | None = None
    # The monotonic clock of its machine, by which runs that began offline get their ids.
    stamp: int = 0

    @property
    def may_continue(self) -> bool:
        return self.resume is not False or self.external_trial_id is not None


class FinishRequest(msgspec.Struct, frozen=True):
    """Request to end a script's attempt."""

    outcome: Outcome
    error: str | None
    time: _Time


class Ack(msgspec.Struct, frozen=True):
    """The server's reply to a delivery of journals."""

    # How far each writer's stream has been ingested.
    positions: dict[str, int]
    # The hashes of the files that must be uploaded before it can go further.
    missing: list[str] = []
    # The UUIDs of the checkpoints and artifacts that this delivery has stored.
    stored: list[str] = []
    warnings: list[str] = []


class FolderChanges(msgspec.Struct, frozen=True):
    """Changes to a trial's folder, by relative path. A link leads to a name beside it."""

    files: dict[str, FileDigest]
    links: dict[str, str]
    removed: list[str]


def decoded(data: bytes, kind: type[_Message]) -> _Message:
    try:
        return packing.decode(data, kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadDelivery(f"The message is malformed: {error}.") from None


def require_form(text: str, pattern: str, what: str) -> None:
    if not re.fullmatch(pattern, text):
        raise BadDelivery(f"{text!r} is not {what}.")


def require_inside(name: str) -> None:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise BadDelivery(f"The name {name!r} leads outside its folder.")


def require_sound(files: Mapping[str, FileDigest]) -> None:
    """Check a listing's names and hashes. Names that end with a slash are folders."""
    for name, digest in files.items():
        require_inside(name.removesuffix("/"))
        if not name.endswith("/"):
            require_form(digest.sha256, SHA256, "a SHA-256 hash")


def is_commit(record: records.Record) -> TypeGuard[Commit]:
    if type(record) is records.ArtifactSaved:
        return record.kind != ArtifactKind.REFERENCE
    return type(record) is records.CheckpointSaved


def folder_name(commit: Commit) -> str:
    """Return the UUID that names a commit's folder. The rest of its location is ignored."""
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


def screened(batch: RecordBatch) -> RecordBatch:
    """Return another host's records, without the malformed ones that ingestion would not notice.

    Raises:
        BadDelivery: A record has a path, a UUID or a hash that could lead outside its folder.
    """
    defects, sizes = {}, dict[bytes, int]()
    for index, record in enumerate(batch.records):
        try:
            if type(record) is not records.Points:
                _check(record)
                continue
            if record.names not in sizes:
                sizes[record.names] = 8 * len(_decode_names(record.names))
            if len(record.values) != sizes[record.names]:
                raise ValueError("points do not have one value for each name")
        except (msgspec.DecodeError, ValueError) as error:
            defects[index] = str(error)
    if not defects:
        return batch
    kept = [index for index in range(len(batch.records)) if index not in defects]
    return dataclasses.replace(
        batch,
        records=[batch.records[index] for index in kept],
        stamps=[batch.stamps[index] for index in kept],
        malformed=next(iter(defects.values())),
    )


def _check(record: records.Record) -> None:
    if isinstance(record, records.ArtifactSaved):
        kind = ArtifactKind(record.kind)  # An unknown one must raise before its files are stored.
        if kind is ArtifactKind.REFERENCE and record.files:
            raise BadDelivery(f"The reference {record.name!r} cannot have files.")
    if isinstance(record, records.CheckpointBegun):
        require_form(record.uuid, UUID, "the UUID of a checkpoint")
    elif is_commit(record):
        require_form(folder_name(record), UUID, "the UUID of a checkpoint or an artifact")
        require_sound(record.files)
    elif isinstance(record, records.Report):
        for column in record.columns.values():
            if not len(column.steps) == len(column.times) == len(column.values):
                raise ValueError("the columns of a report differ in length")

"""What a remote writer and its server tell each other, as MessagePack, which keeps NaN."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from undeterred.errors import NotFoundException, UndeterredError
from undeterred.journal.jobs import Job
from undeterred.journal.records import FileDigest, Outcome
from undeterred.system import packing
from undeterred.system.processes import Process

MEDIA_TYPE = "application/vnd.msgpack"
UUID = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
SHA256 = r"^[0-9a-f]{64}$"
# The parts of a trial's folder that its processes fill.
TRIAL_FOLDERS = ("tensorboard", "model_dir", "work")

_Message = TypeVar("_Message")
_Time = Annotated[float, msgspec.Meta(gt=0)]


class BadDelivery(UndeterredError):
    """What was sent is malformed, and none of it was stored."""


class AttemptUnknown(NotFoundException):
    """Its experiment was deleted, or its beginning is still on its way from another host."""


class StartRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A script's wish for an attempt. See `store.running.scripts.begin`."""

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
    outcome: Outcome
    error: str | None
    time: _Time


class Ack(msgspec.Struct, frozen=True):
    """How far a writer's stream has been ingested, and the hashes of files that hold it up."""

    position: int
    missing: list[str] = []
    # The UUIDs of the checkpoints and artifacts that this delivery has stored.
    stored: list[str] = []
    warnings: list[str] = []
    # If several writers' bytes came together, `position` is the first's, and these the others'.
    other_positions: list[int] = []


class FolderChanges(msgspec.Struct, frozen=True):
    """Of a trial's folder, by relative path. A link leads to a name beside it."""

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
    """Names that end with a slash are folders."""
    for name, digest in files.items():
        require_inside(name.removesuffix("/"))
        if not name.endswith("/"):
            require_form(digest.sha256, SHA256, "a SHA-256 hash")

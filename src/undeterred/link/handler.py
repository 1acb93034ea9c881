"""Answer a trial's requests, whichever transport brought them, and decide who may ask what."""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from undeterred.errors import ForbiddenException, NotFoundException, UndeterredError
from undeterred.journal.records import Split, StepCounts
from undeterred.journal.spec import AttemptSpec
from undeterred.link import requests
from undeterred.link.requests import Reply, Request
from undeterred.link.supervisor_socket import wait_for_supervisor
from undeterred.system.home import IN_THE_STORE

if TYPE_CHECKING:
    from undeterred.catalog.entities.users import TokenRow
    from undeterred.catalog.rows import CheckpointRow, TrialRow
    from undeterred.catalog.runs.tokens import AttemptToken
    from undeterred.catalog.store import Store

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_handlers: dict[type, Callable[..., Any]] = {}


class AttemptUnknown(NotFoundException):
    """The attempt's experiment was deleted, or its start is still on its way from another host."""


class Access(enum.Enum):
    """How a caller reaches the store, which decides what it may see and change."""

    LOCAL = enum.auto()  # It can write to the store's folder, so nothing is kept from it.
    NODE = enum.auto()  # A managed trial, with a token that is good for its attempt alone.
    SCRIPT = enum.auto()  # A plain script, with its user's token.


class Caller(msgspec.Struct, frozen=True):
    """The attempt that sent a request."""

    access: Access
    uuid: str
    number: int
    trial_id: int
    experiment_id: int
    # Called only when a handler needs the catalog, which costs a short trial more than all else.
    open_store: Callable[[], "Store"]
    # Only a local caller brings its spec.
    spec: AttemptSpec | None = None
    # For a remote caller: its experiment's code, and where its checkpoints go.
    snapshot: str | None = None
    storage: str = IN_THE_STORE

    def store(self) -> "Store":
        """Return the store, with everything in it that the caller has written."""
        store = self.open_store()
        if self.access is Access.LOCAL:  # The others have delivered their journals already.
            store.database.with_retries(store.ingester.ingest)
        return store

    def visible_store(self, checkpoint: str = "") -> "Store":
        """Return the store with secrets masked for a script, except in its own `checkpoint`."""
        is_masked = self.access is Access.SCRIPT and not self.owns(checkpoint)
        return self.store().masked if is_masked else self.store()

    def owns(self, checkpoint: str) -> bool:
        return _owner_of(self, checkpoint) == self.trial_id


def authorize(store: "Store", attempt_uuid: str, token: "TokenRow | AttemptToken") -> Caller:
    """Check that a token may act for an attempt. Every remote request passes here first."""
    from undeterred.catalog.entities.users import Role
    from undeterred.catalog.runs.tokens import AttemptToken

    if isinstance(token, AttemptToken) and token.attempt_uuid != attempt_uuid:
        raise ForbiddenException("This token is good only for another attempt.")
    if (row := store.ingester.find_sender(attempt_uuid)) is None:
        raise unknown_attempt(attempt_uuid)
    if isinstance(token, AttemptToken):
        access, storage = Access.NODE, row.storage
    elif row.username is not None and (row.username == token.user or token.role is Role.ADMIN):
        # A script's config is its sender's word, and must not choose a folder here.
        access, storage = Access.SCRIPT, IN_THE_STORE
    else:
        raise ForbiddenException(
            f"Trial {row.trial_id} is not a script that {token.user} began on this server."
        )
    ids = attempt_uuid, row.number, row.trial_id, row.experiment_id
    return Caller(access, *ids, lambda: store, snapshot=row.snapshot, storage=storage)


def unknown_attempt(attempt_uuid: str) -> AttemptUnknown:
    return AttemptUnknown(f"The server has no run {attempt_uuid}. It may have been deleted.")


def handle(caller: Caller, request: Request[Reply]) -> Reply:
    """Return the reply to a request."""
    reply: Reply = _handlers[type(request)](caller, request)
    return reply


def _handles(kind: type[Request[Any]]) -> Callable[[_Handler], _Handler]:
    def register(function: _Handler) -> _Handler:
        _handlers[kind] = function
        return function

    return register


@_handles(requests.ShouldStop)
def _should_stop(caller: Caller, _: requests.ShouldStop) -> bool:
    if (spec := caller.spec) is None:
        path = caller.store().home.attempt_spec(caller.trial_id, caller.number)
        if not (caller.access is Access.NODE and path.exists()):
            raise UndeterredError(f"Trial {caller.trial_id} has no supervisor to judge it.")
        spec = AttemptSpec.load(str(path))
    if spec.is_judged:
        wait_for_supervisor(spec.supervisor_socket, judging=spec.trial_id)
    return spec.preemption_flag.exists()


@_handles(requests.GetBest)
def _get_best(caller: Caller, _: requests.GetBest) -> float | None:
    if caller.spec and (answer := wait_for_supervisor(caller.spec.supervisor_socket)):
        return msgspec.json.decode(answer, type=float | None)
    return caller.store().results.best_validation(caller.experiment_id)


@_handles(requests.GetBestWithoutRepeats)
def _get_best_without_repeats(caller: Caller, _: requests.GetBestWithoutRepeats) -> float | None:
    return caller.store().attempts.best_without_repeats(caller.uuid)


@_handles(requests.GetTrialId)
def _get_trial_id(caller: Caller, _: requests.GetTrialId) -> int:
    return caller.trial_id


@_handles(requests.GetTrial)
def _get_trial(caller: Caller, _: requests.GetTrial) -> "TrialRow":
    return caller.visible_store().catalog.trial(caller.trial_id)


@_handles(requests.GetLastSteps)
def _get_last_steps(caller: Caller, _: requests.GetLastSteps) -> dict[str, int]:
    return caller.store().attempts.last_steps(caller.trial_id)


@_handles(requests.GetStepCounts)
def _get_step_counts(caller: Caller, _: requests.GetStepCounts) -> StepCounts:
    return caller.store().attempts.step_counts(caller.uuid)


@_handles(requests.GetSplits)
def _get_splits(caller: Caller, request: requests.GetSplits) -> dict[str, Split]:
    # Ids can be guessed, and a checkpoint's UUID cannot.
    is_limited = caller.access is Access.NODE and request.trial_id != caller.trial_id
    if is_limited and _owner_of(caller, request.checkpoint) != request.trial_id:
        raise ForbiddenException(f"This token does not open trial {request.trial_id}'s splits.")
    store = caller.store()
    if caller.access is not Access.LOCAL:
        store.catalog.trial(request.trial_id)  # Raises if there is no such trial.
    return store.results.splits(request.trial_id, only_automatic=True)


@_handles(requests.GetCheckpoint)
def _get_checkpoint(caller: Caller, request: requests.GetCheckpoint) -> "CheckpointRow":
    store = caller.visible_store(request.uuid)
    row = store.checkpoints.get(request.uuid)
    if caller.access is Access.LOCAL:
        return row
    from undeterred.catalog.results.folders import CheckpointFolder

    # A download is checked against these hashes, and masking may have changed its files.
    return msgspec.structs.replace(row, files=store.files.digests(CheckpointFolder(request.uuid)))


@_handles(requests.DeleteCheckpoint)
def _delete_checkpoint(caller: Caller, request: requests.DeleteCheckpoint) -> None:
    if caller.access is Access.NODE and not caller.owns(request.uuid):
        raise ForbiddenException(
            f"Checkpoint {request.uuid} is another trial's. On a node, a trial can delete only "
            "its own."
        )
    caller.store().delete.checkpoint(request.uuid, asking_trial=caller.trial_id)


@_handles(requests.RemoveReplacedArtifacts)
def _remove_replaced_artifacts(caller: Caller, _: requests.RemoveReplacedArtifacts) -> None:
    caller.open_store().refresh()


@_handles(requests.Flush)
def _flush(caller: Caller, _: requests.Flush) -> None:
    caller.store()


def _owner_of(caller: Caller, checkpoint: str) -> int | None:
    return caller.store().checkpoints.get(checkpoint).trial_id if checkpoint else None

"""The questions that a running trial can ask of its store, and the transport that carries them.

A new question is a `Request` here, a function in `handler`, and a method of `Link`.
"""

import functools
import operator
import typing
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import msgspec

from undeterred.journal.records import Split, StepCounts
from undeterred.journal.spec import AttemptSpec
from undeterred.system import forks

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow, TrialRow  # noqa: F401

Reply = TypeVar("Reply")


class Request(msgspec.Struct, Generic[Reply], tag=True):
    """A question from one attempt. Its type argument is the type of its reply."""

    @classmethod
    def reply_type(cls) -> Any:
        (reply,) = typing.get_args(vars(cls)["__orig_bases__"][0])
        if not isinstance(reply, typing.ForwardRef):
            return reply
        # Rows are named in quotes, so that a trial which asks for none does not import them.
        with forks.held_off:
            from undeterred.catalog import rows
        return getattr(rows, reply.__forward_arg__)


class Transport(Protocol):
    """Carries requests to `handler.handle`: directly, over HTTP, or through files."""

    def send(self, request: Request[Reply]) -> Reply:
        """Return the reply, which takes account of the journal so far, or raise its error."""


class ShouldStop(Request[bool]):
    """Ask for the supervisor's decision, once its searcher has seen the trial's validations."""


class GetBest(Request[float | None]):
    """Ask for the experiment's best validation."""

    # The best that the process has reported itself, which stands in for an absent server's.
    own_best: float | None = None


class GetBestWithoutRepeats(Request[float | None]):
    """Ask for the experiment's best, leaving out the validations that the attempt will redo."""


class GetTrialId(Request[int]):
    """Ask for the trial's id, which is 0 until a remote script's server has given it one."""


class GetTrial(Request["TrialRow"]):
    """Ask for the attempt's own trial."""


class GetLastSteps(Request[dict[str, int]]):
    """Ask for the trial's last step in each group of metrics."""


class GetStepCounts(Request[StepCounts]):
    """Ask where the attempt's default steps stand."""


class GetSplits(Request[dict[str, Split]]):
    """Ask for a trial's automatic data splits."""

    trial_id: int
    # One of that trial's checkpoints, which entitles a node to another trial's splits.
    checkpoint: str = ""


class GetCheckpoint(Request["CheckpointRow"]):
    """Ask for any trial's checkpoint."""

    uuid: str


class DeleteCheckpoint(Request[None]):
    """Delete a checkpoint that the trial no longer wants."""

    uuid: str


class RemoveReplacedArtifacts(Request[None]):
    """Remove the files of artifacts that newer ones of the same name have replaced."""


class Flush(Request[None]):
    """Wait until the store has everything that the attempt has written."""


@functools.cache
def any_request() -> Any:
    """Return the union of all request types, as which a received request is decoded."""
    return functools.reduce(operator.or_, Request.__subclasses__())


def best_of(spec: AttemptSpec, *values: float | None) -> float | None:
    """Return the best of some values of the searcher's metric, passing over any None."""
    better = min if (spec.config.get("searcher") or {}).get("smaller_is_better", True) else max
    return better((value for value in values if value is not None), default=None)

"""Where a run's default steps stand, so that a later attempt can take them up."""

import threading

import msgspec

# Set once the script has asked which checkpoint to resume from, and so goes by the answer.
asked_for_checkpoint = threading.Event()


class StepCounts(msgspec.Struct, omit_defaults=True):
    # The next default step of each group, and the step of the latest `run.log` in any.
    groups: dict[str, int] = {}
    latest: int = 0
    # The last step of each title and series.
    media: list[tuple[str, str, int]] = []
    # Whether they are those of a checkpoint of our own training loop.
    of_own_loop: bool = False

"""Tell a damaged checkpoint from a sound one, and from one that is only out of reach.

Nothing here opens the catalog, so it may run in any thread. `Checkpoints.mark_damaged` records
what it finds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from undeterred.catalog.rows import CheckpointRow
from undeterred.errors import StorageError
from undeterred.storage import code_copies, locations
from undeterred.storage.backend import Vanished
from undeterred.system.home import Home


class Damage(NamedTuple):
    checkpoint: CheckpointRow
    flaw: str


def flaw_in(home: Home, checkpoint: CheckpointRow) -> str | None:
    """What is wrong with its files, if anything. It reads all but its shared code.

    Raises `StorageError` if it cannot tell, which is `Vanished` if there is no trace of them.
    """
    folder = home.locate(checkpoint.location)
    # No resume reads the code, and one stray edit of it must not cost every checkpoint that has it.
    own = {n: file for n, file in checkpoint.files.items() if not code_copies.is_shared(folder, n)}
    return locations.backend(home, checkpoint.location).flaw(own)


def damaged_latest(home: Home, oldest_first: Sequence[CheckpointRow]) -> list[Damage]:
    """Those of a trial's checkpoints that are newer than any which may be sound, newest first.

    Raises `StorageError` if it cannot tell whether the very latest is sound.
    """
    damaged: list[Damage] = []
    # These count only once another is seen beside them: their disk may simply not be mounted.
    vanished: list[Damage] = []
    for checkpoint in reversed(oldest_first):
        if vanished and _storage(checkpoint) != _storage(vanished[0].checkpoint):
            break
        try:
            flaw = flaw_in(home, checkpoint)
        except Vanished as error:
            vanished.append(Damage(checkpoint, str(error)))
            continue
        except StorageError:
            if not damaged:
                raise
            break
        damaged += vanished
        vanished = []
        if flaw is None:
            break
        damaged.append(Damage(checkpoint, flaw))
    if vanished and not damaged:
        raise Vanished(f"{vanished[0].flaw} Its storage may not be mounted.")
    return damaged


def _storage(checkpoint: CheckpointRow) -> str:
    return checkpoint.location.rpartition("/")[0]

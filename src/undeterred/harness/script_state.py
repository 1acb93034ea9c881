"""Keep each rank's state beside the checkpoint that a script's trainer writes."""

import logging
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undeterred.harness.found.state import Snapshot, StateFinder
from undeterred.harness.found.walk import Views

logger = logging.getLogger("undeterred.harness")

_told: set[str] = set()


class _StreamEpoch:
    """All the state of a Hugging Face stream: a replay gives it its place within an epoch."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def state_dict(self) -> dict[str, int]:
        return {"epoch": int(self._stream.epoch)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._stream.set_epoch(state["epoch"])


def views() -> Views:
    """Stand-ins for objects that the state finder does not enter."""
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return {stream: _StreamEpoch} if stream and hasattr(stream, "epoch") else {}


def write(folder: Path, rank: int, state: Mapping[str, Any]) -> None:
    with (folder / f"fit_state-{rank}.pkl").open("wb") as file:
        pickle.dump(state, file, pickle.HIGHEST_PROTOCOL)


def read(folder: Path, rank: int) -> dict[str, Any] | None:
    """Read a rank's state. Return None if the checkpoint has only what its trainer wrote."""
    if not (ranks := len(list(folder.glob("fit_state-*.pkl")))):
        return None
    with (folder / f"fit_state-{rank % ranks}.pkl").open("rb") as file:
        return dict(pickle.load(file))


def capture(finder: StateFinder) -> Snapshot:
    """What has changed, to be written at once. What cannot be saved is named once."""
    snapshot = finder.capture(copy=False)
    for label in set(snapshot["lost"]) - _told:
        _told.add(label)
        logger.warning(
            "%s has changed and cannot be saved, so a restart must go back to before that. "
            "To spare it this, set it up in on_train_start or on_train_begin, or keep a count in "
            "place of an iterator.",
            label,
        )
    return snapshot


def pickled(value: Any) -> bytes | None:
    """Pickle a value, or return None if it cannot be."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:  # Pickling runs the objects' own code, which may raise anything.
        return None

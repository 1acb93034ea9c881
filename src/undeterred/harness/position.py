"""How far a trial has come. A checkpoint keeps it under Determined's file name and keys."""

import dataclasses
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

STATE_FILE = "trial_state.pkl"
NEVER = -1


@dataclasses.dataclass
class Position:
    """The counters of a trial's progress."""

    trial_id: int = 0  # 0 for a plain script, so that any later run of it can resume.
    batches_trained: int = 0
    epochs_trained: int = 0
    step_id: int = 0  # Training workloads completed.
    last_val: int = NEVER
    last_ckpt: int = NEVER
    segments: int = 0
    stop_requested: bool = False
    # Set once an epoch has had another length than the first. See `TrialController.epoch_offset`.
    epoch_length: int | None = None
    epoch_offset: int = 0

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Position":
        return cls(**{f.name: saved[f.name] for f in dataclasses.fields(cls) if f.name in saved})

    @classmethod
    def read(cls, folder: Path) -> "Position | None":
        path = folder / STATE_FILE
        return cls.from_saved(pickle.loads(path.read_bytes())) if path.exists() else None

    def write(self, folder: Path) -> None:
        (folder / STATE_FILE).write_bytes(pickle.dumps(dataclasses.asdict(self)))

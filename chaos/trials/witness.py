"""What a trial tells the chaos command, through a folder that no fault touches."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "CHAOS_WITNESS"
POINTS_FILE = "acknowledged.jsonl"
# While this file exists, trials go slowly enough to be hit.
DAWDLE_FILE = "dawdle"
_STEP_SECONDS = 0.025


class Point(NamedTuple):
    # A managed trial's id, or a tracked script's name.
    writer: str
    attempt: int
    group: str
    name: str
    step: int
    value: float


def acknowledge(group: str, name: str, step: int, value: float, script: str | None = None) -> None:
    """Call this once the call that reported the point has returned."""
    writer, attempt = script or os.environ["DET_TRIAL_ID"], os.environ.get("DET_TRIAL_RUN_ID", 1)
    point = Point(writer, int(attempt), group, name, step, float(value))
    with Path(os.environ[FOLDER_VARIABLE], POINTS_FILE).open("a") as file:
        file.write(f"\n{json.dumps(point)}")  # So a line that a kill tears spoils no other.


def acknowledged(folder: Path) -> set[Point]:
    lines = (folder / POINTS_FILE).read_text().splitlines()
    return {Point(*json.loads(line)) for line in lines if line.endswith("]")}


def dawdle() -> None:
    if Path(os.environ[FOLDER_VARIABLE], DAWDLE_FILE).exists():
        time.sleep(_STEP_SECONDS)

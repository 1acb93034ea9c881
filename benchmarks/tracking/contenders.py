"""The trackers, and how they are set to take turns."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support import peers
from benchmarks.support.contender import Start, interleaved, lined_up


@dataclass(frozen=True)
class Tracker:
    name: str
    module: str
    peer: peers.Peer | None = None

    def start(self, task: str, size: int) -> Start:
        python = self.peer.python() if self.peer else Path(sys.executable)
        arguments = task, f"benchmarks.tracking.trackers.{self.module}", size
        return lambda space: space.run_module(
            "benchmarks.tracking.worker", *arguments, python=python
        )


OURS = Tracker("Undeterred", "with_undeterred")
OURS_AT_SCALE = Tracker("Undeterred, with ten times the trials", "with_undeterred")
FLOOR = Tracker("A bare checksummed append", "bare_append")
TRACKIO = Tracker("Trackio", "with_trackio", peers.TRACKIO)
TRACKIO_SQL = Tracker("Trackio, with hand-written SQL", "with_trackio", peers.TRACKIO)
MLFLOW = Tracker("MLflow", "with_mlflow", peers.MLFLOW)
MLFLOW_ASYNC = Tracker("MLflow, asynchronous", "with_mlflow_async", peers.MLFLOW)
WANDB = Tracker("W&B", "with_wandb", peers.WANDB)
TENSORBOARD = Tracker("TensorBoard", "with_tensorboard", peers.TENSORBOARD)

Results = dict[Tracker, list[dict[str, float]]]


def compete(task: str, sizes: Mapping[Tracker, int], rounds: int) -> Results:
    """Each tracker's results by round. All prepare at once, and then only one works at a time."""
    with lined_up({tracker: tracker.start(task, size) for tracker, size in sizes.items()}) as line:
        return interleaved({tracker: each.take_turn for tracker, each in line.items()}, rounds)

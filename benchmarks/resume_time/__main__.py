"""Resuming deep into a long run, against resuming near its start."""

import argparse
import functools
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.support import report
from benchmarks.support.contender import Contender, interleaved
from benchmarks.support.workspace import Workspace, workspace

CHECKPOINT_PERIOD = 10_000
# Reported after the last checkpoint, so that every resume has points to roll back.
LOST_BATCHES = 250
# Two resumes of the same run differ by about this much.
NOISE = 1.05
WHOLE = "From the command to the first batch"


def train_and_kill(space: Workspace, depth: int) -> None:
    period = {"batches": CHECKPOINT_PERIOD}
    config = {
        "entrypoint": "trial:InterruptedTrial",
        "hyperparameters": {"killed_at": depth + LOST_BATCHES},
        "searcher": {"name": "single", "metric": "loss", "max_length": {"batches": 2 * depth}},
        "min_validation_period": period,
        "min_checkpoint_period": period,
    }
    trial = Contender(space, lambda s: s.run_experiment(config, Path(__file__).parent)).ready()
    space.kill(trial.process)


def resume_and_kill(space: Workspace, depth: int) -> dict[str, float]:
    began = time.time()
    trial = Contender(space, lambda s: s.resume_experiment(1)).ready()
    noted = trial.take_turn()
    supervisor = psutil.Process(trial.process.pid).cpu_times()
    space.kill(trial.process)
    if noted["resumed_at"] != depth:
        raise RuntimeError(f"The trial resumed at batch {noted['resumed_at']}, not {depth}.")
    return {
        WHOLE: noted["first_batch"] - began,
        "The supervisor's CPU time, with the rollback": supervisor.user + supervisor.system,
        "From building the trial to its first batch": noted["first_batch"] - noted["built"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--checkpoints", type=int, default=100, help="how deep the long run is")
    options = parser.parse_args()
    depths = (CHECKPOINT_PERIOD, CHECKPOINT_PERIOD * options.checkpoints)

    with workspace() as short_run, workspace() as long_run:
        resumes = {}
        for space, depth in zip((short_run, long_run), depths, strict=True):
            train_and_kill(space, depth)
            resumes[space] = functools.partial(resume_and_kill, space, depth)
        early, deep = interleaved(resumes, options.rounds).values()

    rows = []
    for part in early[0]:
        seconds = [[resume[part] for resume in own] for own in (early, deep)]
        ratio = report.median_ratio(seconds[1], seconds[0])
        verdict = report.target(f"within {NOISE}x", ratio <= NOISE) if part == WHOLE else ""
        medians = [f"{statistics.median(own) * 1e3:,.0f} ms" for own in seconds]
        rows.append([part, *medians, f"{ratio:.2f}x", verdict])
    report.print_table(
        ["Time", *(f"At batch {depth:,}" for depth in depths), "Ratio", "Target"],
        rows,
        f"Medians of {options.rounds} rounds.",
    )


if __name__ == "__main__":
    main()

"""The resident memory of a trial and its supervisor over a long run."""

import argparse
from pathlib import Path

import psutil

from benchmarks.support import report
from benchmarks.support.contender import Contender
from benchmarks.support.workspace import workspace

READINGS = 10
# Keeping as little as one float64 for each batch would be twice this.
FLAT_BYTES_PER_BATCH = 4


def measure(batches_per_turn: int) -> dict[str, list[float]]:
    period = {"batches": batches_per_turn // 10}
    config = {
        "entrypoint": "trial:LongTrial",
        "hyperparameters": {"batches_per_turn": batches_per_turn},
        "searcher": {
            "name": "single",
            "metric": "loss",
            "max_length": {"batches": READINGS * batches_per_turn + 1},
        },
        "min_validation_period": period,
        "min_checkpoint_period": period,
    }
    resident: dict[str, list[float]] = {"Trial": [], "Supervisor": []}
    with workspace() as space:
        trial = Contender(space, lambda s: s.run_experiment(config, Path(__file__).parent)).ready()
        for _ in range(READINGS):
            resident["Trial"].append(trial.take_turn()["resident"])
            resident["Supervisor"].append(psutil.Process(trial.process.pid).memory_info().rss)
    return resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1_000_000)
    batches_per_turn = parser.parse_args().batches // READINGS

    shown = (1, READINGS // 2, READINGS)
    rows = []
    for name, resident in measure(batches_per_turn).items():
        growth = (resident[-1] - resident[0]) / ((READINGS - 1) * batches_per_turn)
        sizes = [f"{resident[reading - 1] / report.MEGABYTE:.1f} MB" for reading in shown]
        wording = f"under {FLAT_BYTES_PER_BATCH} bytes"
        verdict = report.target(wording, growth < FLAT_BYTES_PER_BATCH)
        rows.append([name, *sizes, f"{growth:.1f} bytes", verdict])
    moments = [f"Batch {reading * batches_per_turn:,}" for reading in shown]
    report.print_table(["Process", *moments, "Growth a batch", "Target"], rows, "One run.")


if __name__ == "__main__":
    main()

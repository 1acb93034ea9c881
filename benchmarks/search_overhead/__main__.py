"""The wall time of a search of very short trials, against Ray Tune."""

import argparse
import statistics
from pathlib import Path

from benchmarks.search_overhead import work
from benchmarks.support import report
from benchmarks.support.contender import interleaved
from benchmarks.support.peers import RAY_TUNE
from benchmarks.support.searches import NO_OP, time_command, time_search

OURS, RAY, RAY_REUSING = "Undeterred", "Ray Tune", "Ray Tune with `reuse_actors`"
LEAST_LEAD = 25
TRIAL_CLASSES = {
    "plain": {**NO_OP, "training_batch_seconds": work.SECONDS},
    "torch": {"entrypoint": "trial:ShortTrial", "metric": "loss", "code": Path(__file__).parent},
}


def time_script(module: str, *arguments: str, python: Path | None = None) -> float:
    name = f"benchmarks.search_overhead.{module}"
    return time_command(lambda space: space.run_module(name, *arguments, python=python))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trial", choices=work.KINDS, default="plain")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="leave out Ray Tune's default mode")
    options = parser.parse_args()
    kind, ray_python = options.trial, RAY_TUNE.python()

    measures = {
        OURS: lambda: time_search(work.TRIALS, work.AT_A_TIME, **TRIAL_CLASSES[kind]),
        "A bare fork server": lambda: time_script("fork_server", kind),
        RAY_REUSING: lambda: time_script("with_ray", kind, "reusing", python=ray_python),
    }
    runs = interleaved(measures, options.rounds)
    if not options.quick:
        runs[RAY] = [time_script("with_ray", kind, "default", python=ray_python)]

    rows = []
    for name, seconds in runs.items():
        ratio = statistics.median(seconds) / statistics.median(runs[OURS])
        verdicts = {
            RAY_REUSING: report.target("above 1x", ratio > 1),
            RAY: report.target(f"at least {LEAST_LEAD}x", ratio >= LEAST_LEAD),
        }
        wall_time = f"{statistics.median(seconds):.1f} s"
        rows.append([name, len(seconds), wall_time, f"{ratio:.2f}x", verdicts.get(name, "")])
    report.print_table(
        ["Search", "Runs", "Wall time", "Ratio to ours", "Target"],
        rows,
        f"{work.TRIALS} {kind} trials of {work.SECONDS * 1e3:.0f} ms, {work.AT_A_TIME} at a time.",
        RAY_TUNE,
    )


if __name__ == "__main__":
    main()

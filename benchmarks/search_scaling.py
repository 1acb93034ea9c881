"""The cost of a trial in a large search, against its cost in a small one."""

import argparse
import functools
import statistics

from benchmarks.support import report
from benchmarks.support.contender import interleaved
from benchmarks.support.searches import NO_OP, time_search

AT_A_TIME = 2
MOST_GROWTH = 1.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="in the large search")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    # The smallest search measures start-up, which left in would flatter the largest.
    least, small, large = AT_A_TIME, options.trials // 10, options.trials
    searches = {
        n: functools.partial(time_search, n, AT_A_TIME, **NO_OP) for n in (least, small, large)
    }
    runs = interleaved(searches, options.rounds)
    seconds = {trials: statistics.median(own) for trials, own in runs.items()}
    costs = {n: (seconds[n] - seconds[least]) / (n - least) for n in (small, large)}

    rows = [[least, f"{seconds[least]:.1f} s", "", "", ""]]
    for trials, cost in costs.items():
        ratio = cost / costs[small]
        verdict = report.target(f"at most {MOST_GROWTH}x", ratio <= MOST_GROWTH)
        figures = [f"{seconds[trials]:.1f} s", f"{cost * 1e3:.1f} ms", f"{ratio:.2f}x"]
        rows.append([f"{trials:,}", *figures, verdict if trials == large else ""])
    report.print_table(
        ["Trials", "Wall time", "Each further trial", "Ratio", "Target"],
        rows,
        f"No-op trials, {AT_A_TIME} at a time. Rounds: {options.rounds}.",
    )


if __name__ == "__main__":
    main()

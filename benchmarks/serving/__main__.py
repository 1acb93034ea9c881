"""Chart data, the table of trials and a hundred clients at once, against MLflow's server."""

import argparse
import os
import sys

from benchmarks.serving import servers
from benchmarks.serving.measures import FULL, MEASURES, QUICK
from benchmarks.support import offline, peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="measure", help=", ".join(MEASURES))
    parser.add_argument("--quick", action="store_true", help="a tenth of the work, fewer rounds")
    options = parser.parse_args()
    for name in options.measures:
        if name not in MEASURES:
            parser.error(f"There is no measure {name!r}. Choose from {', '.join(MEASURES)}.")
    if not offline.is_in_namespace():
        if not (prefix := offline.command_prefix()):
            parser.error("These servers run only in a network namespace, which needs `unshare`.")
        peers.MLFLOW.python()  # Installing it takes the network.
        os.execvp(prefix[0], [*prefix, sys.executable, "-m", __package__, *sys.argv[1:]])

    effort = QUICK if options.quick else FULL
    # Always in this order, since the clients add to the stores.
    chosen = [name for name in MEASURES if name in (options.measures or MEASURES)]
    trials = effort.trials if "table" in chosen else 0
    points = effort.points if "chart" in chosen else 0
    with servers.running(trials, points) as (ours, mlflow):
        for name in chosen:
            MEASURES[name](ours, mlflow, effort)
            print(flush=True)


if __name__ == "__main__":
    main()

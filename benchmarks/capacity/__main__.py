"""What a running trial costs the server that it reports to, and so how many one can carry."""

import argparse
import os
import sys
import time

from benchmarks.capacity import trials
from benchmarks.serving.servers import Undeterred
from benchmarks.support import offline, report
from benchmarks.support.workspace import workspace

# Trials, and the calls that each makes in a second.
_LOADS = ((40, 1), (40, 10), (10, 1000))
_SETTLING_SECONDS, _SECONDS = 3, 15


def _row(count: int, calls_a_second: int) -> list[str]:
    with workspace() as own, workspace() as theirs:
        server = Undeterred(own)
        server.start()
        server.wait_until_ready()
        theirs.variables |= server.client_variables
        crowd = theirs.run_module(trials.__name__, count, calls_a_second)
        while not (theirs.folder / trials.STEADY).exists():
            if crowd.poll() is not None:
                raise theirs.failure(crowd)
            time.sleep(0.1)
        time.sleep(_SETTLING_SECONDS)
        before = server.cpu_seconds()
        time.sleep(_SECONDS)
        cores = (server.cpu_seconds() - before) / _SECONDS
        (theirs.folder / trials.STOP).touch()
        theirs.wait(crowd)

        calls = {path.stem: int(path.read_text()) for path in theirs.folder.glob("*.calls")}
        curves = server.curves_in(server.ask_for_curves([*calls], trials.METRICS[0], 100))
        if {name: curve[-1][0] + 1 for name, curve in curves.items()} != calls:
            raise RuntimeError("The server does not have each trial's last point.")
    each = calls_a_second * len(trials.METRICS)
    return [str(count), f"{each:,}", f"{count * each:,}", f"{cores:.2f}", f"{count / cores:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not offline.is_in_namespace():
        if not (prefix := offline.command_prefix()):
            parser.error("The server runs only in a network namespace, which needs `unshare`.")
        os.execvp(prefix[0], [*prefix, sys.executable, "-m", __package__])
    header = ["Trials", "Points a second, each", "In all", "Server's cores", "Trials a core"]
    report.print_table(header, [_row(*load) for load in _LOADS], f"Over {_SECONDS} seconds.")


if __name__ == "__main__":
    main()

"""Fork runs that each log at a steady pace, as trials do, until a file tells them to stop."""

import gc
import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import undeterred

METRICS = [f"metric_{number}" for number in range(10)]
STEADY, STOP = "steady", "stop"
_TICK_SECONDS = 0.1


def _trial(calls_a_second: int, all_open: Barrier) -> None:
    with undeterred.init(capture=False) as run:
        if all_open.wait() == 0:
            Path(STEADY).touch()
        began, step = time.monotonic(), 0
        while not Path(STOP).exists():
            while step < (time.monotonic() - began) * calls_a_second:
                run.log(dict.fromkeys(METRICS, 1 / (step + 1)), step=step)
                step += 1
            time.sleep(_TICK_SECONDS)
    Path(f"{run.id}.calls").write_text(str(step))


def main(count: int, calls_a_second: int) -> None:
    with undeterred.init(capture=False):  # It pays for lazy imports, once for all.
        gc.freeze()
    forking = multiprocessing.get_context("fork")
    arguments = (calls_a_second, forking.Barrier(count))
    trials = [forking.Process(target=_trial, args=arguments) for _ in range(count)]
    for trial in trials:
        trial.start()
    for trial in trials:
        trial.join()
    sys.exit(any(trial.exitcode for trial in trials))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

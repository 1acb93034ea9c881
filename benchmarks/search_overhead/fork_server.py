"""The least that a process for each trial can cost. Nothing is synced, scheduled or indexed."""

import importlib
import json
import multiprocessing
import os
import random
import sys
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks.search_overhead import work


def trial(kind: str, rate: float, folder: Path) -> None:
    folder.mkdir()
    loss = work.KINDS[kind](rate, folder)
    (folder / "metrics.json").write_text(json.dumps({"loss": loss}))


def main(kind: str) -> None:
    if kind == "torch":
        importlib.import_module("torch._dynamo")  # The first optimizer would, in every trial.
    forking, processes = multiprocessing.get_context("fork"), []
    for number in range(work.TRIALS):
        while len(running := [p.sentinel for p in processes if p.is_alive()]) >= work.AT_A_TIME:
            wait(running)
        arguments = (kind, random.random(), Path(f"trial-{number}"))
        processes.append(forking.Process(target=trial, args=arguments))
        processes[-1].start()
    for process in processes:
        process.join()
    os._exit(any(process.exitcode for process in processes))  # Tearing PyTorch down is slow.


if __name__ == "__main__":
    main(sys.argv[1])

"""How long a large checkpoint blocks the training loop, against a plain copy of the state."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.checkpoint_stall import task
from benchmarks.support import report
from benchmarks.support.contender import Contender, Start, interleaved, lined_up
from benchmarks.support.results import trials_in

COPY = "A plain copy into existing buffers"
# By what the trial holds besides, in which a checkpoint looks for changes.
OURS = {
    "Undeterred": "nothing",
    "Undeterred, with a million-item list on the dataset": "list",
    "Undeterred, beside a frozen model of the same size": "teacher",
}
METHODS = {
    COPY: "copy",
    "`torch.save`": "torch_save",
    "`async_save`": "async_save",
    "`async_save` with a stager that is kept": "async_save_reusing",
}
MOST_STALL = 1.3
# One copy, and a little for the pickle, the hashing and the modules that a first save imports.
MOST_COPIES = 1.05


def script(method: str) -> Start:
    return lambda space: space.run_module("benchmarks.checkpoint_stall.by_hand", method)


def experiment(holds: str, saves: int) -> Start:
    config = {
        "entrypoint": "trial:LargeTrial",
        "hyperparameters": {"holds": holds},
        "searcher": {"name": "single", "metric": "loss", "max_length": {"batches": saves + 1}},
        "min_checkpoint_period": {"batches": 1},
    }
    return lambda space: space.run_experiment(config, Path(__file__).parent)


def until_stored(ours: Contender) -> Callable[[], dict[str, float]]:
    """A turn that lasts until the write has ended, so that it disturbs nobody else's."""
    steps = itertools.count(1)

    def take_turn() -> dict[str, float]:
        measured, step = ours.take_turn(), next(steps)
        [trial] = trials_in(ours.space)
        while all(saved.metadata["steps_completed"] < step for saved in trial.list_checkpoints()):
            if ours.process.poll() is not None:
                raise ours.space.failure(ours.process)
            time.sleep(0.1)
        return measured

    return take_turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds

    starts = {name: script(method) for name, method in METHODS.items()}
    starts |= {name: experiment(holds, 1 + rounds) for name, holds in OURS.items()}
    with lined_up(starts) as contenders:
        measures = {name: contender.take_turn for name, contender in contenders.items()}
        measures |= {name: until_stored(contenders[name]) for name in OURS}
        saves = interleaved(measures, 1 + rounds)

    rows = []
    for name, (first, *later) in saves.items():
        seconds = [save["seconds"] for save in later]
        ratio = report.median_ratio(seconds, [save["seconds"] for save in saves[COPY][1:]])
        copies = later[-1]["extra_bytes"] / task.STATE_BYTES
        verdicts = [
            report.target(f"at most {MOST_STALL}x", ratio <= MOST_STALL),
            report.target("one copy", copies <= MOST_COPIES),
        ]
        stalls = [
            f"{stall * 1e3:,.0f} ms" for stall in (first["seconds"], statistics.median(seconds))
        ]
        verdict = "; ".join(verdicts) if OURS.get(name) in ("nothing", "list") else ""
        rows.append([name, *stalls, f"{ratio:.2f}x", f"{copies:.2f} copies", verdict])
    report.print_table(
        ["Method", "First save", "Later saves", "Ratio", "Peak extra memory", "Target"],
        rows,
        f"A state of {task.STATE_BYTES / report.MEGABYTE:.0f} MB. Medians of {rounds} rounds.",
    )


if __name__ == "__main__":
    main()

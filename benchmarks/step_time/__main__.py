"""The time of a training step, against a hand-written DataLoader loop."""

import argparse
import statistics
from pathlib import Path

from benchmarks.step_time import task
from benchmarks.support import peers, report
from benchmarks.support.contender import Start, interleaved, lined_up

BY_HAND, OURS = "Hand-written DataLoader loop", "Undeterred"
# The highest ratio to the hand-written loop that is aimed for, on each kind of dataset.
TARGETS = {"ordinary": 1.05, "listing": 1.05, "TensorDataset": 0.8}
PEER_MODULES = {
    peers.IGNITE: "with_ignite",
    peers.DETERMINED: "trial",
    peers.LIGHTNING: "with_lightning",
}


def script(module: str, kind: str, python: Path | None = None) -> Start:
    return lambda space: space.run_module(f"benchmarks.step_time.{module}", kind, python=python)


def experiment(kind: str) -> Start:
    config = {
        "entrypoint": "trial:ClassifierTrial",
        "hyperparameters": {"dataset": kind},
        "searcher": {"name": "single", "metric": "loss", "max_length": {"epochs": task.EPOCHS}},
    }
    return lambda space: space.run_experiment(config, Path(__file__).parent)


def measure(kind: str, compared: list[peers.Peer], rounds: int) -> dict[str, list[float]]:
    starts = {BY_HAND: script("by_hand", kind), OURS: experiment(kind)}
    if kind == "TensorDataset":
        starts["Hand-sliced tensors"] = script("by_hand", "sliced")
    starts |= {peer.name: script(PEER_MODULES[peer], kind, peer.python()) for peer in compared}
    with lined_up(starts) as contenders:
        turns = interleaved({name: c.take_turn for name, c in contenders.items()}, 1 + rounds)
    return {name: [turn["seconds"] for turn in own[1:]] for name, own in turns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    compared = [] if options.no_peers else list(PEER_MODULES)

    rows = []
    for kind, limit in TARGETS.items():
        seconds = measure(kind, [] if kind == "listing" else compared, options.rounds)
        for name, own in seconds.items():
            ratio = report.median_ratio(own, seconds[BY_HAND])
            verdict = report.target(f"at most {limit}x", ratio <= limit) if name == OURS else ""
            step = f"{statistics.median(own) * 1e6:.0f} µs"
            rows.append([kind, name, step, f"{ratio:.2f}x", verdict])
    report.print_table(
        ["Dataset", "Loop", "Step", "Ratio", "Target"],
        rows,
        f"Medians of {options.rounds} rounds of {task.BATCHES_PER_EPOCH:,} steps.",
        *compared,
    )


if __name__ == "__main__":
    main()

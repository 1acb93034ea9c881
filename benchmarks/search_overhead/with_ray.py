"""The search on Ray Tune, with its dashboard and its progress output off."""

import sys
import tempfile
from pathlib import Path

import ray
from ray import tune

from benchmarks.search_overhead import work


def trial(config: dict) -> None:
    with tempfile.TemporaryDirectory() as folder:
        loss = work.KINDS[config["kind"]](config["rate"], Path(folder))
        tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(folder))


def main(kind: str, mode: str) -> None:
    ray.init(
        "local", num_cpus=work.AT_A_TIME, include_dashboard=False, _node_ip_address="127.0.0.1"
    )
    results = tune.Tuner(
        trial,
        param_space={"kind": kind, "rate": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(num_samples=work.TRIALS, reuse_actors=mode == "reusing"),
        run_config=tune.RunConfig(storage_path=str(Path("results").absolute()), verbose=0),
    ).fit()
    if results.num_terminated != work.TRIALS:
        raise SystemExit(f"Only {results.num_terminated} trials completed.")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The searches that are broken."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SCRIPT = "python -m chaos.trials.core_script"
_LAUNCHED_SCRIPT = f"python -m undeterred.launch.torch_distributed {_SCRIPT}"
_NETWORK = "chaos.trials.torch_trial:Network"
_LENGTH = {"max_length": {"batches": 90}}
_RANDOM = {"name": "random", "max_trials": 4, "max_concurrent_trials": 2}
_GRID = {"name": "grid", "max_concurrent_trials": 1}
# One trial at a time, since in a parallel ASHA who is stopped depends on who comes first.
_ASHA = {
    "name": "async_halving",
    "max_trials": 8,
    "max_concurrent_trials": 1,
    "time_metric": "batches",
    "max_time": 90,
    "num_rungs": 3,
    "divisor": 3,
}


@dataclass(frozen=True)
class Scenario:
    entrypoint: str
    searcher: dict[str, Any]
    ranks: int = 1
    # The latest checkpoints that retention keeps. With 1 there may be none to fall back to.
    kept: int = 2
    # Whether it is submitted to a server, to which tracked scripts report meanwhile.
    is_served: bool = False

    def write(self, folder: Path, seed: int, *, keeps_all: bool) -> None:
        """Make a code folder with a `config.yaml`."""
        # A supervisor imports PyTorch for any code that mentions it.
        unused = ["__pycache__", *(["torch_trial.py"] if self.entrypoint != _NETWORK else [])]
        trials = Path(__file__).with_name("trials")
        shutil.copytree(trials, folder / "chaos/trials", ignore=shutil.ignore_patterns(*unused))
        (folder / "chaos/__init__.py").touch()
        rate = {"type": "double", "minval": 0.01, "maxval": 0.3, "count": 2}
        config = {
            "entrypoint": self.entrypoint,
            "hyperparameters": {"rate": rate},
            "searcher": {"metric": "loss", **self.searcher},
            "resources": {"slots_per_trial": self.ranks},
            "reproducibility": {"experiment_seed": seed},
            "checkpoint_storage": {"save_trial_latest": 1000 if keeps_all else self.kept},
            "max_restarts": 1000,
        }
        if self.entrypoint == _NETWORK:
            periods = {"min_validation_period": 10, "min_checkpoint_period": 10}
            config |= {key: {"batches": period} for key, period in periods.items()}
            config["scheduling_unit"] = 2
        (folder / "config.yaml").write_text(json.dumps(config, indent=2))


SCENARIOS = {
    "served": Scenario(_SCRIPT, _RANDOM, is_served=True),
    "asha": Scenario(_SCRIPT, _ASHA, kept=1),
    "torch-asha": Scenario(_NETWORK, _ASHA),
    "grid-2-ranks": Scenario(_LAUNCHED_SCRIPT, _GRID, ranks=2),
    "random": Scenario(_SCRIPT, _RANDOM, kept=1),
    "torch-grid-2-ranks": Scenario(_NETWORK, _GRID | _LENGTH, ranks=2),
}

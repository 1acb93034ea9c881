"""Give each peer an environment of its own, with pinned versions and, if it trains, our PyTorch."""

import json
import re
import subprocess
import sys
import venv
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

_ENVIRONMENTS = Path(__file__).parents[1] / ".peers"


@dataclass(frozen=True)
class Peer:
    name: str
    requirement: str
    version: str
    also_needs: tuple[str, ...] = ()
    needs_torch: bool = True

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def python(self) -> Path:
        """The environment's interpreter. It is built on first use, and when a pin changes."""
        folder = _ENVIRONMENTS / re.sub(r"\W", "-", self.name.lower())
        python, receipt = folder / "bin" / "python", folder / "requirements.json"
        torch = [f"torch=={version('torch').partition('+')[0]}"] if self.needs_torch else []
        pins = [f"{self.requirement}=={self.version}", *torch, *self.also_needs]
        if not receipt.exists() or json.loads(receipt.read_text()) != pins:
            print(f"Installing {self} in {folder}", file=sys.stderr)
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *pins], check=True)
            receipt.write_text(json.dumps(pins))
        return python


IGNITE = Peer("Ignite", "pytorch-ignite", "0.5.5", ("numpy",))
LIGHTNING = Peer("Lightning", "lightning", "2.6.6", ("numpy",))
# It imports pkg_resources, and writes its metrics through TensorBoard.
DETERMINED = Peer("Determined", "determined", "0.38.1", ("setuptools<81", "tensorboard"))
RAY_TUNE = Peer("Ray Tune", "ray[tune]", "2.61.0")
TRACKIO = Peer("Trackio", "trackio", "0.47.0", needs_torch=False)
MLFLOW = Peer("MLflow", "mlflow", "3.18.2", needs_torch=False)
WANDB = Peer("W&B", "wandb", "0.32.0", needs_torch=False)
TENSORBOARD = Peer("TensorBoard", "tensorboard", "2.22.0", needs_torch=False)

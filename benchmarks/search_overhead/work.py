"""What each trial does: wait 50 ms, produce a metric, and write a small checkpoint."""

import json
import time
from pathlib import Path

TRIALS = 40
AT_A_TIME = 2
SECONDS = 0.05


def plain(rate: float, checkpoint: Path) -> float:
    time.sleep(SECONDS)
    (checkpoint / "state.json").write_text(json.dumps({"rate": rate}))
    return rate


def with_torch(rate: float, checkpoint: Path) -> float:
    """One batch of training and one of validation, as in `trial.py`."""
    import torch

    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    batch = torch.randn(8, 4)
    time.sleep(SECONDS)
    model(batch).sum().backward()
    optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], checkpoint / "state.pth")
    return model(batch).sum().item()


KINDS = {"plain": plain, "torch": with_torch}

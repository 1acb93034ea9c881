"""Two real ranks, spawned, forked and relaunched. One script does all, as importing is slow."""

import os
import subprocess
import sys
from pathlib import Path

from lightning_support import points

from undeterred import client

SCRIPT = """
import contextlib
import os
import sys

import pytorch_lightning as pl
from lightning_support import QUIET, Scripted, batches

from undeterred.lightning import Logger


class Model(Scripted, pl.LightningModule):
    pass


def fit_and_test(fitting, testing):
    logger = Logger("vision", fitting, auto_connect_frameworks={"detect_repository": False})
    logger.log_text("once")
    options = {"logger": logger, "max_epochs": 3, "devices": 2, **QUIET}
    pl.Trainer(strategy=fitting, **options).fit(Model(), batches(4), batches(2))
    pl.Trainer(strategy=testing, **options).test(Model(), batches(2))
    return options


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:
        fit_and_test("ddp_spawn", "ddp_fork")
    options = fit_and_test("ddp", "ddp")
    with contextlib.suppress(ZeroDivisionError):
        pl.Trainer(strategy="ddp", **options).fit(Model(ZeroDivisionError), batches())
    assert "lightning" not in sys.modules
"""


def test_two_ranks_make_one_trial_whose_state_is_right_at_exit(project, tmp_path):
    result = subprocess.run(
        [sys.executable, project.write("train.py", SCRIPT)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert result.returncode == 0, result.stderr
    trials = sorted(client.find_trials(), key=lambda trial: trial.id)
    assert [trial.state.name for trial in trials] == ["COMPLETED", "ERROR"]
    assert trials[1].error.endswith("ZeroDivisionError")
    for trial in trials:
        assert points(trial, "loss") == [(step, 10 + step) for step in range(6)]
        assert points(trial, "rank/writer") == [(step, 0) for step in range(6)]
        assert points(trial, "task/writer") == [(0, 0)] * 6
        assert points(trial, "loss", "validation") == [(1, 3), (3, 1), (5, 2)]
        assert points(trial, "loss", "test") == [(0, 7)]
        assert sum(line.endswith("|| once\n") for line in trial.iter_logs()) == 1
        (checkpoint,) = tmp_path.glob(f"lightning_logs/*/{trial.id}/checkpoints/*")
        assert trial.artifact("checkpoint-last").load() == checkpoint

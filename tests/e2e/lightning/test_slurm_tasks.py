"""The tasks that `srun` starts, as ranks of one job and as jobs of their own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
from lightning_support import QUIET, Scripted, batches, points
from lightning_utilities.core.rank_zero import rank_zero_only

from undeterred import client
from undeterred.lightning import Logger

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|is not empty)")

RANK = """
import lightning, undeterred
from lightning_support import QUIET, Scripted, batches
from undeterred.lightning import Logger

class Model(Scripted, lightning.LightningModule):
    pass

run = undeterred.init(name="init", capture=False)
logger = Logger(task_name="logger", auto_connect_frameworks=False)
trainer = lightning.Trainer(logger=logger, max_epochs=1, devices=2, strategy="ddp", **QUIET)
trainer.fit(Model(), batches(), batches(1))
run.log({"rank": trainer.global_rank})
"""


class Model(Scripted, lightning.LightningModule):
    pass


def task(number):
    names = {"PROCID": number, "LOCALID": number, "NODEID": 0, "NTASKS": 2, "NTASKS_PER_NODE": 2}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def test_the_ranks_of_one_job_make_one_trial(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared["PYTHONPATH"] = str(Path(__file__).parents[2])
    environments = [{**os.environ, **shared, **task(number)} for number in range(2)]
    command = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=env) for env in environments]
    assert [rank.wait() for rank in ranks] == [0, 0]
    trials = client.find_trials()
    assert sorted(trial.get_experiment().name for trial in trials) == ["init", "logger"]
    assert {trial.state.name for trial in trials} == {"COMPLETED"}
    (plain,) = (trial for trial in trials if trial.get_experiment().name == "init")
    assert points(plain, "rank") == [(0, 0)]


def test_a_task_that_trains_alone_keeps_its_trial_until_the_next(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {**os.environ, **task(1)})
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    loggers = []
    for lr in (1, 2):
        loggers.append(Logger(auto_connect_frameworks=False))
        loggers[-1].log_hyperparams({"lr": lr})
        trainer = lightning.Trainer(logger=loggers[-1], max_epochs=1, **QUIET)
        trainer.fit(Model(), batches(), batches(1))
    trials = client.find_trials(sort_by="hparams.lr")
    found = [(trial.hparams["lr"], trial.state.name, points(trial, "loss")) for trial in trials]
    loggers[-1].run.close()
    curve = [(0, 10), (1, 11)]
    assert found == [(1, "COMPLETED", curve), (2, "RUNNING", curve)]

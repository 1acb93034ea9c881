"""A fork goes on exactly from where its original was, under changed settings, and stands alone."""

import json
import math
import sys

import pytest
from services.s3 import ACCESS_KEY, SECRET_KEY
from support import undeterred

from undeterred import client
from undeterred.catalog.store import Store
from undeterred.cli import main
from undeterred.errors import UndeterredError
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise

MODEL = """
import os
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset
from undeterred import pytorch

class Trial(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.data = TensorDataset(torch.randn(40, 3), torch.randn(40, 1))
        self.order = sorted(range(40), key=lambda _: os.urandom(4))
        layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(3, 1))
        self.model = context.wrap_model(layers)
        sgd = torch.optim.SGD(layers.parameters(), momentum=0.9, **context.get_hparam("sgd"))
        self.optimizer = context.wrap_optimizer(sgd)
        fading = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, context.get_hparam("fade"))
        context.wrap_lr_scheduler(fading, pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH)

    def build_training_data_loader(self):
        return DataLoader(Subset(self.data, self.order[:32]), batch_size=4)

    def build_validation_data_loader(self):
        return DataLoader(Subset(self.data, self.order[32:]), batch_size=4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = (self.model(batch[0]) - batch[1]).square().mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"validation_error": (self.model(batch[0]) - batch[1]).square().mean()}
"""

SCRIPT = """
import undeterred
from undeterred import core

info = undeterred.get_cluster_info()
with core.init() as context:
    start = total = 0
    if info.latest_checkpoint:
        with context.checkpoint.restore_path(info.latest_checkpoint) as folder:
            start, total = map(int, (folder / "in/state").read_text().split())
    for step in range(start + 1, 5):
        total += info.trial.hparams["by"]
        context.train.report_validation_metrics(step, {"validation_error": total})
        metadata = {"steps_completed": step, "framework": "torch-2.0"}
        with context.checkpoint.store_path(metadata) as (folder, _):
            (folder / "in").mkdir()
            (folder / "in/state").write_text(f"{step} {total}")
"""


def ran(trial):
    supervise(Store(), trial.experiment_id, Observer())
    trial.reload()
    assert trial.state.name == "COMPLETED", trial.error
    return trial


def curve(trial, name, group=None):
    series = trial.series(name, group)
    return list(zip(series.step.tolist(), series.value.tolist(), strict=True))


def plain_loop(trial, settings_at, length):
    """`settings_at` gives a step's rate and weight decay."""
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(trial._row.seed)
        split = trial.splits()["train"]
        x, y = torch.randn(40, 3)[split], torch.randn(40, 1)[split]
        model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(3, 1))
        optimizer, losses = torch.optim.SGD(model.parameters(), momentum=0.9), []
        for step in range(length):
            (group,) = optimizer.param_groups
            group["lr"], group["weight_decay"] = settings_at(step)
            rows = slice(step % 8 * 4, step % 8 * 4 + 4)
            loss = (model(x[rows]) - y[rows]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return pytest.approx(losses, rel=1e-5)  # PyTorch works out a cosine from the last rate.


def cosine(rate, step, length):
    return rate * (1 + math.cos(math.pi * step / length)) / 2


def test_a_fork_equals_its_original_or_a_plain_loop_that_changes_course(project):
    project.write("model.py", MODEL)
    rates = {"type": "log", "base": 10, "minval": -2, "maxval": -1}
    project.run(
        entrypoint="model:Trial",
        hyperparameters={"global_batch_size": 4, "fade": 15, "sgd": {"lr": rates}},
        searcher={"name": "random", "max_trials": 2, "max_length": {"batches": 15}},
        min_validation_period={"batches": 5},
        min_checkpoint_period={"batches": 5},
    )
    original = client.get_trial(2)
    same = ran(original.fork(5, activate=False))
    for name in ("loss", "validation_error"):
        assert curve(same, name) == curve(original, name)
    assert (same.hparams, same.splits()) == (original.hparams, original.splits())
    assert [r.steps_completed for r in same.iter_metrics("validation")] == [5, 10, 15]

    changes = ["hyperparameters.sgd.lr=0.3", "hyperparameters.sgd.weight_decay=0.01"]
    changed = ran(original.fork(5, changes, activate=False))

    def settings_at(step):
        if step < 5:
            return cosine(original.hparams["sgd"]["lr"], step, 15), 0
        return cosine(0.3, step, 15 if step < 15 else 20), 0.01

    assert changed.series("loss").value.tolist() == plain_loop(original, settings_at, 15)

    # The rate has faded to 0 by now, and the longer schedule must lift it again.
    longer = ["hyperparameters.fade=20", "searcher.max_length.batches=20"]
    again = ran(changed.fork(None, longer, activate=False))
    assert again.series("loss").value.tolist() == plain_loop(original, settings_at, 20)


@pytest.mark.parametrize(
    "where",
    ["in the store", pytest.param("on servers", marks=pytest.mark.cluster)],
)
def test_a_fork_of_a_script_stands_alone(project, where, request, tmp_path, monkeypatch, capsys):
    storage = {}
    if where == "on servers":
        request.getfixturevalue("use_new_database")()
        server = request.getfixturevalue("s3")
        storage = {**server.setting, "access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
    project.write("train.py", SCRIPT)
    project.run(
        entrypoint="python3 train.py",
        hyperparameters={"by": 1, "batch_size": 2, "shape": {"type": "const", "val": {"type": 1}}},
        searcher={"max_length": 4},
        checkpoint_storage=storage,
    )
    original = client.get_trial(1)
    for step, changes, message in [
        (9, [], "no checkpoint at step 9. Steps that have one: 1, 2, 3, 4."),
        (2, ["hyperparameters.batch_size=4"], "batch_size, as it would lose its place"),
        (2, ["resources.slots_per_trial=2"], "cannot change resources.slots_per_trial"),
        (2, ["reproducibility.experiment_seed=1"], "cannot change reproducibility"),
        (2, ["searcher.metric=other"], "cannot change searcher.metric"),
        (2, ["max_restarts=many"], "max_restarts"),
    ]:
        with pytest.raises(UndeterredError, match=message):
            original.fork(step, changes)
    assert len(client.list_experiments()) == 1

    fork = original.fork(2, ["hyperparameters.by=10"], activate=False)
    assert curve(fork, "validation_error") == [(1, 1), (2, 2)]
    assert fork.hparams == {"by": 10, "batch_size": 2, "shape": {"type": 1}}
    original.get_experiment().delete()
    assert curve(ran(fork), "validation_error") == [(1, 1), (2, 2), (3, 12), (4, 22)]

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["undeterred", *map(str, arguments)])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    origin = "trial 1 (since deleted, or another store's) at step 2, with a new hyperparameters.by"
    assert origin in command("e", "describe", 2)
    command("export", 2, "-o", tmp_path / "fork.archive")
    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.delenv("UNDETERRED_DATABASE", raising=False)
    command("import", tmp_path / "fork.archive")
    assert json.loads(command("trial", "describe", 1, "--json"))["fork"]["step"] == 2
    assert origin in command("trial", "describe", 1)  # Though there is a trial 1 here.

    changes = ["--config=hyperparameters.by=5", "--config=hyperparameters.shapes=1"]
    result = undeterred("trial", "fork", 1, "--step", 2, *changes)
    assert "no hyperparameter 'shapes'. Did you mean 'shape.type'?" in result.stderr
    assert "trial 1 at step 2, with a new" in command("trial", "describe", 2)
    assert "hyperparameters.shapes has no effect on what the trial restores" in result.stderr
    assert curve(client.get_trial(2), "validation_error")[1:] == [(2, 2), (3, 7), (4, 12)]

    if where == "in the store":
        kept = set((tmp_path / "elsewhere/checkpoints").iterdir())
        for folder in kept:
            (folder / "in/state").write_text("9 9")
        with pytest.raises(UndeterredError, match="in/state has changed since it was stored"):
            client.get_trial(1).fork(2)
        assert set((tmp_path / "elsewhere/checkpoints").iterdir()) == kept

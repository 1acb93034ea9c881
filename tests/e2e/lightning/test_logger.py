"""Real trainers in this process, with a model whose logged values are known beforehand."""

import gc
import importlib
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning_support import QUIET, Scripted, batches, points

from undeterred import client
from undeterred.clearml import Task
from undeterred.lightning import Logger

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|is not empty)")


class Model(Scripted, lightning.LightningModule):
    pass


@pytest.fixture
def new_logger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("undeterred.tracking.tasks.messages._already_said", set())
    made = []

    def new(*arguments, **options):
        off = {"auto_connect_frameworks": {"detect_repository": False}}
        made.append(Logger(*arguments, **off, auto_resource_monitoring=False, **options))
        return made[-1]

    yield new
    for logger in reversed(made):
        logger.experiment.close()


def fit(logger, model=None, **options):
    trainer = lightning.Trainer(logger=logger, max_epochs=3, **QUIET, **options)
    trainer.fit(model or Model(), batches(), batches(1))
    return trainer


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_one_trial_across_fit_and_test(name, new_logger, tmp_path):
    package = importlib.import_module(name)

    class WithSettings(Scripted, package.LightningModule):
        def __init__(self, sizes):
            super().__init__()
            self.save_hyperparameters({"sizes": sizes})

    logger = new_logger("vision", "baseline")
    callback = package.callbacks.ModelCheckpoint(monitor="loss", save_last=True)
    trainer = package.Trainer(
        logger=logger, callbacks=callback, max_epochs=3, default_root_dir=tmp_path / "root", **QUIET
    )
    model = WithSettings({"hidden": [4, 2]})
    trainer.fit(model, batches(), batches(1))
    trainer.test(model, batches(1), verbose=False)
    assert (logger.id, logger.version, logger.name) == ("1", "1", "baseline")
    assert client.get_trial(1).state.name == "RUNNING"
    logger.experiment.close()

    (trial,) = client.find_trials("test.loss = 7 and validation.loss < 2.5")
    assert trial.state.name == "COMPLETED"
    assert trial.hparams["sizes"] == {"hidden": [4, 2]}
    assert points(trial, "loss") == [(step, 10 + step) for step in range(6)]
    assert points(trial, "rank/writer") == [(step, 0) for step in range(6)]
    assert points(trial, "loss", "validation") == [(1, 3), (3, 1), (5, 2)]
    assert points(trial, "loss", "test") == [(6, 7)]
    assert len(points(trial, "after_validation")) == 3

    folder = tmp_path / "root/lightning_logs/baseline/1"
    assert (trainer.log_dir, logger.log_dir) == (str(folder.parent.parent), str(folder))
    assert {artifact.name: artifact.load() for artifact in trial.list_artifacts()} == {
        "checkpoint-best-loss": folder / "checkpoints/epoch=1-step=4.ckpt",
        "checkpoint-last": folder / "checkpoints/last.ckpt",
    }
    for artifact in trial.list_artifacts():
        assert torch.load(artifact.load())["global_step"] == artifact.metadata["step"]
    assert trial.artifact("checkpoint-best-loss").metadata == {
        "file": "epoch=1-step=4.ckpt",
        "step": 4,
        "epoch": 1,
        "monitor": "loss",
        "score": 1.0,
    }


@pytest.mark.parametrize("option", ["log_model", "output_uri"])
def test_copies_of_checkpoints_outlive_lightnings_own(option, new_logger, tmp_path):
    value = {"log_model": True, "output_uri": str(tmp_path / "uploads")}[option]
    logger = new_logger(save_dir="mine", **{option: value})
    fit(logger, callbacks=[ModelCheckpoint(monitor="loss"), ModelCheckpoint(filename="latest")])
    originals = list(Path("mine").rglob("*.ckpt"))
    assert len(originals) == 2
    for path in originals:
        path.unlink()
    stored = {a.name: torch.load(a.load()) for a in client.get_trial(1).list_artifacts()}
    steps = {name: checkpoint["global_step"] for name, checkpoint in stored.items()}
    assert steps == {"checkpoint-best-loss": 4, "checkpoint-last": 6}
    assert len(list(Path("uploads").rglob("*.ckpt"))) == (2 if option == "output_uri" else 0)


def test_a_checkpoint_that_cannot_be_copied_is_referred_to(new_logger, caplog):
    callback = ModelCheckpoint("memory://checkpoints", "latest", enable_version_counter=False)
    fit(new_logger(log_model=True), callbacks=callback)
    assert client.get_trial(1).artifact("checkpoint-last").target.endswith("/latest.ckpt")
    assert caplog.text.count("referred to, not copied") == 1


def test_a_caught_failure_decides_the_state_unless_a_later_fit_works(new_logger):
    failed, retried, ended = new_logger(), new_logger(), new_logger()
    model = Model(ZeroDivisionError)
    for logger in (failed, retried):
        with pytest.raises(ZeroDivisionError):
            fit(logger, model)
    with pytest.raises(SIGTERMException):
        fit(ended, Model(SIGTERMException))
    model = weakref.ref(model)
    gc.collect()
    assert model() is None

    lightning.Trainer(logger=failed, **QUIET).test(Model(), batches(1), verbose=False)
    fit(retried, enable_checkpointing=False)
    for logger in (ended, retried, failed):
        logger.run.close()
    trials = [client.get_trial(number) for number in (1, 2, 3)]
    assert [trial.state.name for trial in trials] == ["ERROR", "COMPLETED", "CANCELED"]
    assert "in training_step" in trials[0].error
    assert points(trials[0], "loss", "test") == [(0, 7)]


def test_the_old_loggers_methods_without_its_bugs(new_logger, tmp_path, caplog):
    logger = new_logger("vision", "by hand", "testing", True, None, False)
    logger.log_metric("loss", "train", torch.tensor(0.5, requires_grad=True), step=5)
    logger.log_metric("loss", "train", 0.25)
    logger.log_metric("loss", "train", 1.0, step=0)
    for _ in range(2):
        logger.log_metrics({"a": 1, "text": "x", "many": torch.ones(2), "b": {"c": 2}}, step=9)
    logger.log_metric("text", "text", "x")
    assert [caplog.text.count(f"{name!r} is left out") for name in ("text", "many")] == [1, 1]

    logger.finalize("success")
    copy = pickle.loads(pickle.dumps(logger))
    assert (copy.id, copy.name) == ("1", "by hand")
    copy.log_text("after the end")
    copy.log_artifact("vocabulary", {"a": 1}, {"version": 2})
    pixels = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)
    copy.log_image("image", "hwc", pixels, step=0)
    copy.log_image("image", "chw", torch.from_numpy(pixels).permute(2, 0, 1), step=0)
    copy.log_image("image", "grey", pixels[..., 0], step=0)

    trial = client.get_trial(1)
    assert points(trial, "loss/train") == [(5, 0.5), (6, 0.25), (0, 1.0)]
    assert {name for _, name in trial.series_names()} == {"loss/train", "a", "b/c"}
    assert any("after the end" in line for line in trial.iter_logs())
    assert logger.experiment.artifacts["vocabulary"].get() == {"a": 1}
    for series, expected in {"hwc": pixels, "chw": pixels, "grey": pixels[..., 0]}.items():
        assert np.array_equal(trial.image("image", series, step=0), expected)
    with pytest.raises(ValueError, match="log_model is True or False, not 'all'"):
        Logger(log_model="all")


def test_fabric_logs_to_the_task_that_the_script_started(new_logger):
    task = Task.init("vision", "fabric", auto_connect_frameworks={"detect_repository": False})
    logger = new_logger()
    assert logger.experiment is task
    fabric = lightning.Fabric(accelerator="cpu", loggers=logger)
    fabric.log("loss", torch.tensor(2.0))
    fabric.log_dict({"loss": 1.0})
    assert points(client.get_trial(1), "loss") == [(0, 2), (1, 1)]
    assert new_logger("vision", "another").id == "2"


def test_without_lightning_the_import_says_what_to_install():
    hidden = "import sys; sys.modules.update(lightning=None, pytorch_lightning=None)"
    code = f"{hidden}; import undeterred.lightning"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith('In your clone of Undeterred, run: pip install ".[lightning]"\n')

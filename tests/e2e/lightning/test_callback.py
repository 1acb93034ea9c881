"""What the model itself noted, and runs without the callback, are the independent answers."""

import argparse
import functools
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from bridge_support import attempt, checkpoints, curve, pause
from lightning_trial_support import QUIET, Fragile, loaders

from undeterred import client
from undeterred.catalog.store import Store
from undeterred.errors import CheckpointNotFound
from undeterred.journal.spec import SPEC_VARIABLE
from undeterred.lightning import DetCallback, Logger

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
NO_CAPTURE = {"auto_connect_frameworks": False, "auto_resource_monitoring": False}


class Model(Fragile, lightning.LightningModule):
    pass


class OtherModel(Fragile, pytorch_lightning.LightningModule):
    pass


def fit(callback, model=None, workers=0, ckpt_path=None, **settings):
    model = model or Model()
    package = pytorch_lightning if isinstance(model, OtherModel) else lightning
    trainer = package.Trainer(callbacks=callback, **{**QUIET, "max_epochs": 3, **settings})
    trainer.fit(model, *loaders(num_workers=workers), ckpt_path=ckpt_path)
    return model


def stored_progress():
    store = Store()
    store.refresh()
    return store.catalog.trial(1).progress


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [Model, OtherModel])
def test_a_plain_script_records_each_stage_and_stores_checkpoints(kind, tmp_path):
    callback = DetCallback()
    model = fit(callback, kind())
    validations = list(model.errors.items())
    model.trainer.test(model, loaders()[1], verbose=False)
    callback.core_context.close()

    assert curve(1, "loss") == list(model.losses.items())
    assert curve(1, "error", "validation") == validations
    assert curve(1, "epochs", "validation") == [(4, 1), (8, 2), (12, 3)]
    assert curve(1, "error", "test") == [(12, model.errors[12])]
    assert list(checkpoints(1)) == [4, 8, 12]
    folder = Path(checkpoints(1)[12].download(tmp_path / "back"))
    assert_same_weights(kind.load_from_checkpoint(folder / "lightning.ckpt"), model)


@pytest.mark.parametrize(
    ("settings", "pauses"),
    [
        ({"min_epochs": 3}, (2, 4, 7)),
        ({"max_epochs": -1, "max_steps": 11, "val_check_interval": 2}, (2, 4, 5, 6)),
        ({"accumulate_grad_batches": 3}, (1, 2)),
        ({"workers": 1, "max_epochs": 2}, (2, 5)),
    ],
)
def test_pauses_change_neither_weights_nor_curves(settings, pauses):
    unbroken = fit(None, **settings)

    for step in pauses:
        with pytest.raises(SystemExit) as exited, attempt(metric="error") as context:
            fit(DetCallback(context), Model({step: functools.partial(pause, context)}), **settings)
        assert (exited.value.code, max(checkpoints(1))) == (0, step)
    last = unbroken.global_step
    with attempt(metric="error") as context:
        model = fit(DetCallback(context), Model({last: lambda: pause(context)}), **settings)

    assert min(model.steps_trained()) == pauses[-1] + 1
    assert_same_weights(model, unbroken)
    assert curve(1, "loss") == list(unbroken.losses.items())
    assert curve(1, "error", "validation") == list(unbroken.errors.items())

    with attempt(metric="error") as context:
        assert not fit(DetCallback(context), **settings).steps_trained()


def test_a_crash_resumes_from_the_trials_checkpoint_and_not_the_scripts(tmp_path):
    progress = []
    with pytest.raises(ZeroDivisionError), attempt(metric="error") as context:
        model = Model({6: lambda: progress.append(stored_progress()), 7: lambda: 1 / 0})
        fit(DetCallback(context), model)
    assert progress == [0.41]  # Five steps of twelve.
    fit(None, max_epochs=2).trainer.save_checkpoint(tmp_path / "other.ckpt")
    with attempt(metric="error") as context:
        model = fit(DetCallback(context), ckpt_path=tmp_path / "other.ckpt")
    assert min(model.steps_trained()) == 5
    assert curve(1, "loss") == list(fit(None).losses.items())


def test_with_no_validation_each_epoch_is_saved_with_its_means():
    class Averaging(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def on_train_batch_end(self, *_):
            self.log("mean_step", float(self.global_step), on_step=False, on_epoch=True)

    with attempt() as context:
        fit(DetCallback(context), Averaging(), limit_val_batches=0, log_every_n_steps=50)
    assert curve(1, "mean_step") == [(4, 2.5), (8, 6.5), (12, 10.5)]
    assert curve(1, "epochs") == [(4, 1), (8, 2), (12, 3)]
    assert list(checkpoints(1)) == [4, 8, 12]


class Tunable(Model):
    """Notes the rate and the decay that each step trains with."""

    def __init__(self, rate, decay):
        super().__init__()
        self.rate, self.decay, self.used = rate, decay, {}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.rate, weight_decay=self.decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        group = optimizer.param_groups[0]
        self.used[self.global_step + 1] = group["lr"], group["weight_decay"]


def test_a_fork_trains_with_its_new_settings_and_a_resume_keeps_them():
    with attempt() as context:
        fit(DetCallback(context), Tunable(0.1, 0), max_epochs=1)
    with attempt(continued=True) as context:
        fork = fit(DetCallback(context), Tunable(0.03, 0.5), max_epochs=2)
    with attempt() as context:
        resumed = fit(DetCallback(context), Tunable(0.03, 0.5))
    from_the_start = fit(None, Tunable(0.03, 0.5)).used
    assert fork.steps_trained() + resumed.steps_trained() == list(range(5, 13))
    assert [resumed.used[n] for n in range(5, 13)] == [from_the_start[n] for n in range(5, 13)]


def test_a_fork_with_no_change_trains_as_the_original_would():
    with attempt() as context:
        fit(DetCallback(context), max_epochs=1)
    with attempt(continued=True) as context:
        fork = fit(DetCallback(context))
    assert_same_weights(fork, fit(None))


def test_a_fork_of_a_checkpoint_without_settings_names_what_it_keeps(caplog, monkeypatch):
    with attempt() as context, monkeypatch.context() as older:
        older.setattr("undeterred.harness.torch.optimizers.SETTINGS_FILE", "unknown")
        fit(DetCallback(context), Tunable(0.1, 0), max_epochs=1)
    with attempt(continued=True) as context:
        fork = fit(DetCallback(context), Tunable(0.03, 0))
    assert "The checkpoint's lr replaces what the trial was built with" in caplog.text
    assert fork.used[5] == fit(None, Tunable(0.1, 0)).used[5]


def test_a_warm_start_takes_the_weights_and_counts_from_zero():
    with attempt() as context:
        source = fit(DetCallback(context), max_epochs=1)
    model = Model({1: lambda: assert_same_weights(model, source)})
    with attempt("second", source=checkpoints(1)[4].uuid) as context:
        fit(DetCallback(context), model, max_epochs=1)
    assert list(model.losses) == [1, 2, 3, 4]


def test_with_the_logger_a_plain_script_is_one_trial_with_no_point_twice(tmp_path):
    logger, callback = Logger(save_dir=tmp_path, **NO_CAPTURE), DetCallback()
    other = lightning.pytorch.loggers.CSVLogger(tmp_path)
    model = Model({3: lambda: logger.log_metric("direct", "direct", 1)})
    fit(callback, model, logger=[logger, other])
    logger.run.close()

    assert [trial.id for trial in client.find_trials()] == [1]
    assert curve(1, "loss") == list(model.losses.items())
    assert curve(1, "error", "validation") == list(model.errors.items())
    assert curve(1, "direct") == [(2, 1)]
    assert list(checkpoints(1)) == [4, 8, 12]
    assert len(Path(other.log_dir, "metrics.csv").read_text().splitlines()) == 1 + 12 + 3


def test_a_pause_is_no_failure_to_the_logger(tmp_path, monkeypatch):
    with pytest.raises(SystemExit), attempt(metric="error") as context:
        monkeypatch.setenv(SPEC_VARIABLE, str(context._attempt.link.spec.save()))
        logger = Logger(save_dir=tmp_path, **NO_CAPTURE)
        model = Model({5: lambda: pause(context)})
        fit(DetCallback(context), model, logger=logger)
    assert logger.experiment._state.failure is None
    logger.run.close()
    assert curve(1, "loss") == list(model.losses.items())


@pytest.mark.parametrize(
    ("searcher", "message"),
    [
        ({"time_metric": "epochs", "max_time": 4}, "set to run for {'epochs': 3}"),
        ({"metric": "f1"}, "'f1', but there are only: batches, epochs, error"),
    ],
)
def test_a_config_that_the_trainer_cannot_serve_is_refused(searcher, message):
    with pytest.raises(ValueError, match=message), attempt(**searcher) as context:
        fit(DetCallback(context))


def test_a_checkpoint_of_something_else_is_refused():
    with attempt() as context, context.checkpoint.store_path({"steps_completed": 1}):
        pass
    with attempt() as context, pytest.raises(CheckpointNotFound, match=r"has no lightning\.ckpt"):
        fit(DetCallback(context))


def test_stored_hyperparameters_keep_their_types_and_lose_their_secrets(tmp_path):
    class Saving(Model):
        def __init__(self, args, password, betas):
            super().__init__()
            self.save_hyperparameters()

    token = "Lt5planted-0x7"
    callback = DetCallback()
    model = Saving(argparse.Namespace(hf_token=token, rate=0.1), "sesame", (0.9, 0.99))
    fit(callback, model, max_epochs=1)
    callback.core_context.close()

    stored = Path(checkpoints(1)[4].download(tmp_path / "back"), "lightning.ckpt")
    assert torch.load(stored, weights_only=False)["hyper_parameters"] == {
        "args": argparse.Namespace(hf_token="********", rate=0.1),
        "password": "********",
        "betas": (0.9, 0.99),
    }
    assert model.hparams.args.hf_token == token

import logging

import pytest

from undeterred import callbacks as stock
from undeterred import client, core, harness
from undeterred.harness.noop import NoOpController
from undeterred.harness.registration import stock_in
from undeterred.harness.runner import run_trial
from undeterred.tracking import scripts


@pytest.fixture(autouse=True)
def script_folder(tmp_path, monkeypatch, caplog):
    """A plain script's working folder is its code, so it must not be this repository."""
    folder = tmp_path / "script"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    caplog.set_level(logging.INFO, "undeterred")


@pytest.fixture
def fit_no_op():
    """Train in this process with no framework, reporting and validating every ten batches."""

    def run(*callbacks, controller=NoOpController, config=None, hparams=None, start=None, **plan):
        class Trial(harness.Trial):
            trial_controller_class = controller

            def build_callbacks(self):
                return {type(callback).__name__: callback for callback in callbacks}

        config = {"searcher": {"metric": "validation_error"}} if config is None else config
        spec = scripts.begin(config, hparams)
        periods = dict.fromkeys(("reporting_period", "validation_period"), harness.Batch(10))
        defaults = {"max_length": harness.Batch(30), "checkpoint_policy": "none", **periods}
        with core.Context(spec, core.DistributedContext.alone()) as core_context:
            context = harness.TrialContext(core_context, spec.hparams, config)
            trainer = harness.Trainer(Trial(context), context)
            run_trial(
                trainer, harness.Plan(**defaults | plan), start, stock=lambda: stock_in(stock)
            )
        return client.get_trial(spec.trial_id)

    return run

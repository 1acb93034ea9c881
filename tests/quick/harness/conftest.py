import pytest

from undeterred import callbacks as stock
from undeterred import core, harness
from undeterred.harness.noop import NoOpController
from undeterred.harness.registration import stock_in
from undeterred.harness.runner import run_trial
from undeterred.tracking import scripts


@pytest.fixture
def fit():
    """Run a controller in this process, and return its trial's id."""

    def run(
        controller=NoOpController,
        *,
        callbacks=None,
        hparams=None,
        start=None,
        given=None,
        config=None,
        **plan,
    ):
        class Trial(harness.Trial):
            trial_controller_class = controller

            def build_callbacks(self):
                return callbacks or {}

        config = {
            "searcher": {"metric": "validation_error"},
            "records_per_epoch": 40,
            **(config or {}),
        }
        spec = scripts.begin(config, {"global_batch_size": 8, **(hparams or {})})
        with core.Context(spec, core.DistributedContext.alone()) as core_context:
            context = harness.TrialContext(core_context, spec.hparams, config)
            trainer = harness.Trainer(Trial(context), context)
            run_trial(trainer, harness.Plan(**plan), start, given or (), lambda: stock_in(stock))
        return spec.trial_id

    return run

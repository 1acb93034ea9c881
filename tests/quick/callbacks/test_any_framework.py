import math
import re
import subprocess
import sys

import numpy as np
import pytest

from undeterred import client
from undeterred.callbacks import EarlyStopping, NonFiniteGuard, Throughput, Webhook, _throughput
from undeterred.errors import InvalidExperimentException
from undeterred.harness import Batch
from undeterred.harness.noop import NoOpController


def scripted(values):
    """The nth workload's loss, and the validation after it, are the nth value."""
    return type("Scripted", (NoOpController,), {"_metric": lambda self: values[self.steps - 1]})


def checkpoints(trial):
    return {c.metadata["steps_completed"]: c for c in trial.list_checkpoints()}


def test_they_import_no_framework():
    code = "import sys, undeterred.callbacks; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "kind, arguments, complaint",
    [
        (EarlyStopping, {"patience": 0}, "patience must be at least 1, not 0"),
        (EarlyStopping, {"patience": True}, "patience must be a whole number"),
        (EarlyStopping, {"min_delta": "1e-3"}, "min_delta must be a number"),
        (EarlyStopping, {"min_delta": math.nan}, "min_delta must be at least 0 and finite"),
        (EarlyStopping, {"smaller_is_better": "no"}, "must be true or false"),
        (NonFiniteGuard, {"metric": 3}, "metric must be a name"),
        (NonFiniteGuard, {"action": "stops"}, "Did you mean 'stop'?"),
        (Throughput, {"smoothing": 1}, "and below 1"),
        (Webhook, {}, "exactly one of url and url_variable"),
        (Webhook, {"url": "127.0.0.1/s3cret"}, "must start with http"),
        (Webhook, {"url_variable": "http://127.0.0.1/s3cret"}, "name of an environment variable"),
        (Webhook, {"url_variable": "A", "events": ["fail"]}, "Did you mean 'failed'?"),
        (Webhook, {"url_variable": "A", "events": []}, "a name or a list of names"),
    ],
)
def test_bad_arguments_are_refused(kind, arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=re.escape(complaint)) as raised:
        kind(**arguments)
    assert "s3cret" not in str(raised.value)


def test_early_stopping_stops_at_the_same_step_after_a_resume(fit_no_op, caplog):
    # 0.75 and 0.72 are within min_delta of 0.8, and 0.6 starts the count again.
    values = [math.nan, 0.8, 0.75, 0.72, 0.6, math.nan, -math.inf, 0.55, 0.1, 0.0]

    def run(**options):
        stopping = EarlyStopping(patience=3, min_delta=0.1)
        return fit_no_op(stopping, controller=scripted(values), max_length=Batch(100), **options)

    saved = checkpoints(run(checkpoint_policy="all"))
    assert max(saved) == 80
    assert "at step 80: validation_error has not fallen in 3 validations" in caplog.text
    for step in (30, 70):
        assert list(checkpoints(run(start=saved[step].uuid))) == [80]


@pytest.mark.parametrize(
    "searchers_metric, arguments, last_step",
    [
        ("validation_error", {}, 20),
        ("validation_error", {"smaller_is_better": True}, 30),
        ("accuracy", {"metric": "validation_error"}, 30),
    ],
)
def test_the_searchers_direction_is_for_its_own_metric(
    fit_no_op, searchers_metric, arguments, last_step
):
    config = {"searcher": {"metric": searchers_metric, "smaller_is_better": False}}
    trial = fit_no_op(EarlyStopping(patience=1, **arguments), config=config)
    assert list(checkpoints(trial)) == [last_step]


def test_a_warm_start_does_not_inherit_the_best(fit_no_op, tmp_path):
    controller = scripted([0.3, 0.2, 0.1, 0.9, 0.8, 0.7])
    source = checkpoints(fit_no_op(EarlyStopping(), controller=controller))[30]
    folder = tmp_path / "source"
    source.download(folder)
    (folder / "trial_state.pkl").unlink()
    trial = fit_no_op(EarlyStopping(patience=1), controller=controller, start=str(folder))
    assert list(checkpoints(trial)) == [30]


@pytest.mark.parametrize(
    "callback, options, complaint",
    [
        (EarlyStopping("validation_eror"), {}, "Did you mean 'validation_error'?"),
        (EarlyStopping(), {"config": {}}, "EarlyStopping needs a metric"),
        (NonFiniteGuard("los"), {}, "Did you mean 'loss'?"),
        (NonFiniteGuard(), {"controller": scripted([np.ones(4)])}, "an array of shape (4,)"),
    ],
)
def test_a_metric_that_cannot_be_watched_is_an_error(fit_no_op, callback, options, complaint):
    with pytest.raises(InvalidExperimentException, match=re.escape(complaint)):
        fit_no_op(callback, **options)


@pytest.mark.parametrize(
    "action, value, raised, state",
    [
        ("fail", math.nan, InvalidExperimentException, "ERROR"),
        ("stop", math.inf, SystemExit, "COMPLETED"),
    ],
)
def test_a_diverged_trial_ends_without_a_checkpoint(fit_no_op, action, value, raised, state):
    with pytest.raises(raised):
        fit_no_op(
            NonFiniteGuard(action=action),
            controller=scripted([1.0, value, 1.0]),
            checkpoint_period=Batch(10),
        )
    trial = client.get_trial(1)
    assert (trial.state.name, list(checkpoints(trial))) == (state, [10])


def test_throughput_counts_only_training_and_carries_on_after_a_resume(fit_no_op, monkeypatch):
    class Timed(NoOpController):
        now = 0.0

        def _pass_time(self, seconds):
            Timed.now += seconds * (self.steps + 1)  # Workloads take 1, 2 and 3 seconds.

    monkeypatch.setattr(_throughput, "perf_counter", lambda: Timed.now)
    hparams = {"global_batch_size": 8, "training_batch_seconds": 0.1}
    hparams |= {f"{what}_seconds": 50 for what in ("validation", "save_checkpoint")}
    options = {"controller": Timed, "hparams": hparams, "checkpoint_policy": "all"}
    unbroken = fit_no_op(Throughput(smoothing=0.5), **options)
    resumed = fit_no_op(Throughput(smoothing=0.5), start=checkpoints(unbroken)[10].uuid, **options)

    for kind, rates in {"overall": [10, 20 / 3, 5], "smoothed": [10, 7.5, 65 / 12]}.items():
        for unit, size in (("batches", 1), ("samples", 8)):
            name, expected = f"{unit}_per_second/{kind}", size * np.array(rates)
            assert unbroken.series(name).step.tolist() == [10, 20, 30]
            assert unbroken.series(name).value == pytest.approx(expected)
            assert resumed.series(name).value == pytest.approx(expected[1:])


def test_throughput_says_once_that_it_cannot_count_samples(fit_no_op, caplog):
    assert len(fit_no_op(Throughput()).series("batches_per_second/overall").step) == 3
    assert caplog.text.count("Throughput cannot count samples") == 1

import math
import pickle

import pytest
from recording import open_trial, save

from undeterred import client
from undeterred.errors import NotFoundException


def test_a_running_trial_can_be_read_and_reloaded():
    with open_trial(hparams={"lr": 0.1}) as context:
        context.run.log({"loss": 3.0}, step=1)
        context.run.log_split("train", [3, 1])
        context.run.log_split("validation", ["a.png"])
        trial = client.get_trial(context.run.id)
        assert trial.summary_metrics["avg_metrics"]["loss"]["count"] == 1
        context.run.log({"loss": 2.0}, step=2)
        context.run.set_metadata({"data": "v3"})
    assert (trial.state, trial.metadata) == (client.TrialState.RUNNING, {})
    assert trial.series("loss").value.tolist() == [3.0, 2.0]
    assert trial.splits() == {"train": [3, 1], "validation": ["a.png"]}
    trial.reload()
    assert (trial.state.value, trial.metadata) == ("STATE_COMPLETED", {"data": "v3"})
    assert (trial.hparams, trial.restarts, trial.error) == ({"lr": 0.1}, 0, None)
    assert trial.summary_metrics["avg_metrics"]["loss"]["count"] == 2
    assert pickle.loads(pickle.dumps(trial)).series_names() == [("training", "loss")]


def test_a_failed_trial_keeps_its_error():
    with pytest.raises(KeyError), open_trial():
        raise KeyError("label")
    trial = client.get_trial(1)
    assert trial.state is client.TrialState.ERROR
    assert "KeyError: 'label'" in trial.error


def test_a_series_that_is_ambiguous_or_missing_says_what_to_ask_for():
    with open_trial() as context:
        context.train.report_training_metrics(1, {"loss": 2.0})
        context.train.report_validation_metrics(1, {"loss": 3.0, "accuracy": 0.5})
    trial = client.get_trial(1)
    assert trial.series("loss", "validation").value.tolist() == [3.0]
    with pytest.raises(ValueError, match="'training' or 'validation'"):
        trial.series("loss")
    with pytest.raises(NotFoundException, match="Did you mean 'accuracy'"):
        trial.series("acuracy")
    with pytest.raises(NotFoundException, match="Try 'validation'"):
        trial.series("accuracy", "training")


def test_reports_and_their_summaries():
    with open_trial() as context:
        context.train.report_training_metrics(2, {"loss": 3.0}, [{"loss": 4.0}, {"loss": 2.0}])
        context.train.report_training_metrics(4, {"loss": 1.0})
        context.train.report_validation_metrics(2, {"score": math.nan, "f1": [0.1, 0.2]})
        context.train.report_validation_metrics(4, {"score": 0.5})
    trial = client.get_trial(1)
    first, second = trial.iter_metrics("training")
    assert (first.total_batches, first.trial_run_id, second.metrics) == (2, 1, {"loss": 1.0})
    assert first.batch_metrics == [{"loss": 4.0}, {"loss": 2.0}]
    assert list(client.stream_trials_training_metrics([1])) == [first, second]
    assert [report.group for report in trial.stream_validation_metrics()] == ["validation"] * 2
    numbers = {"count": 2, "sum": 4.0, "min": 1.0, "max": 3.0, "mean": 2.0, "last": 1.0}
    assert trial.summary_metrics["avg_metrics"] == {"loss": {"type": "number", **numbers}}
    validation = trial.summary_metrics["validation_metrics"]
    assert validation["score"]["min"] == 0.5 and math.isnan(validation["score"]["mean"])
    assert validation["f1"] == {"type": "array", "last": [0.1, 0.2]}
    with pytest.raises(NotFoundException, match="no trial 2"):
        client.iter_trials_metrics([1, 2], "training")


def test_a_checkpoint_has_the_metrics_of_the_trials_that_used_it():
    with open_trial() as context:
        context.train.report_validation_metrics(1, {"score": 1.0})
        checkpoint = client.get_checkpoint(save(context, 1))
    with open_trial() as context:
        context.experimental.report_task_using_checkpoint(checkpoint)
        context.train.report_metrics("inference", 1, {"bleu": 0.3})
    assert [(m.trial_id, m.metrics) for m in checkpoint.get_metrics()] == [(2, {"bleu": 0.3})]
    assert list(checkpoint.get_metrics("validation")) == []

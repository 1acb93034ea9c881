import getpass
import math
import threading

import pytest
from recording import open_trial, record_scores, save
from store_contract import local_only
from support import local_store

from undeterred import client
from undeterred.catalog.rows import State
from undeterred.client import ExperimentSortBy, ExperimentState, OrderBy, TrialSortBy
from undeterred.errors import NotFoundException


def ids(found):
    return [one.id for one in found]


def test_filters_and_orders():
    record_scores([0.5], name="ResNet", labels=["a", "b"])
    record_scores([], name="resnet-wide", labels=["a"])
    with open_trial(name="vit") as running:
        running.train.report_validation_metrics(1, {"score": 0.9})
        assert ids(client.list_experiments(states=[ExperimentState.ACTIVE])) == [3]
        assert ids(client.list_experiments(states=[ExperimentState.COMPLETED])) == [1, 2]
    assert ids(client.list_experiments(name="RESNET")) == [1, 2]
    assert ids(client.list_experiments(labels=["a", "b"])) == [1]
    assert ids(client.list_experiments(users=["someone else"])) == []
    assert ids(client.list_experiments(experiment_ids=[3, 2], users=[getpass.getuser()])) == [2, 3]
    by_metric = client.list_experiments(ExperimentSortBy.SEARCHER_METRIC_VAL, OrderBy.DESC)
    assert ids(by_metric) == [3, 1, 2]
    assert ids(client.list_experiments(ExperimentSortBy.CHECKPOINT_SIZE)) == [2, 3, 1]
    with pytest.raises(ValueError, match=r"sort by ExperimentSortBy\.RESOURCE_POOL"):
        client.list_experiments(ExperimentSortBy.RESOURCE_POOL)


def test_trials_ascend_from_the_best_whichever_way_the_metric_points():
    for scores in ([math.nan], [0.9, 0.1], [0.5]):
        record_scores(scores, experiment="search", smaller_is_better=False)
    experiment = client.get_experiment(1)
    assert ids(experiment.list_trials(TrialSortBy.BEST_VALIDATION_METRIC)) == [2, 3, 1]
    assert ids(experiment.get_trials(TrialSortBy.LATEST_VALIDATION_METRIC)) == [3, 2, 1]
    assert ids(experiment.iter_trials(order_by=OrderBy.DESC)) == [3, 2, 1]


def test_wait_returns_the_final_state():
    context = open_trial()
    experiment = client.get_experiment(1)
    assert experiment.await_first_trial().id == 1
    closer = threading.Timer(0.2, context.close)
    closer.start()
    assert experiment.wait(interval=0.02) is ExperimentState.COMPLETED
    closer.join()


def test_nothing_waits_for_what_will_never_come():
    store = local_store()
    store.catalog.create_experiment({"name": "idle"}, written_config={}, snapshot="", storage="")
    experiment = client.get_experiment(1)
    for waiting in (experiment.wait, experiment.await_first_trial):
        with pytest.raises(ValueError, match="paused"):
            waiting()
    store.attempts.release(1, State.ERROR)
    with pytest.raises(NotFoundException, match="without starting a trial"):
        experiment.await_first_trial()


def test_credentials_are_hidden():
    with open_trial(checkpoint_storage={"secret_key": "hunter2"}) as context:
        checkpoint = client.get_checkpoint(save(context, 1))
    for config in (client.get_experiment(1).config, checkpoint.training.experiment_config):
        assert config["checkpoint_storage"] == {"secret_key": "********"}


@local_only("UNDETERRED_HOME does not choose the store while UNDETERRED_URL is set.")
def test_the_store_is_the_one_named_at_the_call(tmp_path, monkeypatch):
    record_scores([0.5])
    determined = client.Determined()
    trial = determined.get_trial("1")
    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "other"))
    monkeypatch.delenv("UNDETERRED_DATABASE", raising=False)
    with pytest.raises(NotFoundException, match="no trial 1"):
        determined.get_trial(1)
    assert trial.series("score").value.tolist() == [0.5]


def test_login_arguments_are_named_but_never_shown(caplog):
    client.login()
    assert not caplog.text
    determined = client.Determined(master="somewhere", password="hunter2")
    assert "master, password have no effect" in caplog.text
    assert "hunter2" not in caplog.text
    assert determined.whoami().username == getpass.getuser()

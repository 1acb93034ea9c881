import math

import pytest
from recording import open_trial, record_scores, save

from undeterred import client
from undeterred.client import CheckpointSortBy, OrderBy
from undeterred.errors import CheckpointNotFound, NotFoundException


def steps(checkpoints):
    return [checkpoint.metadata["steps_completed"] for checkpoint in checkpoints]


def scored(scores, **options):
    return client.get_trial(record_scores(scores, **options))


@pytest.mark.parametrize(("smaller_is_better", "best"), [(True, 3), (False, 5)])
def test_the_best_finite_checkpoint_is_the_top_one(smaller_is_better, best):
    scores = [math.nan, 0.5, 0.2, -math.inf, 0.7, math.inf]
    trial = scored(scores, smaller_is_better=smaller_is_better)
    assert steps([trial.top_checkpoint(), trial.get_experiment().top_checkpoint()]) == [best] * 2
    assert steps(trial.list_checkpoints())[3:] == [1, 4, 6]


def test_the_highest_validated_checkpoint_is_the_top_one():
    trial = scored([None, 0.6, 0.9, None, 0.7, None], smaller_is_better=False)
    assert steps([trial.top_checkpoint(), trial.select_checkpoint(best=True)]) == [3, 3]
    assert steps(trial.list_checkpoints()) == [3, 5, 2, 1, 4, 6]
    assert steps([trial.select_checkpoint(latest=True)]) == [6]


@pytest.mark.parametrize("smaller_is_better", [True, False])
def test_ties_go_to_the_earliest(smaller_is_better):
    trial = scored([1.0, 1.0, 1.0], smaller_is_better=smaller_is_better)
    assert steps(trial.list_checkpoints()) == [1, 2, 3]


def test_other_orders(caplog):
    trial = scored([0.3, None, 0.1, 0.2])
    assert steps(trial.list_checkpoints("age", OrderBy.DESC)) == [4, 3, 1, 2]
    assert steps(trial.list_checkpoints(CheckpointSortBy.BATCH_NUMBER, OrderBy.DESC, 2)) == [4, 3]
    assert steps(trial.list_checkpoints(order_by=OrderBy.DESC)) == [1, 4, 3, 2]
    assert steps([trial.top_checkpoint("age", smaller_is_better=False)]) == [4]
    assert not caplog.text
    assert steps([trial.top_checkpoint("age")]) == [1]
    assert "smaller is better" in caplog.text
    with pytest.raises(NotFoundException, match="Did you mean 'score'"):
        trial.top_checkpoint("scor")
    for sort_by in CheckpointSortBy:
        assert len(trial.list_checkpoints(sort_by)) == 4


def test_with_nothing_to_rank_by_the_latest_is_taken_with_a_warning(caplog):
    assert steps([scored([None, math.nan, None]).top_checkpoint()]) == [3]
    assert "latest checkpoint" in caplog.text
    with pytest.raises(CheckpointNotFound, match="Trial 2 has no checkpoints"):
        scored([]).top_checkpoint()


def test_top_n_takes_one_from_each_trial():
    for scores in ([0.5, 0.4], [None, None], [0.1, 0.2]):
        record_scores(scores, experiment="search")
    experiment = client.get_experiment(1)
    top = experiment.top_n_checkpoints(5)
    assert [checkpoint.training.trial_id for checkpoint in top] == [3, 1, 2]
    assert steps(top) == [1, 2, 2]
    assert top[0].training.validation_metrics["avgMetrics"]["score"] == 0.1
    assert len(experiment.top_n_checkpoints(2)) == 2


def test_select_checkpoint_takes_one_choice_among_the_trials_own():
    trial, other = scored([0.1, 0.2]), scored([0.1])
    uuid = trial.top_checkpoint().uuid
    assert trial.select_checkpoint(uuid=uuid).uuid == uuid
    with pytest.raises(CheckpointNotFound):
        other.select_checkpoint(uuid=uuid)
    for arguments in ({}, {"best": True, "latest": True}, {"latest": True, "sort_by": "age"}):
        with pytest.raises(ValueError, match="best"):
            trial.select_checkpoint(**arguments)


def test_a_deleted_checkpoint_is_described_but_never_chosen(tmp_path):
    with open_trial() as context:
        kept, deleted = save(context, 1), save(context, 2)
        fetched_before = client.get_checkpoint(deleted)
        context.checkpoint.delete(deleted)
    assert [c.uuid for c in client.get_trial(1).list_checkpoints()] == [kept]
    assert client.get_checkpoint(deleted).state is client.CheckpointState.DELETED
    with pytest.raises(CheckpointNotFound, match="deleted"):
        fetched_before.download(tmp_path / "out")

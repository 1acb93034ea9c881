import math
import subprocess
import sys

import pytest
import sqlalchemy as sa
from recording import open_trial, record_scores, save, saved_steps, uuid_at
from store_contract import local_only, sqlite_only
from support import local_store

from undeterred import client
from undeterred.errors import UndeterredError


def keeping(experiment_best, trial_best, trial_latest):
    return {
        "save_experiment_best": experiment_best,
        "save_trial_best": trial_best,
        "save_trial_latest": trial_latest,
    }


@pytest.mark.parametrize(
    ("counts", "first", "second"),
    [
        ((0, 1, 1), [2, 6], [2, 3]),
        ((0, 2, 0), [2, 4], [1, 2]),
        ((0, 9, 0), [1, 2, 4], [1, 2, 3]),
        ((0, 0, 2), [5, 6], [2, 3]),
        ((1, 0, 0), [2], []),
        ((3, 0, 1), [2, 4, 6], [2, 3]),
        ((0, 0, 0), [], []),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_union_of_the_counts_stays_with_ties_to_the_earliest(counts, first, second, sign):
    for scores in ([5, 1, math.nan, 1, None, -math.inf], [3, 1, 4]):
        signed = [score and sign * score for score in scores]
        record_scores(signed, experiment="search", smaller_is_better=sign == 1)
    experiment = client.get_experiment(1)
    planned = experiment.apply_retention(**keeping(*counts), dry_run=True)
    assert len(saved_steps(1) + saved_steps(2)) == 9
    assert "checkpoint_storage" not in client.get_experiment(1).config
    deleted = experiment.apply_retention(**keeping(*counts))
    assert [c.uuid for c in deleted] == [c.uuid for c in planned]
    assert (saved_steps(1), saved_steps(2)) == (first, second)
    assert client.get_checkpoint(deleted[0].uuid).state.name == "DELETED"


def test_each_trial_keeps_its_own_latest_though_none_was_validated():
    for _ in range(3):
        record_scores([None, None], experiment="search")
    client.get_experiment(1).apply_retention(**keeping(0, 0, 1))
    assert [saved_steps(trial) for trial in (1, 2, 3)] == [[2], [2], [2]]


def test_the_top_checkpoint_stays_even_if_none_can_be_ranked():
    record_scores([math.nan, None])
    top = client.get_trial(1).top_checkpoint()
    client.get_experiment(1).apply_retention(**keeping(0, 1, 0))
    assert [c.uuid for c in client.get_trial(1).list_checkpoints()] == [top.uuid]


def test_a_script_loses_nothing_until_a_count_is_set_and_the_count_then_stands():
    record_scores([2, 1, 3, 4], experiment="script")
    experiment = client.get_experiment(1)
    assert experiment.apply_retention() == []
    with pytest.raises(UndeterredError, match="whole numbers from 0"):
        experiment.apply_retention(save_trial_latest=-1)
    experiment.apply_retention(save_trial_latest=2)
    record_scores([1, 2, 3, 4], experiment="script")
    experiment.apply_retention()
    assert (saved_steps(1), saved_steps(2)) == ([2, 3, 4], [1, 3, 4])


def test_a_failed_trial_keeps_its_latest_and_a_registered_checkpoint_stays():
    with pytest.raises(KeyError), open_trial() as context:
        for step in (1, 2, 3):
            save(context, step)
        raise KeyError
    version = client.create_model("net").register_version(uuid_at(1, 1))
    client.get_experiment(1).apply_retention(**keeping(0, 0, 0))
    assert saved_steps(1) == [1, 3]
    version.delete()
    client.get_experiment(1).apply_retention()
    assert saved_steps(1) == [3]


def test_a_warm_start_source_stays(project):
    record_scores([1, 2, 3])
    config = project.config(searcher={"source_checkpoint_uuid": uuid_at(1, 2)})
    warm = client.create_experiment(config, paused=True)
    with pytest.raises(UndeterredError, match="experiment 2 starts its trials from"):
        client.get_checkpoint(uuid_at(1, 2)).delete()
    with pytest.raises(UndeterredError, match="experiment 2 starts its trials from"):
        client.get_experiment(1).delete()
    warm.cancel()
    client.get_experiment(1).apply_retention(**keeping(0, 0, 0))
    assert saved_steps(1) == [2]
    client.get_checkpoint(uuid_at(1, 2)).delete()
    assert saved_steps(1) == []


def test_hidden_checkpoints_go(home):
    with open_trial(experiment="e", trial="t") as superseded:
        save(superseded, 1)
        with open_trial(experiment="e", trial="t"):
            hidden = save(superseded, 2)
    assert (home / "checkpoints" / hidden).exists()
    client.get_experiment(1).apply_retention(**keeping(9, 9, 9))
    assert saved_steps(1) == [1]


def test_judging_one_trial_takes_what_it_overtook_and_leaves_the_rest():
    for scores in ([3], [9], [1]):
        record_scores(scores, experiment="search", checkpoint_storage=keeping(1, 0, 0))
    store = local_store()
    store.refresh()
    store.retention.apply(1, 3)
    assert [saved_steps(trial) for trial in (1, 2, 3)] == [[], [1], [1]]


@sqlite_only("Only SQLite counts the instructions that it executes.")
@pytest.mark.parametrize("experiment_best", [0, 2])
def test_judging_one_trial_costs_the_same_however_many_there_are(experiment_best):
    def instructions_after(scores):
        policy = keeping(experiment_best, 1, 1)
        for score in scores:
            record_scores([score, score + 0.5], experiment="search", checkpoint_storage=policy)
        store, executed = local_store(), []
        store.refresh()

        def count(connection, *_):
            connection.set_progress_handler(lambda: executed.append(None), 1)

        sa.event.listen(store.database._engine, "checkout", count)
        store.retention.apply(1, 1)
        return len(executed)

    with_few = instructions_after(range(4))
    assert 0 < instructions_after(range(4, 24)) <= with_few * 1.1


@local_only("The crash is the client's, which removes no files of a server's.")
def test_files_left_by_a_crash_go_when_the_store_is_next_opened(home):
    record_scores([1, 2, 3])
    dying = (
        "import os, pathlib; from undeterred import client\n"
        "experiment = client.get_experiment(1)\n"
        "pathlib.Path.rmdir = lambda path: os._exit(9)\n"
        "experiment.apply_retention(save_trial_latest=0)"
    )
    assert subprocess.run([sys.executable, "-c", dying]).returncode == 9
    assert len(list((home / "checkpoints").iterdir())) == 3
    assert saved_steps(1) == [1]

"""Every command, client method and route ranks one set of tied trials alike."""

import json
import os
import re

import httpx
import pytest
from ranking_support import RANKING, record_ties
from store_contract import sqlite_only

from undeterred import client
from undeterred.cli import summary as _summary
from undeterred.service.access import connect
from undeterred.system.home import Home

both_directions = pytest.mark.parametrize("smaller_is_better", [True, False])


def places(checkpoints):
    return [(checkpoint._row.trial_id, checkpoint._row.step) for checkpoint in checkpoints]


@both_directions
def test_the_client_the_commands_and_retention_agree(run, capsys, tmp_path, smaller_is_better):
    experiment_id, ids = record_ties(smaller_is_better)
    tops = [(ids[place], step) for place, step in RANKING]
    ranked = [trial_id for trial_id, _ in tops]
    experiment = client.get_experiment(experiment_id)
    assert client.get_trial(ranked[0]).state is client.TrialState.ERROR

    listed = experiment.list_trials(client.TrialSortBy.BEST_VALIDATION_METRIC)
    assert [trial.id for trial in listed] == ranked
    sort_by = "best_validation" if smaller_is_better else "-best_validation"
    assert [trial.id for trial in client.find_trials(sort_by=sort_by)] == ranked
    assert places(experiment.top_n_checkpoints(9)) == tops
    assert places(trial.select_checkpoint(best=True) for trial in listed) == tops
    assert places([experiment.top_checkpoint()]) == tops[:1]
    assert places(experiment.list_checkpoints())[:4] == [tops[0], (ranked[0], 3), *tops[1:3]]

    best = experiment.top_checkpoint().uuid
    assert [c["uuid"] for c in json.loads(run(f"e lc {experiment_id} --best 1 --json"))] == [best]
    run(f"experiment download {experiment_id}")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [best]
    assert best in run(f"trial download {ranked[0]} --best -o own")
    with connect(Home.from_environment()) as store:
        assert store.progress.leaders(experiment_id, 9) == ranked[:4]
        _summary.print_results(store, experiment_id)
    summary = capsys.readouterr().out
    assert list(map(int, re.findall(r"^(\d+) +(?:completed|error)", summary, re.M))) == ranked
    assert f"{best} (step 2)" in summary

    experiment.apply_retention(save_experiment_best=3, save_trial_best=0, save_trial_latest=0)
    # A trial that has not completed keeps its latest, to be continued from.
    kept = [tops[0], (ranked[0], 3), tops[1], (ranked[0], 4)]
    assert places(experiment.list_checkpoints()) == kept


@pytest.mark.parametrize("reached_by", ["http"], indirect=True)
@both_directions
def test_the_routes_agree(served, smaller_is_better):
    experiment_id, ids = record_ties(smaller_is_better)
    unscored_id, unscored = record_ties(smaller_is_better, [[None], [None], [None]])
    ranked = [ids[place] for place, _ in RANKING]
    headers = {"Authorization": f"Bearer {os.environ['UNDETERRED_TOKEN']}"}

    def get(path, **query):
        url = f"{served.url}/api/v1/{path}"
        return httpx.get(url, params=query, headers=headers).raise_for_status().json()

    assert [t["id"] for t in get(f"experiments/{experiment_id}/ranking")["trials"]] == ranked
    scored = get("experiments", filter="best_validation is not null", sort="best_validation")
    assert [row["id"] for row in scored["experiments"]] == [experiment_id]
    rows = {row["id"]: row["trial_id"] for row in get("experiments")["experiments"]}
    for own, best in ((experiment_id, ranked[0]), (unscored_id, unscored[0])):
        assert get(f"experiments/{own}")["best_trial"]["id"] == rows[own] == best
        assert places([client.get_experiment(own).top_checkpoint()])[0][0] == best
    assert [c["step"] for c in get(f"trials/{ranked[0]}/checkpoints") if c["is_best"]] == [2]
    assert not any(c["is_best"] for c in get(f"trials/{ids[0]}/checkpoints"))


@sqlite_only("It is about what a trial saves.")
def test_a_trial_that_ties_with_another_saves_a_checkpoint_as_it_may_be_the_best(project):
    project.run(
        searcher={"name": "random", "max_trials": 2, "max_concurrent_trials": 1},
        hyperparameters={"metrics_progression": "constant"},
        min_validation_period={"batches": 25},
    )

    assert places(client.get_experiment(1).list_checkpoints()) == [
        (1, 25),
        (1, 100),
        (2, 25),
        (2, 100),
    ]

"""`trial diff`, and the warnings about splits wherever trials are ranked."""

import json
import math
import os
from unittest import mock

from store_contract import sqlite_only

import undeterred
from undeterred import client
from undeterred.cli.app import app
from undeterred.compare import curves

SEARCH = """
    import undeterred as ud

    fold = ud.get_cluster_info().trial.hparams["fold"]
    with ud.core.init() as core:
        core.run.log_split("validation", [fold, 9])
        core.run.log_split("train", [1 - fold])
        core.train.report_validation_metrics(1, {"validation_error": fold})
"""


def record(losses, train=(), validation=(), project="digits", **hparams):
    with (
        mock.patch.dict(os.environ, UNDETERRED_URL=""),
        undeterred.init(project=project, name="run", hparams=hparams, capture=False) as run,
    ):
        for step, loss in losses:
            run.log({"loss": loss}, step=step)
        run.log({"error": run.id}, step=100, group="validation")
        for name, ids in (("train", train), ("validation", validation)):
            run.log_split(name, list(ids))
    return client.get_trial(run.id)


def both_streams(capsys, *arguments):
    capsys.readouterr()
    assert not app([*map(str, arguments)], standalone_mode=False)
    return capsys.readouterr()


def test_where_curves_part():
    one = record([(1, math.nan), (2, 5.0), (2, 6.0), (4, 0.0), (3, 1.0)])
    other = record([(0, 7.0), (1, -math.nan), (2, 5.0), (2, 6.0), (2, 8.0), (4, -0.0)])
    found = one.diff(other).curves
    assert (found.series, found.points) == (2, 5)
    assert found.parting == curves.Point("training", "loss", 4, {1: 0.0, 2: -0.0})
    assert {i: (p.step, p.values) for i, p in found.unshared.items()} == {
        1: (3, {1: 1.0}),
        2: (0, {2: 7.0}),
    }


@sqlite_only("The other tests ask the same of each store.")
def test_epochs_that_were_logged_do_not_come_before_earlier_batches():
    for drift in (0, 1):
        with undeterred.core.init() as core:
            for batch in range(1, 11):
                core.train.report_training_metrics(batch, {"loss": drift * (batch >= 7)})
            core.run.log({"mean_loss": drift}, step=1)
    parting = client.get_trial(1).diff(2).curves.parting
    assert (parting.name, parting.step) == ("loss", 7)


@sqlite_only("The other tests ask the same of each store.")
def test_the_defaults_that_a_script_lacks_are_no_difference(run, project):
    run(f"run {project.config(name='managed')} {project.folder}")
    names = [setting.name for setting in record([(1, 1.0)]).diff(1).config]
    assert "name" in names
    assert set(names) <= {"name", "labels", "project", "workspace"}


def test_differences_and_warnings(run, capsys):
    record([(1, 1.0), (2, 0.5)], "abc", "de", lr=0.1, depth=2)
    record([(1, 1.0), (2, math.inf)], "abd", "ce", lr=0.1 + 1e-12, depth=2)
    record([], "de", "ab", project="elsewhere")
    record([], "abc", "ed")
    said = both_streams(capsys, "trial", "diff", 1, 2)
    assert ["hparams.lr", "0.1", str(0.1 + 1e-12)] in map(str.split, said.out.split("\n"))
    assert "depth" not in said.out
    assert "part at step 2, in training.loss: 0.5 in trial 1, and inf in trial 2." in said.out
    assert "their validation splits, of 2 and 2, share 1." in said.err
    assert "Trial 2 trained on 1 of the 2 samples in trial 1's validation split." in said.err
    parting = json.loads(run("trial diff 1 2 --json"))["curves"]["parting"]
    assert parting["values"] == {"1": 0.5, "2": "Infinity"}
    assert not client.get_trial(1).diff(3).warnings  # Unnamed ids of another project.
    assert not client.get_trial(1).diff(4).warnings  # The same samples in another order.

    ranked = both_streams(capsys, "trial", "find", "--sort-by", "min(validation.error)", "--csv")
    assert ranked.err == said.err
    assert not both_streams(capsys, "trial", "find", "--sort-by", "hparams.lr").err
    assert "itself" in run("trial diff 1 1", 1)
    assert "There is no trial 9" in run("trial diff 1 9", 1)


@sqlite_only("The other tests ask the same of each store.")
def test_a_search_warns_and_code_is_a_unified_diff(run, project, capsys):
    project.write("train.py", SEARCH)
    folds = {"fold": {"type": "categorical", "vals": [0, 1]}}
    settings = {"entrypoint": "python3 train.py", "hyperparameters": folds}
    config = project.config(searcher={"name": "grid"}, **settings)
    warned = both_streams(capsys, "run", config, project.folder).err
    best, worst = (trial.id for trial in client.find_trials(sort_by="hparams.fold"))
    assert f"Trials {best} and {worst} were scored on different samples" in warned

    project.write("train.py", SEARCH.replace("[fold, 9]", "[9, fold]"))
    config = project.config(**settings | {"hyperparameters": {"fold": 0}})
    run(f"run {config} {project.folder}")
    said = run(f"trial diff {best} 3")
    assert '-    core.run.log_split("validation", [fold, 9])\n+    core.run' in said
    assert ["config.searcher.name", "grid", "single"] in map(str.split, said.split("\n"))
    assert "null" not in said  # For a setting that only one of the searchers has.
    assert "The curves are the same: 1 point of 1 series." in said
    assert "seed" in run("trial diff 1 2")

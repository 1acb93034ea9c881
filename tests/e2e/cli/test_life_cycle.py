"""Each command once, against a real supervisor."""

import json

import pytest
from support import undeterred, wait_until

from undeterred import client

ENDLESS = {
    "searcher": {"max_length": {"batches": 10**6}},
    "scheduling_unit": 1,
    "hyperparameters": {"training_batch_seconds": 0.02},
}


@pytest.fixture(autouse=True)
def no_supervisor_outlives_its_test(home):
    yield
    for experiment in client.list_experiments(states=[client.ExperimentState.ACTIVE]):
        experiment.kill()


def wait_for_training():
    trial = client.get_experiment(1).await_first_trial()
    wait_until(lambda: any(group != "system" for group, _ in trial.series_names()))


def test_create_follow_and_continue(run, project):
    project.write(
        "talking.py",
        """
        from undeterred.harness.noop import NoOpTrial
        print("imported")
        """,
    )
    config = project.config(entrypoint="talking:NoOpTrial")
    printed = run(f"e create {config} {project.folder} -f --config name=first")
    assert printed.startswith("Created experiment 1\n") and "|| imported\n" in printed
    run("e wait 1 --polling-interval 0.05")
    run("e archive 1")
    printed = run("e continue 1 -f --config searcher.max_length.batches=300")
    assert printed.count("|| imported\n") == 2
    run("e wait 1 --polling-interval 0.05")
    (listed,) = json.loads(run("e ls --json"))
    (trial,) = json.loads(run("e lt 1 --json"))
    assert (listed["name"], trial["steps_completed"]) == ("first", 300)


def test_activate_pause_and_cancel(run, project):
    run(f"e create {project.config(**ENDLESS)} --paused")
    assert client.get_experiment(1).state.name == "PAUSED"
    assert run("e activate 1") == "Experiment 1 is RUNNING.\n"
    wait_for_training()
    assert "is running" in run("e delete 1 --yes", status=1)
    assert run("e pause 1") == "Experiment 1 is PAUSED.\n"
    run("e unpause 1")
    assert run("e cancel 1") == "Experiment 1 is CANCELED.\n"
    assert client.get_trial(1).list_checkpoints()


@pytest.mark.parametrize("noun", ["Experiment", "Trial"])
def test_kill(run, project, noun):
    run(f"e create {project.config(**ENDLESS)}")
    wait_for_training()
    assert run(f"{noun.lower()} kill 1") == f"{noun} 1 is CANCELED.\n"
    assert client.get_trial(1).list_checkpoints() == []


def test_settings_reach_the_config_and_bad_ones_do_not(run, project):
    def stored():
        config = json.loads(run("e config 1 --json"))
        resources = [config["resources"][key] for key in ("max_slots", "weight", "priority")]
        return [*resources, config["checkpoint_storage"]["save_trial_best"]]

    run("p create Uncategorized vision")
    run(f"e create {project.config()} --paused --project_id 2")
    for setting in ("max-slots 1 2", "weight 1 2.5", "priority 1 7"):
        run(f"e set {setting}")
    run("e set gc-policy 1 --save-trial-best 4")
    assert "resources.priority" in run("e set priority 1 100", status=1)
    assert stored() == [2, 2.5, 7, 4]
    run("e set max-slots 1 none")
    assert stored() == [None, 2.5, 7, 4]
    assert client.get_experiment(1).project_id == 2


def test_test_mode_tries_one_batch_and_its_status_says_how_that_went(run, project, reached_by):
    extra = project.write("extra.py", "from undeterred.harness.noop import NoOpTrial")
    config = project.config(entrypoint="extra:NoOpTrial")
    local = ["--local"]
    if reached_by == "http":
        assert "--local cannot" in run(f"e create {config} -t {local.pop()}", status=1)
    undeterred("e", "create", config, "-i", extra, "-t", *local)
    assert client.get_trial(1).series("loss").step.tolist() == [1]
    assert json.loads(run("e ls --json")) == []
    failing = project.config(hyperparameters={"fail_at_step": 1})
    assert undeterred("e", "create", failing, "--test-mode", check=False).returncode == 1


@pytest.mark.parametrize("flags", ["--local", "--paused -f"])
def test_a_flag_that_cannot_be_carried_out_is_refused_by_name(run, project, flags):
    assert flags.split()[0] in run(f"e create {project.config()} {flags}", status=1)
    assert client.list_experiments() == []


def test_a_template_reaches_the_experiment(run, project, tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("templates: {base: {description: from-the-site}}")
    monkeypatch.setenv("UNDETERRED_SITE", str(tmp_path / "site.yaml"))
    config = project.config()
    assert "from-the-site" in run(f"check {config} --template base --json")
    assert "must be base" in run(f"run {config} --template other", status=1)
    run(f"e create {config} --template base --paused")
    assert client.get_experiment(1).config["description"] == "from-the-site"


def test_preview_search(run, project):
    config = project.config(searcher={"name": "random", "max_trials": 17})
    assert "17" in run(f"preview-search {config}")
    halving = project.config(searcher={"name": "async_halving", "max_trials": 4, "num_rungs": 2})
    assert "at each rung" in run(f"preview-search {halving}")
    period = {"min_validation_period": {"epochs": 1}}
    assert "every epoch\n" in run(f"preview-search {project.config(**period)}")
    script = project.config(entrypoint="python3 train.py")
    assert "Validation" not in run(f"preview-search {script}")

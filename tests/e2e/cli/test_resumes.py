"""Real restarts, and what the commands and the client then say of them."""

import json
import subprocess
import sys

from store_contract import sqlite_only

from undeterred import client

# From step 7 on, its loss depends on a count that it keeps in a file, where no checkpoint looks.
FORGETFUL = """
    import os, pathlib, signal, time
    from undeterred import core, get_cluster_info

    site, count = pathlib.Path(os.environ["PYTHONPATH"].split(":")[-1]), pathlib.Path("count")
    attempt = int(os.environ["DET_TRIAL_RUN_ID"])
    with core.init() as context:
        for step in range(5 if get_cluster_info().latest_checkpoint else 1, 11):
            with count.open("a") as file:
                file.write(".")
            loss = count.stat().st_size if step >= 7 else 0.5
            context.train.report_training_metrics(step, {"loss": loss, "took_s": time.time() % 1})
            if step == 4:
                with context.checkpoint.store_path({"steps_completed": 4}):
                    pass
            if (attempt, step) == (1, 8):
                (site / "foo-1.0.dist-info").rename(site / "foo-2.0.dist-info")
            if (attempt, step) in ((1, 8), (2, 6)):
                os.kill(os.getpid(), signal.SIGKILL)
        context.train.report_validation_metrics(10, {"validation_error": 0.0})
"""


def test_lost_state_and_an_upgrade_are_named_wherever_the_trial_is_read(
    project, run, tmp_path, monkeypatch
):
    (tmp_path / "site/foo-1.0.dist-info").mkdir(parents=True)
    environment = {"environment_variables": [f"PYTHONPATH={tmp_path / 'site'}"]}
    project.write("train.py", FORGETFUL)
    with monkeypatch.context() as local:
        local.delenv("UNDETERRED_URL", raising=False)
        ran = project.run(entrypoint="python3 train.py", max_restarts=2, environment=environment)

    said = [
        "Trial 1, attempt 2, from step 4: exact in 2 repeated points. Changed: foo 1.0 -> 2.0.",
        "Trial 1, attempt 3, from step 4: differs at step 7, where training.loss was 7.0 and is "
        "now 13.0.",
    ]
    for text in (ran.stdout, run("trial describe 1")):
        assert "\n".join(["Resumes: 1 exact, 1 differs.", *said]) in text
    assert "may change too: foo 1.0 -> 2.0." in run("trial logs 1")
    described = json.loads(run("trial describe 1 --json"))
    assert [(r["step"], r["verdict"]) for r in described["resumes"]] == [
        (4, "exact"),
        (4, "differs"),
    ]
    assert [a["outcome"] for a in described["attempts"]] == ["failed", "failed", "completed"]
    assert "foo==1.0" in run("trial packages 1")
    assert "foo==2.0" in run("trial packages 1 --attempt 3")
    assert "it has had 3 attempts" in run("trial packages 1 --attempt 0", status=1)

    trial = client.get_trial(1)
    steps = [*range(1, 9), 5, 6, *range(5, 11)]
    assert trial.series("loss", superseded=True).step.tolist() == steps
    assert trial.attempts[0].machine["ranks"] == 1

    # A fork and an import bring no verdict that is not their own, and lose none.
    client.export_experiments([1], tmp_path / "archive")
    fork = trial.fork(4, activate=False)
    assert fork.resumes == []
    assert said[1] in run(f"trial diff 1 {fork.id}")
    trial.get_experiment().delete()
    (imported,) = client.import_experiments(tmp_path / "archive")
    (again,) = client.get_experiment(imported.id).list_trials()
    assert [str(r).replace(f"Trial {again.id}", "Trial 1") for r in again.resumes] == said


@sqlite_only("The other test covers reading attempts through a server.")
def test_a_later_script_has_its_own_command_and_error(project, run):
    head = "import argparse, undeterred\np = argparse.ArgumentParser()\np.add_argument('--size')\n"
    head += "args = p.parse_args()\n"
    train = project.write("train.py", head + "with undeterred.init() as run: run.log({'a': 1})")
    test = project.write("test.py", head + "with undeterred.init(resume=1): raise KeyError('x')")
    subprocess.run([sys.executable, train, "--size=32"], check=True)
    assert subprocess.run([sys.executable, test, "--size=512"], check=False).returncode == 1

    trial = client.get_trial(1)
    assert trial.provenance["command"]["argv"] == [str(train), "--size=32"]
    assert "arguments" not in trial.provenance
    assert trial.error is None
    assert [one.arguments for one in trial.attempts] == [{"size": "32"}, {"size": "512"}]
    assert "--size=32" in run("trial provenance 1")
    assert "size=512" in run("trial provenance 1 --attempt 2").partition("Arguments")[2]
    first, later = run("trial attempts 1").splitlines()[1:]
    assert "train.py --size=32" in first
    assert all(text in later for text in ("failed", "unchecked", "test.py", "KeyError: 'x'"))

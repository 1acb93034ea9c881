"""A later script leaves a run's past alone, and `resume=True` continues only the same job."""

import argparse
import os
import subprocess
import sys
import textwrap

import pytest
from server_support import Server

import undeterred
from undeterred import client
from undeterred.clearml import Task
from undeterred.errors import InvalidExperimentException, UndeterredError

ARGUMENTS_ONLY = dict.fromkeys(("git", "packages", "console", "resources"), False)


@pytest.fixture(autouse=True)
def _outside_slurm(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def job(hparams=None, late=(), after=None, error=None, resume=True):
    """Run a job that logs one point, and return its trial's id."""
    run = undeterred.init(name="job", hparams=hparams, resume=resume, capture=ARGUMENTS_ONLY)
    for more in late:
        run.log_hparams(more)
    run.log({"loss": 1.0})
    if after:
        run.log_hparams(after)
    run.close(error)
    return run.id


def steps(trial_id):
    return client.get_trial(trial_id).series("loss").step.tolist()


def test_a_later_script_changes_nothing_that_the_first_recorded(tmp_path):
    script = """
        import argparse, os, sys, undeterred
        parser = argparse.ArgumentParser()
        parser.add_argument("--size", type=int)
        size = (args := parser.parse_args()).size
        with undeterred.init(hparams={"size": size}, resume=size > 1 and 1) as run:
            run.log_hparams({f"of_{size}": True})
            if size == 2:
                raise OSError("no test data")
            if size == 3:
                os.kill(os.getpid(), 9)
    """
    for size in (1, 2, 3):
        (path := tmp_path / f"script{size}.py").write_text(textwrap.dedent(script))
        subprocess.run([sys.executable, path, f"--size={size}"], capture_output=True, check=False)
    trial = client.get_trial(1)
    assert (trial.state, trial.error) == (client.TrialState.COMPLETED, None)
    assert trial.hparams == {"size": 1, "of_1": True, "args": {"size": 1}}
    assert trial.provenance["command"]["argv"] == [str(tmp_path / "script1.py"), "--size=1"]
    _, failed, killed = trial.attempts
    assert (failed.hparams, failed.arguments) == ({"size": 2, "of_2": True}, {"size": 2})
    assert failed.error.endswith("OSError: no test data")
    assert (killed.outcome.value, killed.command["argv"][1]) == ("lost", "--size=3")


def test_jobs_are_told_apart_by_their_hyperparameters(caplog):
    jobs = [{"lr": 1, "net": {"depth": 2}}, {"lr": 1, "net": {"depth": 3}}, {"lr": 1}]
    assert [job(hparams) for hparams in jobs * 2] == [1, 2, 3, 1, 2, 3]
    assert [steps(number) for number in (1, 2, 3)] == [[0, 1]] * 3
    assert len(caplog.messages) == 2
    assert "Trial 1 has its name, but differs in: net.depth." in caplog.messages[0]


def test_what_differs_in_every_process_makes_no_other_job():
    kept = [object(), object()]
    first = {"model": kept[0], "nan": float("nan"), "resume": False, "set": {8, 0}, "hf_token": "a"}
    second = {**first, "model": kept[1], "resume": True, "set": {0, 8}, "hf_token": "b"}
    assert job(first) == job(second) == 1


def test_captured_arguments_count_whenever_they_are_parsed():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)

    def parses_first(lr):
        args = parser.parse_args([f"--lr={lr}"])
        return job(), args.lr

    def parses_later(lr):
        with undeterred.init(name="later", resume=True, capture=ARGUMENTS_ONLY) as run:
            run.log({"loss": parser.parse_args([f"--lr={lr}"]).lr})
        return run.id

    assert [parses_first(lr)[0] for lr in (1, 2, 1)] == [1, 2, 1]
    assert [parses_later(lr) for lr in (1, 2, 1)] == [3, 4, 3]
    assert client.get_trial(3).series("loss").value.tolist() == [1, 1]
    assert client.get_trial(4).hparams["args"]["lr"] == 2


def test_hyperparameters_that_come_after_init_move_the_script_to_its_own_run():
    def late(lr, **options):
        return job(late=[{"lr": 0}, {"lr": lr}], after={"lr": lr / 10, "best": 3}, **options)

    assert late(1, error=OSError()) == 1
    assert late(2) == 2
    assert (client.get_trial(1).state, steps(1)) == (client.TrialState.ERROR, [0])
    assert [late(1), late(2), job(late=[{"lr": 1, "more": 1}])] == [1, 2, 3]
    assert client.get_trial(2).hparams == {"lr": 0.2, "best": 3}
    assert steps(2) == [0, 1]


def test_a_script_that_has_used_the_wrong_run_is_stopped():
    job(late=[{"lr": 1}])
    with undeterred.init(name="job", resume=True, capture=False) as run:
        start = run.last_step + 1
        run.log_hparams({"lr": 2})
        with pytest.raises(
            InvalidExperimentException, match="another job than this script, by its lr"
        ):
            run.log({"loss": 2.0}, step=start)
    assert (client.get_trial(1).state, steps(1)) == (client.TrialState.COMPLETED, [0])


def test_a_script_may_record_the_step_that_it_starts_from():
    for expected in (0, 1):
        with undeterred.init(hparams={"lr": 1}, resume=True, capture=False) as run:
            start = 0 if run.last_step is None else run.last_step + 1
            run.log_hparams({"start_step": start, "resumed_from": start or None})
            run.log({"loss": 1}, step=start)
        assert (run.id, start) == (1, expected)
    trial = client.get_trial(1)
    assert (trial.hparams["start_step"], trial.attempts[-1].hparams["start_step"]) == (0, 1)


def test_the_command_line_decides_where_the_hyperparameters_come_last(monkeypatch):
    ids = []
    for lr in (1, 2, 1):
        monkeypatch.setattr(sys, "argv", ["job.py", str(lr)])
        ids.append(job(after={"lr": lr}))
    assert ids == [1, 2, 1]


def test_a_job_fills_in_what_it_was_killed_before_giving():
    undeterred.init(name="job", resume=True, capture=False).close(KeyboardInterrupt())
    assert job(late=[{"lr": 1}], after={"best": 3}) == 1
    assert client.get_trial(1).hparams == {"lr": 1, "best": 3}
    assert [job(late=[{"lr": 2}]), job(late=[{"lr": 1}])] == [2, 1]


def test_another_job_of_the_name_may_run_at_the_same_time():
    with undeterred.init(name="job", hparams={"lr": 1}, resume=True, capture=False):
        assert job({"lr": 2}) == 2
        with pytest.raises(UndeterredError, match="still running"):
            job({"lr": 1})


def test_slurms_job_and_task_decide_before_the_hyperparameters(monkeypatch, caplog):
    def task(array, index, hparams, requeues=0):
        monkeypatch.setenv("SLURM_JOB_ID", str(array + index))
        monkeypatch.setenv("SLURM_ARRAY_JOB_ID", str(array))
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(index))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(requeues))
        return job(hparams)

    assert [task(50, index, {"time": 0}) for index in (0, 1, 0)] == [1, 2, 1]
    assert "differs in: the Slurm job or task." in caplog.text
    assert task(60, 0, {"time": 0}) == 3
    assert task(50, 1, {"time": 9}, requeues=1) == 2
    # One job that loops over rates, and is then requeued.
    assert [task(70, 0, {"lr": lr}) for lr in (1, 2)] == [4, 5]
    assert [task(70, 0, {"lr": lr}, requeues=1) for lr in (1, 2, 3)] == [4, 5, 6]


def test_clearml_continues_the_task_with_the_same_parameters():
    def task(lr):
        task = Task.init("p", "t", continue_last_task=True, auto_resource_monitoring=False)
        task.connect({"lr": lr})
        task.get_logger().report_scalar("loss", "loss", lr, task.get_last_iteration() + 1)
        task.close()
        return task.id

    assert [task(1), task(2), task(1)] == ["1", "2", "1"]
    assert steps(1) == [1, 2]


def test_jobs_are_told_apart_through_a_server(tmp_path, monkeypatch, caplog):
    with Server(tmp_path / "server") as server:
        monkeypatch.setenv("UNDETERRED_URL", server.url)
        monkeypatch.setenv("UNDETERRED_TOKEN", server.token)
        assert [job({"size": 1}, late=[{"lr": lr}]) for lr in (1, 2, 1)] == [1, 2, 1]
        assert job({"size": 2}) == 3
        assert job({"size": 9}, resume=2, error=OSError()) == 2
        assert ["differs in: lr." in caplog.text, "differs in: size." in caplog.text] == [True] * 2
        trial = client.get_trial(2)
        assert (trial.state, trial.hparams) == (client.TrialState.COMPLETED, {"size": 1, "lr": 2})
        assert (steps(1), trial.attempts[-1].hparams) == ([0, 1], {"size": 9})

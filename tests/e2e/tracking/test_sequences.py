"""Runs that follow one another in one process, and runs that are open side by side."""

import code
import os
import pickle
import subprocess
import sys
import textwrap
import threading

import pytest

import undeterred
from undeterred import client

QUIET = {"git": False, "packages": False, "command": False}


def begin(name, **options):
    return undeterred.init(name=name, capture=QUIET, **options)


def states():
    return {trial.get_experiment().name: trial.state.name for trial in client.find_trials()}


def lines(trial_id):
    return [line.split()[-1] for line in client.get_trial(trial_id).logs()]


def script(folder, text, *arguments):
    (folder / "train.py").write_text(f"QUIET = {QUIET}\n" + textwrap.dedent(text))
    command = [sys.executable, "train.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def open_files():
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


def test_each_run_of_a_loop_has_its_own_output_arguments_and_state(tmp_path):
    ended = script(
        tmp_path,
        """
        import argparse, os, undeterred
        parser, runs, files = argparse.ArgumentParser(), [], []
        parser.add_argument("--n", type=int)
        for n in range(5):
            args = parser.parse_args(["--n", str(n)])
            runs.append(undeterred.init(name=str(n), capture={**QUIET, "resources": False}))
            runs[-1].log({"x": n})
            print(f"line{n}")
            files.append(len(os.listdir("/dev/fd")))
        assert len(set(files)) == 1, files
        1 / 0
        """,
    )
    assert "ZeroDivisionError" in ended.stderr
    assert states() == {**dict.fromkeys("0123", "COMPLETED"), "4": "ERROR"}
    for n in range(4):
        assert (lines(n + 1), client.get_trial(n + 1).hparams) == ([f"line{n}"], {"args": {"n": n}})


def test_a_run_that_nothing_holds_or_whose_variable_is_set_again_is_completed():
    def train(name):
        begin(name).log({"x": 1})

    train("dropped")
    run = begin("rebound")
    run = begin("rebound", resume=run.id)
    with begin("last") as run:
        assert states() == {"dropped": "COMPLETED", "rebound": "COMPLETED", "last": "RUNNING"}
    assert len(client.get_trial(2).attempts) == 2


def test_a_run_that_an_object_lets_go_of_has_its_own_output_and_state(tmp_path):
    script(
        tmp_path,
        """
        import undeterred
        class Trainer:
            def start(self, name):
                self.run, self.hook = undeterred.init(name=name, capture=QUIET), self.start
                print(name)
        Trainer().start("cycle")
        trainer = Trainer()
        trainer.start("replaced")
        trainer.start("last")
        raise SystemExit(1)
        """,
    )
    assert states() == {"cycle": "COMPLETED", "replaced": "COMPLETED", "last": "ERROR"}
    assert (lines(1), lines(2)) == (["cycle"], ["replaced"])


def test_a_run_ends_with_the_pools_task_that_began_it(tmp_path):
    ended = script(
        tmp_path,
        """
        import multiprocessing, undeterred
        def train(n):
            run = undeterred.init(name=str(n), capture=QUIET)
            (queue := multiprocessing.SimpleQueue()).put(n)
            run.log({"x": 1 / queue.get()})
        with multiprocessing.get_context("fork").Pool(2) as pool:
            for result in [pool.apply_async(train, [n]) for n in range(3)]:
                result.wait()
        """,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert states() == {"0": "ERROR", "1": "COMPLETED", "2": "COMPLETED"}


def test_runs_side_by_side_stay_open_and_hear_everything():
    first, second = begin("first"), begin("second")
    made = [begin(name) for name in "ab"]
    for fold in "01":
        with begin(fold):
            print(f"fold{fold}")
    assert {name for name, state in states().items() if state == "COMPLETED"} == {"0", "1"}
    for run in (first, second, *made):
        run.close()
        assert lines(run.id) == ["fold0", "fold1"]
    assert (lines(5), lines(6)) == (["fold0"], ["fold1"])


def test_a_run_that_was_left_behind_opens_again_when_it_is_used():
    runs = []
    for name in "abc":
        run = begin(name)
        runs.append(run)
    assert states() == {"a": "COMPLETED", "b": "COMPLETED", "c": "RUNNING"}
    runs[0].log({"x": 1})
    print("again")
    assert states()["a"] == "RUNNING"
    for run in runs:
        run.close(ValueError("late") if run is runs[1] else None)
    assert states() == {"a": "COMPLETED", "b": "ERROR", "c": "COMPLETED"}
    assert (lines(1), client.get_trial(1).series("x").value.tolist()) == (["again"], [1])


def test_each_threads_run_has_its_own_output():
    together = threading.Barrier(2)

    def work(name):
        with begin(name):
            together.wait()
            print(name)
            together.wait()

    with begin("parent"):
        threads = [threading.Thread(target=work, args=[name]) for name in "ab"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    found = {t.get_experiment().name: sorted(lines(t.id)) for t in client.find_trials()}
    assert found == {"parent": ["a", "b"], "a": ["a"], "b": ["b"]}


def test_a_cell_that_raised_fails_its_run_and_another_cells_error_does_not(monkeypatch):
    for name in ("last_value", "last_type", "last_traceback", "last_exc"):
        monkeypatch.setattr(sys, name, None, raising=False)
    notebook = code.InteractiveInterpreter({"begin": begin})
    cells = ["run = begin('a')\n1 / 0", "run = begin('b')", "typo", "run = begin('c')\nrun.close()"]
    for number, cell in enumerate(cells):
        notebook.runsource(cell, f"<cell {number}>", "exec")
    assert states() == {"a": "ERROR", "b": "COMPLETED", "c": "COMPLETED"}


def test_core_contexts_in_a_loop_end_in_turn():
    for step in range(3):
        context = undeterred.core.init()
        context.train.report_training_metrics(step, {"x": step})
    found = [client.get_trial(number).state.name for number in (1, 2, 3)]
    context.close()
    assert found == ["COMPLETED", "COMPLETED", "RUNNING"]


def test_a_loop_that_names_a_new_clearml_task_each_time_gets_one():
    from undeterred.clearml import Task

    for name in "ab":
        task = Task.init(task_name=name, auto_connect_frameworks=False)
        assert Task.init(task_name=name, auto_connect_frameworks=False) is task
    found = states()
    task.close()
    assert found == {"a": "COMPLETED", "b": "RUNNING"}


def test_each_job_of_a_hydra_multirun_has_its_own_log_and_state(tmp_path):
    pytest.importorskip("hydra")
    ended = script(
        tmp_path,
        """
        import hydra, logging, undeterred
        @hydra.main(version_base=None)
        def main(config):
            run = undeterred.init(name=str(config.n), capture=QUIET)
            logging.info(f"job{config.n}")
            run.log({"x": 1 / config.n})
        main()
        """,
        *("--multirun", "+n=1,0,2", "hydra.job.chdir=true"),
    )
    assert ended.returncode == 1
    assert states() == {"1": "COMPLETED", "0": "ERROR", "2": "COMPLETED"}
    assert "ZeroDivisionError" in client.get_trial(2).error
    assert [[w for w in lines(n) if w.startswith("job")] for n in (1, 2, 3)] == [
        ["job1"],
        ["job0"],
        ["job2"],
    ]


def test_copies_of_many_runs_share_journals_and_keep_few_open(home):
    runs = [undeterred.init(capture=False) for _ in range(40)]
    pickled = [pickle.dumps(run) for run in runs]
    for run in runs:
        run.close()
    before = open_files()
    for step in range(5):
        for data in pickled:
            pickle.loads(data).log({"x": step}, step=step)
    assert open_files() - before <= 32
    assert len(list((home / "journals").iterdir())) == 40
    assert {tuple(t.series("x").value) for t in client.find_trials()} == {(0, 1, 2, 3, 4)}


@pytest.mark.parametrize("before", ["", "import undeterred as u; early = u.init(capture=False)"])
def test_a_gevent_script_is_tracked_from_its_greenlets(tmp_path, before):
    pytest.importorskip("gevent")
    ended = script(
        tmp_path,
        f"""
        {before}
        from gevent import monkey, sleep, spawn
        monkey.patch_all()
        import sys, undeterred
        run = spawn(undeterred.init).get()
        spawn(run.log, {{"x": 1}}).join()
        spawn(print, "hello").join()
        if "early" in dir():
            early.close()
            sleep(0.2)  # For its threads to end.
        sys.exit(3)
        """,
    )
    trial = client.get_trial(2 if before else 1)
    assert (ended.returncode, ended.stderr, trial.error) == (3, "", "SystemExit: 3")
    assert (lines(trial.id), trial.series("x").value.tolist()) == (["hello"], [1])

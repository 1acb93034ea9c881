"""What every executor promises. Only `--executor` differs between the runs of each test."""

import json
import os
import signal

import pytest
from support import is_gone, printed, undeterred, wait_until

from undeterred import client
from undeterred.catalog import schema
from undeterred.catalog.store import Store
from undeterred.journal.records import Outcome

ASHA = {
    "hyperparameters": {"metrics_base": {"type": "double", "minval": 0.1, "maxval": 0.9}},
    "searcher": {
        "name": "async_halving",
        "max_trials": 6,
        "num_rungs": 2,
        "divisor": 2,
        "max_length": {"batches": 8},
        "max_concurrent_trials": 1,
    },
    "scheduling_unit": 2,
}
ENDLESS = {
    "hyperparameters": {"training_batch_seconds": 0.02},
    "searcher": {"max_length": {"batches": 10**6}},
    "scheduling_unit": 5,
    "min_checkpoint_period": {"batches": 10},
}


@pytest.fixture(
    params=[
        "local",
        pytest.param("ray", marks=pytest.mark.cluster),
        pytest.param("slurm", marks=pytest.mark.cluster),
    ]
)
def there(request):
    if request.param != "local":
        request.getfixturevalue(f"{request.param}_cluster")
    return ("--executor", request.param)


def attempts(trial_id=1):
    store = Store()
    store.refresh()
    return store.attempts.of_trial(trial_id)


def saved_steps():
    store = Store()
    store.refresh()
    return [checkpoint.step for checkpoint in store.checkpoints.of_trial(1)]


def test_a_script_gets_its_code_and_settings_and_everything_comes_back(project, there, tmp_path):
    project.write("data/words.txt", "naïve")
    project.write(
        "train.py",
        """
        import os, pathlib
        import determined as det

        info = det.get_cluster_info()
        with det.core.init() as context:
            word = pathlib.Path("data/words.txt").read_text()
            print(word, info.trial.hparams["width"], os.environ["COLOUR"])
            context.run.log({"loss": float("inf")}, step=3)
            context.run.log_split("train", [4, 2])
            context.run.log_artifact("vocab", {"a": 1})
            context.train.report_validation_metrics(3, {"validation_error": 0.25})
            print(context.train.get_experiment_best_validation())
            with context.checkpoint.store_path({"steps_completed": 3}) as (folder, _):
                (folder / "weights").write_text("w")
        """,
    )
    project.run(
        *there,
        entrypoint="python3 train.py",
        hyperparameters={"width": 8},
        environment={"environment_variables": ["COLOUR=dark red"]},
    )

    trial = client.get_trial(1)
    assert printed(1) == ["naïve 8 dark red", "0.25"]
    assert trial.series("loss").value.tolist() == [float("inf")]
    assert trial.splits() == {"train": [4, 2]}
    assert trial.artifact("vocab").load() == {"a": 1}
    trial.top_checkpoint().download(str(tmp_path / "best"))
    assert (tmp_path / "best/weights").read_text() == "w"
    assert "numpy" in attempts()[0].packages


def test_a_search_decides_as_it_does_here_and_starts_its_trials_warm(project, there):
    def results(experiment_id):
        trials = client.get_experiment(experiment_id).list_trials()
        return [(t.hparams, t.series("validation_error").step.tolist()) for t in trials]

    project.write(
        "model.py",
        """
        import os
        from undeterred.harness.noop import NoOpTrial
        print(os.getppid())
        """,
    )
    project.run(*there, entrypoint="model:NoOpTrial", **ASHA)
    project.run(**ASHA)

    assert results(1) == results(2)
    assert {steps[-1] for _, steps in results(1)} == {4, 8}
    assert len({printed(trial_id)[0] for trial_id in range(1, 7)}) == 1


def test_a_killed_trial_restarts_from_its_checkpoint_and_a_failing_one_says_why(project, there):
    settings = {"scheduling_unit": 10, "min_checkpoint_period": {"batches": 10}, "max_restarts": 1}
    project.run(*there, hyperparameters={"fail_at_step": 5, "fail_by_kill": True}, **settings)
    assert [attempt.outcome for attempt in attempts()] == [Outcome.FAILED, Outcome.COMPLETED]
    assert attempts()[1].resumed_step == 40
    assert client.get_trial(1).series("loss").step.tolist() == list(range(1, 101))

    failed = project.run(*there, hyperparameters={"fail_at_step": 1}, check=False)
    assert failed.returncode == 1
    assert "RuntimeError: Failing at step 1" in failed.stdout
    assert client.get_trial(2).state is client.TrialState.ERROR


def test_ranks_find_each_other_and_one_that_fails_ends_them_all(project, there):
    project.write(
        "train.py",
        """
        import json, time
        import determined as det

        with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as c:
            everyone = c.distributed.allgather(c.distributed.rank)
            print(json.dumps([everyone, sum(det.get_cluster_info().container_slot_counts)]))
            c.distributed.allgather(None)
            if c.distributed.rank == 1:
                raise ValueError("only the second")
            time.sleep(1000)
        """,
    )
    result = project.run(
        *there,
        entrypoint="python3 -m determined.launch.torch_distributed python3 train.py",
        resources={"slots_per_trial": 2},
        check=False,
    )

    assert result.returncode == 1
    said = {
        row.rank: json.loads(row.text) for row in Store().results.logs(1) if row.stream == "stdout"
    }
    assert said == {0: [[0, 1], 2], 1: [[0, 1], 2]}
    assert "ValueError: only the second" in attempts()[0].error


def test_pausing_losing_the_supervisor_and_killing_end_its_processes(project, there):
    def latest_processes(count):
        return wait_until(lambda: len(found := attempts()) == count and found[-1].processes, 120)

    supervisor = project.start(*there, **ENDLESS)
    latest_processes(1)
    wait_until(saved_steps)
    supervisor.send_signal(signal.SIGINT)
    assert supervisor.wait(60) == 1
    paused_at = saved_steps()[-1]
    assert client.get_trial(1).series("loss").step[-1] == paused_at

    supervisor = project.start_command("resume", 1)
    (process,) = latest_processes(2)
    wait_until(lambda: saved_steps()[-1] > paused_at)
    supervisor.kill()
    wait_until(lambda: is_gone(process.pid), 120)

    supervisor = project.start_command("resume", 1)
    (process,) = latest_processes(3)
    undeterred("experiment", "kill", 1)
    supervisor.wait(60)
    wait_until(lambda: is_gone(process.pid))

    assert [a.outcome for a in attempts()] == [Outcome.PREEMPTED, Outcome.LOST, Outcome.KILLED]
    assert attempts()[1].resumed_step == paused_at
    trial = Store().catalog.trial(1)
    assert (trial.state.value, trial.restarts) == ("CANCELED", 0)
    steps = client.get_trial(1).series("loss").step.tolist()
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.parametrize("slots", [1, 2])
def test_trials_run_side_by_side_as_far_as_the_slots_allow(project, there, slots):
    project.write(
        "train.py",
        f"""
        import time
        import determined as det

        with det.core.init() as context:
            context.train.report_validation_metrics(1, {{"validation_error": 1.0}})
            while {slots} == 2 and not context.preempt.should_preempt():
                time.sleep(0.05)
        """,
    )
    supervisor = project.start(
        *there,
        *("--slots", slots),
        entrypoint="python3 train.py",
        searcher={"name": "random", "max_trials": 2},
    )
    if slots == 2:
        wait_until(lambda: all(a and a[0].processes for a in map(attempts, (1, 2))), 120)
        undeterred("experiment", "cancel", 1)
    supervisor.wait(120)

    (first,), (second,) = attempts(1), attempts(2)
    assert (second.started < first.ended) == (slots == 2)


def test_a_script_is_stopped_unasked_and_one_that_finished_is_not_run_again(project, there):
    project.write(
        "train.py",
        """
        import signal, sys, time, undeterred

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("terminated") or 143))
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        with undeterred.core.init() as context:
            trial = context.info.trial.trial_id
            error = {"validation_error": {1: 2, 2: 3, 3: 1}[trial]}
            for step in (1, 2) if trial == 2 else (1, 4):
                context.train.report_validation_metrics(step, {**error, "batches": step})
            while trial > 1:
                time.sleep(0.05)
        """,
    )
    searcher = {**ASHA["searcher"], "max_trials": 3, "divisor": 4, "max_length": {"batches": 4}}
    supervisor = project.start(*there, entrypoint="python3 train.py", searcher=searcher)
    store = Store()
    wait_until(lambda: store.catalog.experiments() and len(store.catalog.trials(1)) == 3, 150)
    wait_until(lambda: store.catalog.trial(3).stop_step)
    (process,) = wait_until(lambda: attempts(3)[0].processes)
    with store.database.writing():  # So that it is not suspended with the write lock.
        supervisor.send_signal(signal.SIGSTOP)
    os.kill(process.pid, signal.SIGUSR1)

    def exits():
        store.refresh()
        with store.database.reading() as connection:
            return connection.execute(schema.attempts.select().filter_by(trial_id=3)).one().exits

    wait_until(exits)
    supervisor.kill()
    supervisor.wait()
    trials = client.get_experiment(1).list_trials()
    assert [(trial.state.name, len(attempts(trial.id))) for trial in trials] == [
        ("COMPLETED", 1)
    ] * 3
    assert [printed(trial.id) for trial in trials] == [[], ["terminated"], []]


def test_secrets_reach_a_trial_and_are_left_nowhere_but_in_their_own_file(project, there):
    mark = "Ex3planted"
    project.write(
        "train.py",
        """
        import os
        import determined as det

        given = det.get_cluster_info().trial.hparams["hf_token"] + " " + os.environ["API_KEY"]
        print(given, os.environ.get("SETUP_TOKEN"))
        print(given[::-1])
        with det.core.init() as context:
            context.train.report_validation_metrics(1, {"validation_error": 0.25})
        """,
    )
    project.run(
        *there,
        entrypoint="python3 train.py",
        hyperparameters={"hf_token": f"{mark}-1x"},
        environment={"environment_variables": [f"API_KEY={mark}-2x"]},
        slurm={"setup": [f"export SETUP_TOKEN={mark}-3x"]},
    )
    of_setup = "********" if "slurm" in there else None
    assert printed(1) == [f"******** ******** {of_setup}", f"{mark}-1x {mark}-2x"[::-1]]
    files = (path for path in Store().home.root.parent.rglob("*") if path.is_file())
    holders = [path for path in files if mark.encode() in path.read_bytes()]
    assert [path.parent.name for path in holders if path.suffix != ".yaml"] == ["secrets"]

import json
import random
import time

import psutil
import pytest
from support import is_gone, printed, undeterred, wait_until

from undeterred import client
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store

COMPLETED = client.TrialState.COMPLETED
BASE = {"metrics_base": {"type": "double", "minval": 0.5, "maxval": 0.99}}
ASHA = {
    "name": "async_halving",
    "max_length": None,
    "time_metric": "batches",
    "max_time": 90,
    "num_rungs": 3,
    "divisor": 3,
    "max_trials": 9,
}


def outcome(experiment_id):
    """Each trial's hyperparameters and validation curve."""
    return [
        (trial.hparams, [(r.steps_completed, r.metrics) for r in trial.iter_metrics("validation")])
        for trial in client.get_experiment(experiment_id).list_trials()
    ]


def test_each_point_of_a_grid_runs_once_in_a_process_of_its_own(project):
    project.write(
        "point.py",
        """
        import json, os, sys, numpy
        import determined as det

        hparams = det.get_cluster_info().trial.hparams
        with det.core.init() as context:
            error = hparams["a"] * hparams["b"]
            context.train.report_validation_metrics(1, {"validation_error": error})
        print(json.dumps([os.getpid(), numpy.random.rand(), sys.argv]))
        """,
    )
    grid = {
        "a": {"type": "int", "minval": 1, "maxval": 3, "count": 3},
        "b": {"type": "categorical", "vals": [10, -10]},
    }
    result = project.run(
        "--slots",
        3,
        entrypoint="python3 point.py 'an argument'",
        searcher={"name": "grid"},
        hyperparameters=grid,
    )
    trials = client.get_experiment(1).list_trials()
    assert sorted((t.hparams["a"], t.hparams["b"]) for t in trials) == [
        (a, b) for a in (1, 2, 3) for b in (-10, 10)
    ]
    pids, draws, arguments = zip(*(json.loads(*printed(t.id)) for t in trials), strict=True)
    assert len(set(pids)) == len(set(draws)) == 6
    assert arguments[0] == ["point.py", "an argument"]
    ranking = result.stdout[result.stdout.index("Best validation_error") :].splitlines()
    assert [row.split()[3] for row in ranking[1:7]] == ["-30", "-20", "-10", "10", "20", "30"]


@pytest.mark.parametrize(
    "entrypoint, first_line, is_forked",
    [
        ("python3 script.py", "", True),
        ("python -u -m script", "", True),
        ("python3 script.py && true", "", False),
        ("python3 script.py", "import os; os.environ['OMP_NUM_THREADS'] = '1'", False),
    ],
)
def test_a_plain_script_starts_warm_unless_something_forbids_it(
    project, entrypoint, first_line, is_forked
):
    project.write(
        "script.py",
        f"pass; {first_line}\nimport sys\nprint(__name__, 'numpy' in sys.modules)\n1 / 0",
    )
    stderr = project.run(entrypoint=entrypoint, check=False).stderr
    assert printed(1) == [f"__main__ {is_forked}"]
    frames = [line for line in stderr.splitlines() if line.startswith("  File")]
    assert [frame.rpartition("/")[2] for frame in frames][-1] == 'script.py", line 4, in <module>'
    assert "_child.py" not in stderr


def test_asha_stops_trials_at_their_rungs_and_a_seed_reproduces_it(project):
    for _ in range(2):
        project.run(searcher={**ASHA, "max_concurrent_trials": 1}, hyperparameters=BASE)
    assert outcome(1) == outcome(2)

    rungs = {10: [], 30: []}
    for hparams, curve in outcome(1):
        expected = []
        for workloads, step in enumerate((10, 30, 90), start=1):
            expected.append(step)
            if step in rungs:
                rungs[step].append(error := hparams["metrics_base"] ** workloads)
                if sum(other < error for other in rungs[step]) >= max(len(rungs[step]) // 3, 1):
                    break
        assert [step for step, _ in curve] == expected
    trials = client.get_experiment(1).list_trials()
    assert [trial.state for trial in trials] == [COMPLETED] * 9
    assert 1 < len(rungs[30]) < 9
    for trial, (_, curve) in zip(trials, outcome(1), strict=True):
        assert trial.select_checkpoint(latest=True).metadata["steps_completed"] == curve[-1][0]


@pytest.mark.parametrize("unit, length, last", [("records", 720, 90), ("epochs", 9, 45)])
def test_asha_in_its_older_form(project, unit, length, last):
    older = {**ASHA, "time_metric": None, "max_time": None, "max_length": {unit: length}}
    older = {key: value for key, value in older.items() if value is not None}
    project.run(
        searcher=older, hyperparameters={**BASE, "global_batch_size": 8}, records_per_epoch=40
    )
    assert {curve[-1][0] for _, curve in outcome(1)} >= {last // 9, last}


def test_a_search_killed_at_random_points_ends_like_an_unbroken_one(project):
    settings = {
        "searcher": {**ASHA, "max_trials": 40, "max_concurrent_trials": 1},
        "hyperparameters": {**BASE, "training_batch_seconds": 0.001},
    }
    project.run(**settings)
    chance, store = random.Random(0), Store()
    supervisor = project.start(**settings)
    for started in (3, 9, 15, 22, 31):
        wait_until(
            lambda n=started: (
                store.catalog.experiments()[-1].id == 2
                and store.catalog.experiment(2).trial_count >= n
            )
        )
        time.sleep(chance.uniform(0, 0.08))
        family = psutil.Process(supervisor.pid).children(recursive=True)
        supervisor.kill()
        supervisor.wait()
        wait_until(lambda family=family: all(is_gone(process.pid) for process in family))
        states = {trial.state for trial in client.get_experiment(2).list_trials()}
        assert client.TrialState.RUNNING not in states
        supervisor = project.start_command("resume", 2)
    assert supervisor.wait() == 0

    assert outcome(2) == outcome(1)
    trials = client.get_experiment(2).list_trials()
    assert [(trial.state, trial.restarts) for trial in trials] == [(COMPLETED, 0)] * 40
    assert all(trial.list_checkpoints() for trial in trials)
    told = [
        [(e.trial_number, e.step, e.exit) for e in Supervision(store, n).search_events()]
        for n in (1, 2)
    ]
    assert told[0] == told[1]


def test_bad_trials_lose_and_the_search_goes_on(project):
    project.write(
        "moody.py",
        """
        import determined as det

        trial = det.get_cluster_info().trial
        with det.core.init() as context:
            if trial.trial_id == 3:
                raise det.InvalidHP("no good")
            if trial.trial_id == 4:
                raise RuntimeError("crashed")
            metrics = {1: {"validation_error": float("nan")}, 2: {}}.get(
                trial.trial_id, {"validation_error": -trial.trial_id}
            )
            for step in range(10, 10**6, 10):
                context.train.report_validation_metrics(step, {**metrics, "batches": step})
                if context.preempt.should_preempt():
                    break
        """,
    )
    searcher = {**ASHA, "max_trials": 5, "max_concurrent_trials": 1}
    project.run(entrypoint="python3 moody.py", searcher=searcher)
    states = [trial.state.name for trial in client.get_experiment(1).list_trials()]
    assert states == ["COMPLETED"] * 3 + ["ERROR"] + ["COMPLETED"] * 2
    assert [len(curve) for _, curve in outcome(1)] == [1, 1, 0, 0, 9, 9]


def test_a_validation_that_is_reported_in_two_calls_is_judged_whole(project):
    project.write(
        "halves.py",
        """
        import determined as det

        with det.core.init() as context:
            for step in range(10, 1000, 10):
                context.train.report_validation_metrics(step, {"batches": step})
                if step == 10:
                    # The supervisor answers once it has seen this half alone.
                    context.train.get_experiment_best_validation()
                context.train.report_validation_metrics(step, {"validation_error": 1})
                if context.preempt.should_preempt():
                    break
        """,
    )
    project.run(entrypoint="python3 halves.py", searcher={**ASHA, "max_trials": 1})
    assert outcome(1)[0][1][-1] == (90, {"batches": 90, "validation_error": 1})


def test_hundreds_of_trials_can_start_at_once(project):
    searcher = {"name": "random", "max_trials": 200, "max_concurrent_trials": 0}
    no_slots = {"slots_per_trial": 0}
    result = project.run(entrypoint="true", searcher=searcher, resources=no_slots, check=False)
    assert "They logged no series." in result.stderr
    assert Supervision(Store(), 1).count_trials() == {"COMPLETED": 200}


def test_a_users_own_searcher_runs_and_its_errors_show_its_traceback(project):
    project.write(
        "halver.py",
        """
        from undeterred import search

        class Halver(search.Searcher):
            def start(self):
                return [search.Create(0, {"metrics_base": 0.8})]

            def on_validation(self, event):
                self.error = event.metrics["validation_error"]
                return []

            def on_exit(self, event):
                1 / (2 - event.trial)
                return [search.Create(event.trial + 1, {"metrics_base": self.error / 2})]
        """,
    )
    result = project.run(searcher={"name": "custom", "class": "halver:Halver"}, check=False)
    assert [hparams["metrics_base"] for hparams, _ in outcome(1)] == [0.8, 0.4, 0.2]
    assert client.get_experiment(1).state is client.ExperimentState.ERROR
    assert 'halver.py", line 12, in on_exit' in result.stderr
    assert "/undeterred/" not in result.stderr


def test_a_warm_start_loads_its_source_and_counts_from_zero(project):
    project.run(scheduling_unit=50)
    source = client.get_trial(1).top_checkpoint()
    failing = {"fail_at_step": 3}
    project.run(searcher={"source_trial_id": 1}, hyperparameters=failing, max_restarts=1)
    trial = client.get_trial(2)
    assert trial.series("loss").step.tolist() == list(range(1, 101))
    assert (trial.series("loss").value[0], trial.restarts) == (0.9**3, 1)

    undeterred(
        "experiment",
        "set",
        "gc-policy",
        1,
        "--save-trial-best",
        0,
        "--save-trial-latest",
        0,
        "--save-experiment-best",
        0,
        "--yes",
    )
    assert [checkpoint.uuid for checkpoint in client.get_trial(1).list_checkpoints()] == [
        source.uuid
    ]
    assert "no trial 9" in project.run(searcher={"source_trial_id": 9}, check=False).stderr


def test_retention_keeps_the_disk_from_filling_as_training_goes(project, home):
    project.write(
        "saver.py",
        """
        import os, time
        import determined as det

        with det.core.init() as context:
            for step, error in enumerate([5, 1, 4, 3, 2]):
                context.train.report_validation_metrics(step, {"validation_error": error})
                with context.checkpoint.store_path({"steps_completed": step}) as (path, _):
                    pass
            while len(os.listdir(path.parent)) > 2:
                time.sleep(0.02)
        """,
    )
    project.run(entrypoint="python3 saver.py", checkpoint_storage={"save_trial_latest": 1})
    kept = client.get_trial(1).list_checkpoints()
    assert [checkpoint.metadata["steps_completed"] for checkpoint in kept] == [1, 4]


def test_check_previews_the_plan(project):
    adaptive = {**ASHA, "name": "adaptive_asha", "max_time": 900, "max_trials": 10}
    del adaptive["num_rungs"]
    rows = undeterred("check", project.config(searcher=adaptive)).stdout.splitlines()[-3:]
    assert [row.split() for row in rows] == [["5", "100"], ["3", "300"], ["2", "900"]]

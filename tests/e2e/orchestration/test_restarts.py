import pytest
from support import undeterred

from undeterred import client

EVERY_TEN = {"scheduling_unit": 10, "min_checkpoint_period": {"batches": 20}}
UNBROKEN = [0.9 ** (1 + batch // 10) for batch in range(100)]


@pytest.mark.parametrize("by_kill", [False, True])
def test_a_crashed_trial_restarts_from_its_latest_checkpoint(project, by_kill):
    failure = {"fail_at_step": 6, "failing_attempts": 2, "fail_by_kill": by_kill}
    result = project.run(hyperparameters=failure, max_restarts=2, **EVERY_TEN)
    trial = client.get_trial(1)
    assert (trial.state, trial.restarts) == (client.TrialState.COMPLETED, 2)
    assert trial.series("loss").step.tolist() == list(range(1, 101))
    assert trial.series("loss").value.tolist() == UNBROKEN
    assert [r.trial_run_id for r in trial.iter_metrics("training")] == [1] * 4 + [3] * 6
    assert "Restart 2 of 2" in result.stdout
    assert ("killed by SIGKILL" if by_kill else "RuntimeError: Failing") in "".join(
        trial.iter_logs()
    )


def test_after_max_restarts_the_experiment_fails(project):
    failure = {"fail_at_step": 1, "failing_attempts": 99}
    result = project.run(hyperparameters=failure, max_restarts=1, check=False)
    assert result.returncode == 1
    assert "Failing at step 1" in result.stderr
    assert client.get_experiment(1).state is client.ExperimentState.ERROR
    assert "".join(client.get_trial(1).iter_logs()).count("RuntimeError: Failing") == 2
    assert "already ended, as ERROR" in undeterred("resume", 1, check=False).stderr


def test_an_error_in_user_code_shows_the_users_traceback(project):
    project.write(
        "mine.py",
        """
        from undeterred.harness import noop

        def divide():
            return 1 / 0

        class Trial(noop.NoOpTrial):
            def __init__(self, context):
                divide()
        """,
    )
    shown = project.run(entrypoint="mine:Trial", check=False).stderr
    frames = [line for line in shown.splitlines() if line.startswith("  File")]
    assert [frame.rpartition("/")[2] for frame in frames] == [
        'mine.py", line 8, in __init__',
        'mine.py", line 4, in divide',
    ]
    assert shown.rstrip().endswith("ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    "entrypoint, complaint",
    [
        ("mien:Trial", "there is no module mien"),
        ("mine:Trail", "mine has no Trail. It defines Trial."),
        ("mine:Trial", "is not a trial class"),
    ],
)
def test_a_wrong_entrypoint_shows_no_traceback_and_is_not_retried(project, entrypoint, complaint):
    project.write("mine.py", "class Trial: ...")
    result = project.run(entrypoint=entrypoint, max_restarts=5, check=False)
    assert (result.returncode, client.get_trial(1).restarts) == (1, 0)
    assert complaint in result.stderr
    assert "Traceback" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "source, shown", [("import absent_package", "absent_package"), ("def broken(:", "SyntaxError")]
)
def test_code_that_cannot_be_imported_is_shown_with_its_line(project, source, shown):
    project.write("mine.py", f"x = 1\n{source}\n")
    stderr = project.run(entrypoint="mine:Trial", check=False).stderr
    assert 'mine.py", line 2' in stderr
    assert shown in stderr
    assert "/undeterred/" not in stderr


def test_a_stop_request_holds_through_a_crash_after_its_checkpoint(project):
    project.write(
        "mine.py",
        """
        import os
        from undeterred.harness import noop

        class Controller(noop.NoOpController):
            def terminate(self):
                if os.environ["DET_TRIAL_RUN_ID"] == "1":
                    os._exit(3)

        class Trial(noop.NoOpTrial):
            trial_controller_class = Controller
        """,
    )
    stopping = {"request_stop": True}
    project.run(entrypoint="mine:Trial", hyperparameters=stopping, max_restarts=1, **EVERY_TEN)
    trial = client.get_trial(1)
    assert (trial.restarts, len(trial.series("loss"))) == (1, 10)

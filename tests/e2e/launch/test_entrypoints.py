"""Commands as entrypoints: their folder, their variables and the startup hook."""

import os
import sys

import pytest

from undeterred import client


def log(**filters):
    return [line.partition(" || ")[2].rstrip("\n") for line in client.get_trial(1).logs(**filters)]


def test_a_string_goes_through_the_shell_in_a_copy_of_the_code(project):
    project.write("note.txt", "original\n")
    project.run(entrypoint="cat note.txt && echo trial $DET_TRIAL_ID | tee note.txt")
    assert log() == ["original", "trial 1"]
    assert (project.folder / "note.txt").read_text() == "original\n"


def test_a_list_is_not_expanded(project):
    project.run(entrypoint=["echo", "$HOME; two words"])
    assert log() == ["$HOME; two words"]


def test_python3_is_our_environment_whatever_the_path(project):
    program = "import sys, determined; print(sys.prefix)"
    project.run(entrypoint=["python3", "-c", program], env={**os.environ, "PATH": os.defpath})
    assert log() == [sys.prefix]


@pytest.mark.parametrize(
    ("entrypoint", "error"),
    [
        ("echo no data >&2; exit 3", "The process exited with status 3.\nno data"),
        (["no-such-program"], "Cannot run no-such-program"),
    ],
)
def test_a_command_that_fails_fails_the_run(project, entrypoint, error):
    assert project.run(entrypoint=entrypoint, check=False).returncode == 1
    assert error in client.get_trial(1).error


def test_configured_variables_are_set_in_order_and_may_use_others(project):
    variables = ["A=x=y", "B=$A ${OUTER}", "OUTER=new:$OUTER", "C=$$A costs 5$ or $NOT_SET"]
    project.run(
        entrypoint='printf "%s\\n" "$A" "$B" "$OUTER" "$C"',
        environment={"environment_variables": variables},
        env={**os.environ, "OUTER": "old"},
    )
    assert log() == ["x=y", "x=y old", "new:old", "$A costs 5$ or $NOT_SET"]


def test_the_hook_is_sourced_before_every_start(project, tmp_path, monkeypatch):
    # Outside the trial's folder, which is new in each attempt.
    monkeypatch.setenv("TALLY", str(tmp_path / "starts"))
    project.write(
        "startup-hook.sh",
        """
        run=first  # Names of the hook's own do not disturb what follows.
        echo started >> "$TALLY"
        export STARTS=$(grep -c . "$TALLY")
        """,
    )
    project.run(entrypoint="echo start $STARTS; test $STARTS = 2", max_restarts=1)
    assert log(stdtypes=["stdout"]) == ["start 1", "start 2"]


def test_a_failing_hook_fails_the_run_and_is_shown(project):
    project.write("startup-hook.sh", "echo fetching\ncat missing.tar\necho unreached\n")
    result = project.run(entrypoint="echo unreached", check=False)
    output = result.stdout + result.stderr
    assert result.returncode == 1 and "unreached" not in "".join(log())
    assert "fetching" in output and "missing.tar" in output
    assert "missing.tar" in client.get_trial(1).error


def test_the_hook_runs_once_for_a_class_on_two_slots(project):
    project.write("startup-hook.sh", "echo hooked\nexport GREETING=hello\n")
    project.write(
        "model_def.py",
        """
        import os
        from undeterred.harness.noop import NoOpTrial

        class Trial(NoOpTrial):
            def __init__(self, context):
                super().__init__(context)
                print(os.environ["GREETING"], "from", context.distributed.rank)
        """,
    )
    project.run(entrypoint="model_def:Trial", resources={"slots_per_trial": 2})
    assert log().count("hooked") == 1
    for rank in (0, 1):
        assert log(rank_ids=[rank], search_text="hello") == [f"hello from {rank}"]

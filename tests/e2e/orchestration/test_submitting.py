import json
import os
import pty
import subprocess
import zipfile

import pytest
from support import COMMAND, undeterred

from undeterred import client
from undeterred.config import load_config
from undeterred.orchestration.host.machine import Machine
from undeterred.orchestration.submitting import preflight

CPU_ONLY = Machine(gpus=[], cores=4)
TWO_GPUS = Machine(gpus=["GPU-a", "GPU-b"], cores=4)


def findings(project, machine=CPU_ONLY, slots=None, **settings):
    return preflight.inspect(
        load_config(project.config(**settings)), project.folder, slots, machine
    )


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"entrypoint": None}, "entrypoint is needed"),
        ({"searcher": {"max_length": None}}, "needs searcher.max_length with a unit"),
        ({"searcher": {"max_length": 5}}, "needs searcher.max_length with a unit"),
        ({"checkpoint_storage": {"type": "gcs", "bucket": "gs://b"}}, "by its name alone"),
        ({"entrypoint": "python3 -m determined.launch.deepspeed --trial m:T"}, "DeepSpeedTrial"),
        ({"resources": {"slots_per_trial": 3}, "machine": TWO_GPUS}, "only 2 GPUs are visible"),
        ({"resources": {"slots_per_trial": 3}, "slots": 2}, "more than --slots 2"),
    ],
)
def test_what_cannot_run_is_refused_with_its_place(project, settings, complaint):
    (refusal,) = findings(project, **settings).refusals
    assert complaint in refusal
    assert ".yaml" in refusal.partition(": ")[0]


@pytest.mark.parametrize(
    "settings, warning",
    [
        ({"resources": {"slots_per_trial": 5}}, "the 4 CPU cores are shared"),
        ({"log_policies": [{"pattern": "x", "action": "exclude_node"}]}, "exclude_node is ignored"),
        ({"integrations": {"webhooks": {}}}, "integrations is ignored"),
        ({"entrypoint": "python3 -m determined.launch.horovod --trial m:T"}, "Horovod is not used"),
        ({"entrypoint": "python3 a.py", "scheduling_unit": 5}, "only if the script reads them"),
    ],
)
def test_what_is_not_carried_out_is_warned_of_by_name(project, settings, warning):
    found = findings(project, **settings)
    assert (found.refusals, len(found.warnings)) == ([], 1)
    assert warning in found.warnings[0]


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["--config", "max_restart=1"], "did you mean max_restarts?"),
        (["--config", "searcher.max_length=null"], "needs searcher.max_length"),
        (
            ["--config", "checkpoint_storage={type: shared_fs, host_path: /dev/null/x}"],
            "Cannot write",
        ),
        (["--executor", "pbs"], "no executor pbs. Choose one of local, ray, slurm"),
        (["--slots", "0"], "--slots"),
        (["--frobnicate"], "--frobnicate"),
    ],
)
def test_a_mistake_shows_no_traceback_and_creates_nothing(project, arguments, complaint):
    result = project.run(*arguments, check=False)
    assert result.returncode != 0
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr
    assert client.list_experiments() == []


def test_check_prints_the_resolved_config_and_warns_apart_from_it(project, home):
    config = project.write(
        "const.yaml",
        """
        entrypoint: m:T
        environment: {image: some/image}
        hyperparameters: {lr: 5e-4}
        searcher: {name: single, metric: loss, max_length: {epochs: 2}}
        """,
    )
    lines = ("import os", "import model_hub", "data = '/tmp/data'", "x = '/run/determined/workdir'")
    project.write("m.py", "\n".join(lines))
    result = undeterred("check", config, "--json", "--config", "max_restarts=1")
    resolved = json.loads(result.stdout)
    assert (resolved["hyperparameters"]["lr"]["val"], resolved["max_restarts"]) == (0.0005, 1)
    assert all(
        text in result.stderr for text in ("environment.image", "m.py:2", "m.py:3", "m.py:4")
    )
    assert "2 epochs" in undeterred("check", config).stdout
    assert not home.exists()


def test_a_trial_runs_in_its_own_copy_of_the_code_which_is_kept(project, home, tmp_path):
    project.write("a folder/note.txt", "submitted")
    project.write(
        "mine.py",
        """
        import gzip, pathlib, tempfile, zipfile
        import determined
        from undeterred.harness import noop

        note = pathlib.Path("a folder/note.txt")
        print("read", note.read_text(), "and", determined.get_cluster_info().trial.hparams)
        note.write_text("changed")
        print("scratch", tempfile.gettempdir())
        never_closed = open("plain.txt", "w"), gzip.open("packed.gz", "wt")
        for file in never_closed:
            file.write("buffered")
        archive = zipfile.ZipFile("archive.zip", "w")
        archive.writestr("inside", "zipped")
        Trial = noop.NoOpTrial
        """,
    )
    storage = {"type": "shared_fs", "host_path": str(tmp_path), "storage_path": "kept"}
    hparams = {"group": {"n": {"type": "int", "minval": 7, "maxval": 8}}}
    project.run(entrypoint="mine:Trial", checkpoint_storage=storage, hyperparameters=hparams)

    trial, work = client.get_trial(1), home / "trials/1/work"
    read, scratch = (line.rstrip() for line in trial.iter_logs(stdtypes=["stdout"]))
    assert trial.hparams["group"]["n"] in (7, 8)
    assert read.endswith(f"read submitted and {trial.hparams}")
    assert not os.path.lexists(scratch.split()[-1])
    assert (project.folder / "a folder/note.txt").read_text() == "submitted"
    assert (work / "a folder/note.txt").read_text() == "changed"
    assert zipfile.Path(work / "archive.zip", "inside").read_text() == "zipped"
    assert (work / "plain.txt").read_text() == "buffered"
    assert subprocess.check_output(["gzip", "-dc", work / "packed.gz"]) == b"buffered"
    assert [path.name for path in (tmp_path / "kept").iterdir()] == [trial.top_checkpoint().uuid]


def test_a_users_module_wins_over_one_that_the_fork_server_has_loaded(project):
    project.write("tensorboard.py", "MINE = True")
    project.write("mine.py", "from tensorboard import MINE\nfrom undeterred.harness.noop import *")
    project.run(entrypoint="mine:NoOpTrial")
    assert client.get_trial(1).state is client.TrialState.COMPLETED


def test_a_long_tmpdir_is_no_obstacle(project, tmp_path):
    (long := tmp_path / ("x" * 100)).mkdir()
    assert "Validated at step 100" in project.run(env={**os.environ, "TMPDIR": str(long)}).stdout


def test_a_terminal_gets_a_live_table(project):
    config = project.config(hyperparameters={"training_batch_seconds": 0.015}, scheduling_unit=10)
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [*COMMAND, "run", config, project.folder], stdout=theirs, env=environment
    )
    os.close(theirs)
    shown = b""
    try:
        while block := os.read(ours, 4096):
            shown += block
    except OSError:  # How Linux ends a terminal's output.
        pass
    os.close(ours)
    assert process.wait() == 0
    assert b"Best validation_error" in shown
    assert b"Experiment 1 completed." in shown

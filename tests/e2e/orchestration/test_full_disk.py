"""A real, small file system, mounted in a namespace so that it takes no privileges."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

IN_NAMESPACE = ["unshare", "--map-root-user", "--mount"]

TRIAL = """
import os, pathlib
from undeterred.harness import noop

def fill():
    with pathlib.Path(os.environ["UNDETERRED_HOME"], "ballast").open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(4096))
        except OSError:
            pass

class Controller(noop.NoOpController):
    def train_for_step(self, step_id, num_batches):
        self.fill_during("training")
        print("x" * 5000)
        return super().train_for_step(step_id, num_batches)

    def save(self, path):
        self.fill_during("saving")
        super().save(path)

    def fill_during(self, moment):
        is_first = os.environ["DET_TRIAL_RUN_ID"] == "1"
        if is_first and self.steps == 6 and moment == self.env.hparams["moment"]:
            fill()

class Trial(noop.NoOpTrial):
    trial_controller_class = Controller
"""

SCENARIO = """
import json, os, pathlib, subprocess, sys
from support import undeterred
from undeterred import client

home = pathlib.Path(os.environ["UNDETERRED_HOME"])
home.mkdir()
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", home], check=True)
failed = undeterred("run", *sys.argv[1:], check=False)
listing = undeterred("experiment", "list", check=False)
(home / "ballast").unlink()
trial = client.get_trial(1)
kept = [c.download(home.with_name(c.uuid)) for c in trial.list_checkpoints()]
before = {"state": trial.state.name, "checkpoints": len(kept), "points": len(trial.series("loss"))}
undeterred("resume", 1)
trial.reload()
print(json.dumps({
    "status": failed.returncode, "shown": failed.stdout + failed.stderr, "listing": listing.stderr,
    "before": before, "loss": trial.series("loss").value.tolist(), "restarts": trial.restarts,
    "folders": len(os.listdir(home / "checkpoints")),
}))
"""


def can_mount():
    try:
        return subprocess.run([*IN_NAMESPACE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@pytest.mark.skipif(not can_mount(), reason="needs Linux user namespaces")
@pytest.mark.parametrize("moment", ["training", "saving"])
def test_a_full_disk_fails_clearly_and_damages_nothing(project, moment):
    project.write("filling.py", TRIAL)
    config = project.config(
        entrypoint="filling:Trial",
        hyperparameters={"moment": moment},
        scheduling_unit=10,
        min_checkpoint_period={"batches": 20},
        max_restarts=5,
    )
    command = [*IN_NAMESPACE, sys.executable, "-c", SCENARIO, config, project.folder]
    seen = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))

    assert seen["status"] == 1
    assert "is full" in seen["shown"]
    assert "undeterred resume 1" in seen["shown"]
    assert "Traceback" not in seen["shown"] + seen["listing"]
    assert seen["before"]["state"] == "PAUSED"
    assert seen["before"]["checkpoints"] == (3 if moment == "training" else 2)
    assert seen["before"]["points"] >= 60
    assert seen["loss"] == [0.9 ** (1 + batch // 10) for batch in range(100)]
    assert (seen["restarts"], seen["folders"]) == (0, 5)


CLOSING = """
import os, pathlib, subprocess, sys
import undeterred
from undeterred import client, errors

home = pathlib.Path(os.environ["UNDETERRED_HOME"])
if sys.argv[1:] == ["script"]:
    opened = OPEN
    getattr(opened, "run", opened).log({"x": 1.0})
    room = os.statvfs(home)
    (home / "ballast").write_bytes(bytes(room.f_bavail * room.f_bsize))
    try:
        opened.close()
    except errors.StorageError as error:
        print(error, file=sys.stderr)
else:
    home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", home], check=True)
    subprocess.run([sys.executable, __file__, "script"], check=True)
    (home / "ballast").unlink()
    print(client.get_trial(1).state.name)
"""


@pytest.mark.skipif(not can_mount(), reason="needs Linux user namespaces")
@pytest.mark.parametrize("opening", ["undeterred.init(capture=False)", "undeterred.core.init()"])
def test_a_script_that_finishes_on_a_full_disk_has_completed(project, opening):
    script = project.write("closing.py", CLOSING.replace("OPEN", opening))
    result = subprocess.run([*IN_NAMESPACE, sys.executable, script], capture_output=True, text=True)
    assert "is full" in result.stderr
    assert result.stdout == "COMPLETED\n"

"""Make NNNN.tar.gz, a store as the release with that schema wrote it. None is ever made again.

PYTHONPATH=<a checkout of the release>/src python make.py NNNN

0001 is from commit 90501f6, 0003 from 302812c, and each later one from the commit that added it.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

REVISION = sys.argv[1]
WORK = Path(f"/tmp/undeterred-{REVISION}")  # A store remembers some of its paths.

# Every process loads this, and so proves that it runs the release and forgets the host's name.
SITECUSTOMIZE = """
import importlib.util, os, socket
if not importlib.util.find_spec("undeterred").origin.startswith(os.environ["RELEASE"]):
    os._exit(99)
socket.gethostname = lambda: "example"
"""

TRIAL = """
import os, pathlib, time
from undeterred.harness import noop

class Controller(noop.NoOpController):
    def train_for_step(self, step_id, num_batches):
        if "PAUSE_FLAG" in os.environ and (self.settings.metrics_base, self.steps) == (0.25, 2):
            pathlib.Path(os.environ["PAUSE_FLAG"]).touch()
            time.sleep(3)
        return super().train_for_step(step_id, num_batches)

class Trial(noop.NoOpTrial):
    trial_controller_class = Controller
"""

SEARCH = {
    "name": "paused search",
    "entrypoint": "model:Trial",
    "hyperparameters": {"metrics_base": {"type": "categorical", "vals": [0.5, 0.25, 0.125]}},
    "searcher": {
        "name": "grid",
        "metric": "validation_error",
        "max_length": {"batches": 8},
        "max_concurrent_trials": 1,
    },
    "scheduling_unit": 2,
    "min_validation_period": {"batches": 4},
    "reproducibility": {"experiment_seed": 7},
}

TRAIN = """
import pathlib
import determined as det

with det.core.init() as context:
    context.run.log_split("train", [0, 1, 2])
    context.run.log_split("validation", ["a", "b"])
    for step, loss in enumerate([2.0, float("nan"), 0.5], start=1):
        print(f"step {step}")
        context.train.report_training_metrics(step, {"loss": loss})
        context.train.report_validation_metrics(step, {"accuracy": step / 4})
        with context.checkpoint.store_path({"steps_completed": step}) as (folder, _):
            (folder / "weights").write_text(f"weights {step}")
    context.run.log({"diverged": float("nan")}, step=3)
    pathlib.Path("result.txt").write_text("done")
"""

FINISHED = {
    "name": "finished",
    "workspace": "lab",
    "project": "vision",
    "labels": ["baseline"],
    "entrypoint": "python3 train.py",
    "hyperparameters": {"optimizer": {"name": "sgd", "lr": 0.1}, "layers": [8, 4], "bias": True},
    "searcher": {"name": "single", "metric": "accuracy", "smaller_is_better": False},
    "checkpoint_storage": {"save_trial_latest": 2},
    "reproducibility": {"experiment_seed": 7},
}

PLAIN_SCRIPT = """
from undeterred import client, core

finished = client.get_experiment(2)
finished.set_notes("The one to beat.")
(best,) = finished.top_n_checkpoints(1)
client.create_model("classifier").register_version(best.uuid, comment="first")
with core.init() as context:
    context.experimental.report_task_using_checkpoint(best)
    context.train.set_metadata({"data": {"version": 3}})
    context.train.report_metrics("test", 3, {"accuracy": 0.625})
"""

SINCE_0003 = """
    import numpy
    context.run.log_image("samples", "worst", numpy.full((2, 3), 200, numpy.uint8), step=3)
    context.run.log_artifact("vocab", {"a": 1}, metadata={"v": 2})
"""

SINCE_0004 = """
from undeterred import client

original = client.get_trial(1)
original.fork(8, ["searcher.max_length.batches=12"], activate=False)
assert original.reproduce().matched
"""

# It runs last, so that nothing ingests its journal.
KILLED_SCRIPT = """
import os, signal
from undeterred import core

with core.init() as context:
    for step in range(3):
        context.run.log({"loss": 1 / 2**step}, step=step)
    context.run.log_text("last words")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write(name, text):
    path = WORK / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def start(*arguments, folder="", **variables):
    release = os.environ["PYTHONPATH"]
    environment = {
        "PATH": os.defpath,
        "LOGNAME": "ada",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPATH": os.pathsep.join([str(WORK / "site"), release]),
        "RELEASE": release,
        "UNDETERRED_HOME": str(WORK / "store"),
        "UNDETERRED_SITE": os.devnull,
        "UNDETERRED_SLOTS": str(WORK / "slots"),
    }
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, env=environment | variables, cwd=WORK / folder)


def run(folder, config, **variables):
    path = write(f"{folder}/config.yaml", json.dumps(config))
    return start("-m", "undeterred", "run", path, **variables)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    WORK.mkdir()
    write("site/sitecustomize.py", SITECUSTOMIZE)
    write("search/model.py", TRIAL)
    write("finished/train.py", TRAIN)

    search = run("search", SEARCH, PAUSE_FLAG=str(WORK / "flag"))
    while not (WORK / "flag").exists():
        assert search.poll() is None
        time.sleep(0.05)
    search.send_signal(signal.SIGINT)
    search.wait()
    assert run("finished", FINISHED).wait() == 0
    is_later = REVISION >= "0003"
    assert start(write("plain.py", PLAIN_SCRIPT + SINCE_0003 * is_later)).wait() == 0
    if is_later:
        assert start("-m", "undeterred", "user", "create", "bo", "--role", "viewer").wait() == 0
    if REVISION >= "0004":
        assert start(write("branch.py", SINCE_0004)).wait() == 0
    assert start(write("killed.py", KILLED_SCRIPT)).wait() == -signal.SIGKILL

    with tarfile.open(Path(__file__).with_name(f"{REVISION}.tar.gz"), "x:gz") as tar:
        tar.add(WORK / "store", "store", filter=anonymous)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()

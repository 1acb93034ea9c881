"""Trials that also log to W&B and TensorBoard."""

import os
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from undeterred import client

TRAIN = """
import os
import sys

import wandb
from torch.utils.tensorboard import SummaryWriter

assert "undeterred.launch.child" in sys.modules, "This trial was not forked."
trial, attempt = os.environ["DET_TRIAL_ID"], os.environ["DET_TRIAL_RUN_ID"]
wandb.init(project="beside")
writer = SummaryWriter(f"{os.environ['EVENTS']}/{trial}-{attempt}")
for step in range(50):
    wandb.log({"note": f"trial {trial} attempt {attempt} step {step}"})
    writer.add_scalar("loss", step / 2, step)
if (trial, attempt) == ("1", "1"):
    raise RuntimeError("The first attempt fails.")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Trials are forked only on Linux.")
def test_forked_trials_that_close_nothing_keep_their_events_and_one_wandb_run(project, tmp_path):
    folders = ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR")
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("WANDB_")},
        **{f"WANDB_{name}": str(tmp_path) for name in folders},
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",  # This also turns its telemetry off.
        "EVENTS": str(tmp_path / "events"),
    }
    project.write("train.py", TRAIN)

    for _ in range(2):
        project.run(entrypoint="python train.py", max_restarts=1, env=environment)

    assert [client.get_trial(trial).restarts for trial in (1, 2)] == [1, 0]
    logs = list((tmp_path / "wandb").glob("offline-run-*/run-*.wandb"))
    run_ids = {}
    for trial, attempt in ((1, 1), (1, 2), (2, 1)):
        events = EventAccumulator(str(tmp_path / "events" / f"{trial}-{attempt}")).Reload()
        assert [event.value for event in events.Scalars("loss")] == [s / 2 for s in range(50)]
        last = f"trial {trial} attempt {attempt} step 49".encode()
        (run_ids[trial, attempt],) = [log.stem for log in logs if last in log.read_bytes()]
    assert run_ids[1, 1] == run_ids[1, 2] != run_ids[2, 1]

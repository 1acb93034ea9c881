"""Transformers and Lightning under a real supervisor: searches, two ranks and pauses."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from bridge_support import checkpoints, curve
from support import undeterred, wait_until

from undeterred import client

TESTS = Path(__file__).parents[1]
# Each script defines `train`. Before a pause, the same ranks first train with no callback.
PRELUDE = """
import os, pathlib, time, torch
import determined as det
from undeterred.journal.spec import managed_spec

info = det.get_cluster_info()
is_weak = info.trial.trial_id == 2
notes = info.user_data.get("notes")

def wait_for_pause():
    if notes:
        pathlib.Path(notes, "waiting").touch()
        while not managed_spec().preemption_flag.exists():
            time.sleep(0.02)
"""
TRANSFORMERS = """
from transformers_support import At, arguments, logged, trainer
from determined.transformers import DetCallback

def train(is_trial):
    args = arguments("out", max_steps=10, learning_rate=10 if is_weak else 0.01)
    callbacks = [DetCallback(context, args), At(4, wait_for_pause)] if is_trial else []
    made = trainer(args, *callbacks)
    made.train(resume_from_checkpoint=args.resume_from_checkpoint)
    return made.model.state_dict(), logged(made, "loss"), logged(made, "eval_loss")

ranks = det.core.DistributedContext.from_torch_distributed() if "RANK" in os.environ else None
context = det.core.init(distributed=ranks)
"""
LIGHTNING = """
import lightning
from lightning_trial_support import QUIET, Fragile, loaders
from undeterred.lightning import DetCallback, Logger

class Model(Fragile, lightning.LightningModule):
    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.means.append((self.global_step, self.trainer.callback_metrics["error"].item()))

def train(is_trial):
    model = Model({3: wait_for_pause} if is_trial else {})
    model.means = []
    model.layers[1].bias.data += 100 * is_weak
    lightning.seed_everything(int(os.environ.get("RANK", 0)))
    ours = {"logger": Logger(), "callbacks": DetCallback()} if is_trial else {}
    trainer = lightning.Trainer(**{**QUIET, **ours}, devices=len(info.slot_ids), max_epochs=3)
    trainer.fit(model, *loaders())
    return model.state_dict(), list(model.losses.items()), model.means
"""
ENDING = """
if notes and not info.latest_checkpoint:
    torch.save(train(False), f"{notes}/unbroken-{os.environ['RANK']}")
train(True)
"""
SCRIPTS = {"eval_loss": TRANSFORMERS, "error": LIGHTNING}


def prepare(project, metric):
    project.write("train.py", PRELUDE + SCRIPTS[metric] + ENDING)
    for name in ("transformers_support.py", "lightning_trial_support.py"):
        project.write(name, (TESTS / name).read_text())


def last_weights(folder):
    *_, last = checkpoints(1).values()
    last.download(folder)
    if (folder / "lightning.ckpt").exists():
        return torch.load(folder / "lightning.ckpt")["state_dict"]
    return safetensors.torch.load_file(next(folder.rglob("model.safetensors")))


@pytest.mark.parametrize(
    ("metric", "time", "lengths"),
    [
        ("eval_loss", {"time_metric": "batches", "max_time": 10}, [10, 5]),
        ("error", {"time_metric": "epochs", "max_time": 3}, [12, 4]),
    ],
)
def test_a_search_stops_the_weak_trial(project, metric, time, lengths):
    prepare(project, metric)
    searcher = {"name": "async_halving", "num_rungs": 2, "divisor": 2, "max_trials": 2}
    searcher |= {"metric": metric, "max_length": None, "max_concurrent_trials": 1, **time}
    project.run(entrypoint="python3 train.py", searcher=searcher)
    assert [len(curve(trial_id, "loss")) for trial_id in (1, 2)] == lengths
    assert [max(checkpoints(trial_id)) for trial_id in (1, 2)] == lengths
    assert {trial.state.name for trial in client.get_experiment(1).list_trials()} == {"COMPLETED"}


@pytest.mark.parametrize(("metric", "paused_at"), [("eval_loss", 4), ("error", 3)])
def test_two_ranks_resume_exactly_after_a_pause(project, tmp_path, metric, paused_at):
    prepare(project, metric)
    running = project.start(
        "--slots=2",
        entrypoint="python3 -m determined.launch.torch_distributed python3 train.py",
        resources={"slots_per_trial": 2},
        searcher={"metric": metric, "max_length": None},
        data={"notes": str(tmp_path)},
    )
    wait_until(lambda: (tmp_path / "waiting").exists() or running.poll() is not None, 120)
    client.get_experiment(1).pause()
    output, _ = running.communicate(timeout=120)
    assert max(checkpoints(1), default=0) == paused_at, output
    undeterred("resume", 1)

    weights, losses, validations = torch.load(tmp_path / "unbroken-0")
    assert curve(1, "loss") == losses
    assert curve(1, metric, "validation") == validations
    torch.testing.assert_close(last_weights(tmp_path / "last"), weights, rtol=0, atol=0)

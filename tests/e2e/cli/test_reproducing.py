"""`trial reproduce`, on real runs. What it claims is checked against the stored points."""

import gzip
import json
import platform

import numpy as np
from store_contract import sqlite_only
from support import local_store

import undeterred
from undeterred import client
from undeterred.catalog import schema
from undeterred.cli.app import app
from undeterred.orchestration import continuing

SCRIPT = """
    import math, pathlib, time
    import undeterred as ud

    info = ud.get_cluster_info()
    outside = pathlib.Path(info.trial.hparams["outside"]).read_text()
    with ud.core.init() as core:
        for step in range(1, 7):
            loss = math.nan if step == 2 else info.trial.trial_seed / step
            if outside == "drifts" and step >= 4:
                loss = math.nextafter(loss, math.inf)
            metrics = {"loss": loss, "epoch_time": time.time()}
            if outside != "silent":
                core.train.report_training_metrics(step, metrics)
        if outside != "silent":
            with core.checkpoint.store_path({"steps_completed": 6}) as (path, _):
                (path / "model.pt").write_text(outside)
                (path / "state").write_text(str(info.trial.trial_id))
"""

TORCH_TRIAL = """
    import os, random
    import torch
    from torch.utils.data import Subset, TensorDataset
    from undeterred import pytorch

    class Trial(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.context = context
            self.model = context.wrap_model(torch.nn.Linear(3, 1))
            self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters()))
            self.data = TensorDataset(torch.randn(200, 3), torch.randn(200, 1))
            self.order = random.SystemRandom().sample(range(200), 200)

        def build_training_data_loader(self):
            return pytorch.DataLoader(Subset(self.data, self.order[50:]), 4, shuffle=True)

        def build_validation_data_loader(self):
            return pytorch.DataLoader(Subset(self.data, self.order[:50]), batch_size=50)

        def train_batch(self, batch, epoch_idx, batch_idx):
            if batch_idx == 12 and self.context.get_trial_id() == 1:
                assert os.environ["DET_TRIAL_RUN_ID"] != "1"
            loss = self.evaluate_batch(batch)["validation_error"]
            self.context.backward(loss)
            self.context.step_optimizer(self.optimizer)
            return {"loss": loss}

        def evaluate_batch(self, batch):
            return {"validation_error": (self.model(batch[0]) - batch[1]).square().mean()}
"""


def points(trial_id, name):
    series = client.get_trial(trial_id).series(name)
    return list(zip(series.step.tolist(), series.value.tolist(), strict=True))


def reproduced(run, trial_id):
    verdict = json.loads(run(f"trial reproduce {trial_id} --json"))
    assert verdict["matched"]
    for name in ("loss", "validation_error"):
        assert points(verdict["trial_id"], name) == points(trial_id, name)
    return verdict


def refuted(capsys, trial_id, *flags):
    assert app(["trial", "reproduce", str(trial_id), *flags], standalone_mode=False) == 1
    return capsys.readouterr().out


def start(run, project, status=0, **settings):
    return run(f"run {project.config(**settings)} {project.folder}", status)


def test_a_trial_that_asha_stopped_stops_at_the_same_step(run, project, monkeypatch):
    bases = {"type": "double", "minval": 0.1, "maxval": 0.9}
    searcher = {"name": "async_halving", "num_rungs": 3, "divisor": 2, "max_trials": 4}
    searcher |= {"max_concurrent_trials": 1, "max_length": {"batches": 40}}
    start(run, project, searcher=searcher, hyperparameters={"metrics_base": bases})
    store = local_store()
    stopped = next(t for t in store.catalog.trials(1) if t.steps_completed < 40)

    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    verdict = reproduced(run, stopped.id)
    (again,) = store.catalog.trials(verdict["experiment_id"])
    assert (again.seed, again.hparams, again.threads) == (stopped.seed, stopped.hparams, 1)
    assert again.name == f"code (reproduction of trial {stopped.id})"
    assert client.get_trial(again.id).provenance["reproduces"]["trial_id"] == stopped.id
    assert verdict["comparison"]["weights"]["step"] == stopped.steps_completed
    assert verdict["comparison"]["curves"]["points"] > stopped.steps_completed
    assert "settings are fixed" in run(f"experiment continue {again.experiment_id}", 1)

    # A fork of the reproduction is no reproduction: it goes on past the stop, by way of the rungs.
    run(f"trial fork {again.id}")
    assert [step for step, _ in points(again.id + 1, "validation_error")] == [10, 20, 40]


@sqlite_only("Several runs, which would be slow to repeat for each store.")
def test_failed_continued_and_warm_started_trials(run, project):
    periods = {"scheduling_unit": 10, "min_validation_period": {"batches": 20}}
    start(run, project, 1, hyperparameters={"fail_at_step": 4}, **periods)
    assert points(1, "loss")[-1][0] == 30
    unfinished = reproduced(run, 1)["trial_id"]
    assert client.get_trial(unfinished).state.name == "COMPLETED"

    changes = ["hyperparameters.metrics_base=0.5", "searcher.max_length.batches=45"]
    continuing.reopen(local_store(), 1, overrides=changes, warn=print)
    run("resume 1")
    assert points(1, "validation_error") == [(20, 0.9**2), (40, 0.5**4), (45, 0.5**5)]
    reproduced(run, 1)

    start(run, project, searcher={"source_trial_id": 1})
    assert points(4, "validation_error") == [(100, 0.9**6)]
    verdict = client.get_trial(4).reproduce()
    assert verdict.matched
    assert points(verdict.trial_id, "validation_error") == [(100, 0.9**6)]


@sqlite_only("What is judged is the same in every store.")
def test_a_last_bit_is_a_difference_and_nothing_is_no_match(run, project, tmp_path, capsys):
    (outside := tmp_path / "outside").write_text("steady")
    project.write("train.py", SCRIPT)
    settings = {"entrypoint": "python3 train.py", "hyperparameters": {"outside": str(outside)}}
    start(run, project, **settings)
    said = run("trial reproduce 1")
    assert "Trial 2 matches trial 1 bit for bit." in said
    assert "6 points of 1 series" in said
    assert "Left out, as timings: training.epoch_time." in said
    assert "Left out, as not weights: state." in said

    outside.write_text("drifts")
    with local_store().database.writing() as connection:
        known = client.get_trial(1).packages | {"numpy": "0.1"}
        older = {"machine": client.get_trial(1).provenance["machine"] | {"python": "3.0.1"}}
        attempt = schema.attempts.update().filter_by(trial_id=1)
        connection.execute(attempt.values(packages=known, provenance=older))
    said = refuted(capsys, 1)
    loss = local_store().catalog.trial(1).seed / 4
    values = f"{loss} in trial 1, and {np.nextafter(loss, np.inf)} in trial 3."
    assert f"The first difference is at step 4, in training.loss: {values}" in said
    assert "The checkpoints at step 6 differ in model.pt." in said
    rows = [line.split() for line in said.split("\n")]
    assert ["packages.numpy", "0.1", np.__version__] in rows
    assert ["python", "3.0.1", platform.python_version()] in rows

    outside.write_text("silent")
    start(run, project, **settings)
    verdict = json.loads(refuted(capsys, 4, "--json"))
    assert not verdict["matched"]
    assert "Nothing could be compared" in verdict["problems"][0]


@sqlite_only("PyTorch is slow to start.")
def test_a_restarted_pytorch_trial_gets_its_recorded_split(run, project):
    import torch

    project.write("model.py", TORCH_TRIAL)
    start(
        run,
        project,
        entrypoint="model:Trial",
        hyperparameters={"global_batch_size": 4},
        searcher={"max_length": {"batches": 20}},
        min_validation_period={"batches": 10},
        callbacks=[{"class": "undeterred.callbacks:Throughput"}],
        max_restarts=1,
    )
    verdict = reproduced(run, 1)
    first, again = client.get_trial(1), client.get_trial(2)
    assert verdict["resumed_at"] == [10]
    assert again.splits() == first.splits()
    assert "training.batches_per_second/overall" in verdict["comparison"]["curves"]["timings"]
    assert verdict["comparison"]["weights"]["files"] == ["state_dict.pth"]

    folders = [local_store().home.root / t._checkpoints()[1][-1].location for t in (first, again)]
    files = [folder / "state_dict.pth" for folder in folders]
    assert files[0].read_bytes() != files[1].read_bytes()
    weights = [torch.load(file, weights_only=False)["models_state_dict"] for file in files]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    # Damage is no difference between the trials.
    files[0].write_bytes(files[0].read_bytes()[::-1])
    assert "No weights were compared" in run("trial diff 1 2")


@sqlite_only("Several runs, which would be slow to repeat for each store.")
def test_a_fork_is_run_again_from_its_own_checkpoint(run, project, tmp_path, monkeypatch):
    start(run, project, min_validation_period={"batches": 20}, scheduling_unit=10)
    keep_one = "--config checkpoint_storage.save_trial_latest=1"
    run(f"trial fork 1 --step 40 --config hyperparameters.metrics_base=0.5 {keep_one}")
    assert points(2, "validation_error")[1:3] == [(40, 0.9**4), (60, 0.5**6)]
    run(f"export 2 -o {tmp_path / 'fork'}")
    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "elsewhere"))
    run(f"import {tmp_path / 'fork'}")
    verdict = reproduced(run, 1)
    assert (verdict["forked_at"], verdict["resumed_at"]) == (40, [])
    assert verdict["comparison"]["weights"]["step"] == 100

    began_with = local_store().checkpoints.of_trial(1)[0]
    client.get_checkpoint(began_with.uuid).delete()
    assert "needs the checkpoint that it began with" in run("trial reproduce 1", 1)


@sqlite_only("What is judged is the same in every store.")
def test_what_a_script_logs_each_time_it_starts_is_no_difference(run, project):
    project.write(
        "train.py",
        """
        import undeterred as ud

        info = ud.get_cluster_info()
        with ud.core.init() as core:
            core.run.log({"size": 5}, step=0)
            if info.trial.trial_id == 3 and info.latest_checkpoint:
                core.run.log({"size": 6}, step=0)
            if not info.latest_checkpoint:
                core.train.report_training_metrics(1, {"loss": 1})
                with core.checkpoint.store_path({"steps_completed": 1}) as (path, _):
                    (path / "empty").mkdir()
                assert info.trial.trial_id == 2
        """,
    )
    start(run, project, entrypoint="python3 train.py", max_restarts=1)
    said = run("trial reproduce 1")
    assert points(1, "size") == points(2, "size") == [(0, 5)]
    assert client.get_trial(1).series("size", superseded=True).step.tolist() == [0, 0]
    assert "Trial 2 matches trial 1 bit for bit." in said
    assert "No weights were compared" in said  # A folder is none.
    start(run, project, entrypoint="python3 train.py", max_restarts=1)
    assert client.get_trial(2).diff(3).curves.unshared[3].values == {3: 6}


@sqlite_only("A refusal does not depend on the store.")
def test_a_script_or_damaged_code_is_refused_and_nothing_is_added(run, project, home):
    with undeterred.init(name="plain") as script:
        script.log({"loss": 1.0})
    assert "recorded by a script" in run("trial reproduce 1", 1)
    assert "There is no trial 9" in run("trial reproduce 9", 1)

    project.write("model.py", "size = 1")
    start(run, project)
    (code,) = home.glob("snapshots/*.tar.gz")
    code.write_bytes(gzip.compress(gzip.decompress(code.read_bytes()).replace(b"= 1", b"= 2")))
    for verb in ("reproduce", "fork"):
        assert f"{code} is damaged" in run(f"trial {verb} 2", 1)
    assert len(local_store().catalog.experiments()) == 2

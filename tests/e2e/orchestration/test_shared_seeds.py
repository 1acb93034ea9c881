"""An experiment's trials and descendants share its splits and its hash seed."""

import json
import subprocess
import sys

import numpy as np
from support import local_store, printed

from undeterred import client
from undeterred.catalog import schema
from undeterred.catalog.runs import seeds
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise

MODEL = """
import json, os, uuid
import numpy as np, torch
from torch.utils.data import Subset, TensorDataset, random_split
from undeterred import pytorch

IDS = np.arange(200)
AT_IMPORT = np.random.permutation(200)

class Trial(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context, hparams = context, context.get_hparams()
        self.embedding = np.random.normal(size=hparams.get("width", 2))
        self.model = context.wrap_model(torch.nn.Linear(1, hparams.get("width", 2)))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
        self.labels = list(set("cat dog bird fish frog horse ship truck".split()))
        whole, held = TensorDataset(torch.arange(200)), hparams.get("held", 40)
        order = np.random.default_rng().permutation(200)
        if hparams["how"] == "uuid":
            order = np.array(sorted(IDS, key=lambda _: uuid.uuid4()))
        if hparams["how"] == "normal":
            order = torch.randn(200).argsort().numpy()
        if hparams["how"] == "repeat":
            order = np.random.default_rng(100 + hparams["repeat"]).permutation(200)
        self.rate = hparams.get("rate", 0.1) / 7 * 0.7
        self.sides = [Subset(whole, order[held:]), Subset(whole, order[:held])]
        if hparams["how"] == "random_split":
            self.sides = random_split(whole, [200 - held, held])
        if hparams.get("apart"):
            self.sides = [TensorDataset(*side[:]) for side in self.sides]
        if hparams["how"] == "made up":
            x = torch.randn(200)
            parts = ((each.split([160, 40])) for each in (x, (x > x.median()).long()))
            self.sides = [TensorDataset(*side) for side in zip(*parts)]
        self.mean = self.sides[0][:][0].double().mean() if hparams.get("mean", True) else 0
        self.weight = str(self.model.weight[0, 0].item())

    def build_training_data_loader(self):
        return pytorch.DataLoader(self.sides[0], batch_size=50)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(self.sides[1], batch_size=200)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == 3 and self.context.get_hparams().get("crash"):
            assert os.environ["DET_TRIAL_RUN_ID"] != "1"
        return {"loss": 0.0}

    def evaluate_batch(self, batch):
        seen = {"held_out": batch[0].tolist(), "at_import": AT_IMPORT.tolist()}
        seen |= {"mean": float(self.mean), "labels": self.labels}
        print(json.dumps({"shared": seen, "weight": self.weight}))
        return {"validation_error": 0.0}
"""

SCRIPT = """
import undeterred
from undeterred import pytorch
from model import Trial

with pytorch.init() as context:
    latest = undeterred.get_cluster_info().latest_checkpoint
    trainer = pytorch.Trainer(Trial(context), context)
    trainer.fit(checkpoint_period=pytorch.Batch(2), latest_checkpoint=latest)
"""

WIDTHS = {"type": "categorical", "vals": [2, 9]}


def run(project, searcher=None, entrypoint="model:Trial", check=True, seed=7, **hparams):
    project.write("model.py", MODEL)
    project.write("train.py", SCRIPT)
    return project.run(
        check=check,
        entrypoint=entrypoint,
        hyperparameters={"global_batch_size": 50, **hparams},
        searcher={"name": "grid", "max_length": {"batches": 4}, **(searcher or {})},
        min_checkpoint_period={"batches": 2},
        reproducibility={"experiment_seed": seed},
        max_restarts=1,
    )


def seen(trial_id, part="shared"):
    return json.loads([line for line in printed(trial_id) if line.startswith("{")][-1])[part]


def finish(trial):
    supervise(local_store(), trial.experiment_id, Observer())
    return trial.id


def test_a_search_and_its_descendants_share_a_split_and_its_statistics(project):
    from undeterred import pytorch

    run(project, how="default_rng", apart=True, crash=True, width=WIDTHS)
    first = seen(1)
    assert first["mean"] == (sum(range(200)) - sum(first["held_out"])) / 160
    assert seen(2) == first
    assert seen(2, "weight") != seen(1, "weight")

    warm = {"name": "single", "source_trial_id": 2}
    width = client.get_trial(2).hparams["width"]
    run(project, warm, "python3 train.py", seed=8, how="default_rng", apart=True, width=width)
    assert seen(3) == first
    assert seen(finish(client.get_trial(3).fork(2, activate=False))) == first

    loaded = pytorch.load_trial_from_checkpoint_path(
        client.get_trial(2).select_checkpoint(latest=True).download()
    )
    assert (loaded.mean, loaded.labels) == (first["mean"], first["labels"])


def test_a_searched_fraction_is_left_alone(project):
    run(project, how="random_split", held={"type": "categorical", "vals": [20, 60]})
    small, large = sorted((set(seen(i)["held_out"]) for i in (1, 2)), key=len)
    assert (len(small), len(large)) == (20, 60)
    assert small < large
    assert warnings_of(1) == warnings_of(2) == []


def test_a_split_that_cannot_be_pinned_is_shared_by_its_indices_or_stops_the_trial(project):
    run(project, how="uuid", mean=False, width=WIDTHS)
    assert seen(1)["held_out"] == seen(2)["held_out"]

    failed = run(project, {"name": "single"}, check=False, how="uuid", apart=True, crash=True)
    assert failed.returncode
    assert "cannot be put back" in client.get_trial(3).error


RATES = {"type": "double", "minval": 0.1, "maxval": 0.2, "count": 2}


def warnings_of(trial_id):
    return [line for line in client.get_trial(trial_id).iter_logs() if "WARNING" in line]


def test_a_search_is_not_ranked_on_splits_that_differ_by_chance(project):
    run(project, how="normal", mean=False, rate=RATES)
    assert seen(1)["held_out"] == seen(2)["held_out"]
    assert set(client.get_trial(2).splits()) == {"train", "validation"}

    run(project, check=False, how="uuid", apart=True, width=WIDTHS)
    assert "the search's first trial" in "".join(client.get_trial(i).error or "" for i in (3, 4))
    assert client.get_trial(3).splits() == {}

    run(project, check=False, how="uuid", rate=RATES)
    errors = "".join(client.get_trial(i).error or "" for i in (5, 6))
    assert "since trial.mean came out differently" in errors


def test_a_seed_worked_out_from_a_hyperparameter_is_kept_in_a_search_and_a_warm_start(project):
    run(project, how="repeat", repeat={"type": "categorical", "vals": [20, 30]})
    assert "other samples than the search's first" in "".join(warnings_of(1) + warnings_of(2))
    run(project, {"name": "single", "source_trial_id": 1}, how="repeat", repeat=40)
    for trial in map(client.get_trial, (1, 2, 3)):
        order = np.random.default_rng(100 + trial.hparams["repeat"]).permutation(200)
        assert seen(trial.id)["held_out"] == order[:40].tolist()


def test_a_warm_start_may_make_up_other_data_with_as_many_of_each_label(project):
    run(project, {"name": "single"}, how="made up")
    run(project, {"name": "single", "source_trial_id": 1}, seed=8, how="made up")
    assert seen(1)["held_out"] != seen(2)["held_out"]


def test_trials_stored_without_seeds_keep_their_split(project):
    project.write("model.py", MODEL)
    config = project.config(
        entrypoint="model:Trial",
        hyperparameters={"global_batch_size": 50, "how": "random_split", "apart": True},
        searcher={"max_length": {"batches": 4}},
    )
    experiment = client.create_experiment(config, project.folder, paused=True)
    with local_store().database.writing() as connection:
        connection.execute(schema.experiments.update().values(provenance={}))
    supervise(local_store(), experiment.id, Observer())
    assert client.get_trial(1).error is None

    run(project, {"name": "single", "source_trial_id": 1}, seed=8, how="random_split", apart=True)
    for key in ("held_out", "mean", "labels"):
        assert seen(2)[key] == seen(1)[key]


def test_the_hash_seed_is_the_users_or_follows_the_experiment_seed(project, monkeypatch):
    project.write("show.py", "import os; print(os.environ['PYTHONHASHSEED'], hash('word'))")

    def hash_seed_of(shell=None, **settings):
        monkeypatch.setenv("PYTHONHASHSEED", shell or "")
        config = project.config(entrypoint="python3 show.py", **settings)
        experiment = client.create_experiment(config, project.folder, paused=True)
        monkeypatch.setenv("PYTHONHASHSEED", "99")  # As in another shell, which resumes it.
        return seeds.of(local_store().catalog.experiment(experiment.id)).hash

    assert hash_seed_of("5") == 5
    assert hash_seed_of() == hash_seed_of() != hash_seed_of(reproducibility={"experiment_seed": 8})
    assert hash_seed_of("5", environment={"environment_variables": ["PYTHONHASHSEED=6"]}) == 6

    supervise(local_store(), 1, Observer())
    alone = [sys.executable, project.folder / "show.py"]
    expected = subprocess.check_output(alone, env={"PYTHONHASHSEED": "5"}, text=True)
    assert printed(1) == expected.splitlines()

"""No checkpoint holds a secret, and a trial that is resumed or loaded has its own again."""

import os
import types
import zipfile
from pathlib import Path

import pytest
from torch_support import Classifier, fit, same

from undeterred import client, pytorch
from undeterred.errors import InvalidExperimentException
from undeterred.harness import Batch

MARK = "Wk4planted"
OLD, NEW, VARIABLE = (f"{MARK}-{n}y8" for n in range(3))


def holders(folder):
    """The files that hold a secret. PyTorch's are zip files."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    contents = {path.name: path.read_bytes() for path in files}
    for path in filter(zipfile.is_zipfile, files):
        with zipfile.ZipFile(path) as archive:
            contents[path.name] = b"".join(map(archive.read, archive.namelist()))
    return [name for name, content in contents.items() if MARK.encode() in content]


class Uploader(pytorch.PyTorchCallback):
    def __init__(self, token):
        self.token, self.loaded = token, None

    def state_dict(self):
        return {"session": types.SimpleNamespace(url=f"https://hub.test/?t={self.token}", calls=2)}

    def load_state_dict(self, state):
        self.loaded = state["session"]


class Lazy(Classifier):
    def __init__(self, context):
        super().__init__(context)
        self.token, self.requests = context.get_hparam("hf_token"), []
        self.uploader = Uploader(self.token)

    def build_callbacks(self):
        return {"uploader": self.uploader}

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.requests += [f"Bearer {self.token}"] * 600  # Soon too many to be walked.
        if batch_idx == 1:
            self.service = {"keys": {os.environ["JUDGE_API_KEY"]}}
        return super().train_batch(batch, epoch_idx, batch_idx)


def test_a_scripts_state_refers_to_its_secrets_and_resumes_with_the_present_ones(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", VARIABLE)
    unbroken = fit(Lazy, 4, hparams={"hf_token": OLD}, checkpoint_period=Batch(3))
    saved = unbroken.checkpoints[3]
    assert not holders(saved.download())

    resumed = fit(Lazy, 4, seed=1, hparams={"hf_token": NEW}, latest_checkpoint=saved.uuid)
    assert same(resumed.weights, unbroken.weights)
    assert resumed.trial.requests == [f"Bearer {NEW}"] * 2400
    assert resumed.trial.service == {"keys": {VARIABLE}}
    assert vars(resumed.trial.uploader.loaded) == {"url": f"https://hub.test/?t={NEW}", "calls": 2}

    monkeypatch.delenv("JUDGE_API_KEY")
    with pytest.raises(InvalidExperimentException, match=r"\$JUDGE_API_KEY, which is not set"):
        fit(Lazy, 4, hparams={"hf_token": NEW}, latest_checkpoint=saved.uuid)


def test_a_loaded_trial_has_its_secrets_from_the_store_or_a_variable(
    project, tmp_path, monkeypatch, caplog
):
    project.write(
        "keeper.py",
        """
        import torch
        from undeterred import pytorch

        class Keeper(pytorch.PyTorchTrial):
            SECRET = "only-looks-like-1"

            def __init__(self, context):
                self.secrets = context.get_hparam("hf_token"), context.get_data_config()["api_key"]
                model = context.wrap_model(torch.nn.Linear(1, 1))
                context.wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1))
            def build_training_data_loader(self):
                return [torch.ones(1, 1)]
            build_validation_data_loader = build_training_data_loader
            def train_batch(self, batch, epoch_idx, batch_idx):
                self.used = self.secrets[0] + self.secrets[1]
                return {"loss": 1.0}
            def evaluate_batch(self, batch):
                return {"validation_error": 1.0}
        """,
    )
    project.run(
        entrypoint="keeper:Keeper",
        searcher={"max_length": {"batches": 2}},
        hyperparameters={"global_batch_size": 1, "hf_token": OLD},
        data={"api_key": NEW},
    )
    folder = client.get_trial(1).list_checkpoints()[0].download(tmp_path / "back")
    assert not holders(folder)
    assert "only-looks" not in Path(folder, "code/keeper.py").read_text()
    loaded = pytorch.load_trial_from_checkpoint_path(folder)
    assert (*loaded.secrets, loaded.SECRET) == (OLD, NEW, "only-looks-like-1")

    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("UNDETERRED_DATA_API_KEY", VARIABLE)
    assert pytorch.load_trial_from_checkpoint_path(folder).secrets == ("********", VARIABLE)
    assert "set the variable UNDETERRED_HYPERPARAMETERS_HF_TOKEN" in caplog.text

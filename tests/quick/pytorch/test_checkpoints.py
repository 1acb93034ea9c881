import json
import pickle
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_support import Classifier, fit, same, stored_state, variant

from undeterred import pytorch
from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.pytorch import Batch
from undeterred.pytorch._controller import BACKGROUND_BYTES
from undeterred.pytorch._host_buffers import HostBuffers


@pytest.fixture
def folder(script_folder):
    (script_folder / "train.py").touch()
    return Path(fit(Classifier, 7, hparams={"width": 2}).checkpoints[7].download())


def test_the_layout_is_determineds(folder):
    assert {path.name for path in folder.iterdir()} == {
        *("state_dict.pth", "trial_state.pkl", "load_data.json", "metadata.json", "code"),
        "found_state.zip",
    }
    state = torch.load(folder / "state_dict.pth")
    assert state.keys() == {
        *("models_state_dict", "optimizers_state_dict", "lr_schedulers_state_dict"),
        *("callbacks", "rng_state", "undeterred"),
    }
    position = {"trial_id": 0, "batches_trained": 7, "epochs_trained": 1, "last_ckpt": 7}
    assert pickle.loads((folder / "trial_state.pkl").read_bytes()).items() >= position.items()
    described = json.loads((folder / "load_data.json").read_text())
    assert described["trial_cls_spec"] == "torch_support:Classifier"
    assert (described["trial_type"], described["is_trainer"]) == ("PyTorchTrial", True)
    assert described["hparams"] == {"width": 2}
    metadata = json.loads((folder / "metadata.json").read_text())
    assert (metadata["steps_completed"], metadata["format"]) == (7, "pickle")
    assert metadata["framework"] == f"torch-{torch.__version__}"


def test_the_rng_state_loads_with_torch_load_defaults(folder):
    state = torch.load(folder / "state_dict.pth")["rng_state"]
    assert state.keys() == {"cpu_rng_state", "np_rng_state", "random_rng_state"}
    assert torch.equal(state["cpu_rng_state"], torch.get_rng_state())


MODULE = """
from torch_support import Classifier

class Saved(Classifier):
    greeting = {greeting!r}

    def __init__(self, context, extra=None):
        super().__init__(context)
        self.extra = extra
"""


def test_a_trial_loads_from_the_checkpoints_own_code(script_folder, monkeypatch, tmp_path):
    source = script_folder / "saved_trial.py"
    source.write_text(MODULE.format(greeting="then"))
    monkeypatch.syspath_prepend(script_folder)
    try:
        trained = fit(__import__("saved_trial").Saved, 3, hparams={"width": 2})
    finally:
        del sys.modules["saved_trial"]
    source.write_text(MODULE.format(greeting="and now"))
    folder = trained.checkpoints[3].download(tmp_path / "downloaded")

    loaded = pytorch.load_trial_from_checkpoint_path(folder, trial_kwargs={"extra": 1})
    assert (loaded.greeting, loaded.extra) == ("then", 1)
    assert isinstance(loaded.context, pytorch.CheckpointLoadContext)
    assert loaded.context.get_hparam("width") == 2
    assert same(loaded.model.state_dict(), trained.weights)
    assert not loaded.optimizer.state


def test_the_given_class_is_used_and_options_reach_torch_load(folder):
    other, places = variant(), []
    note = lambda storage, place: places.append(place) or storage  # noqa: E731
    for options in ({"map_location": note}, {"torch_load_kwargs": {"map_location": note}}):
        places.clear()
        assert type(pytorch.load_trial_from_checkpoint_path(folder, other, **options)) is other
        assert set(places) == {"cpu"}


def test_a_checkpoint_with_no_state_file_says_so(folder):
    (folder / "state_dict.pth").unlink()
    with pytest.raises(CheckpointNotFound, match=r"no state_dict\.pth"):
        fit(Classifier, 9, latest_checkpoint=folder)
    with pytest.raises(CheckpointNotFound, match=r"no state_dict\.pth"):
        pytorch.load_trial_from_checkpoint_path(folder, Classifier)


def test_a_trial_with_other_models_is_refused(folder):
    class Larger(Classifier):
        def __init__(self, context):
            super().__init__(context)
            context.wrap_model(nn.Linear(1, 1))

    with pytest.raises(InvalidExperimentException, match="holds 1 models, but the trial wraps 2"):
        fit(Larger, 9, latest_checkpoint=folder)


def test_another_trials_checkpoint_is_a_warm_start(folder):
    position = pickle.loads((folder / "trial_state.pkl").read_bytes())
    (folder / "trial_state.pkl").write_bytes(pickle.dumps({**position, "trial_id": 99}))
    warm = fit(Classifier, 2, latest_checkpoint=folder)
    assert warm.record.series("loss").step.tolist() == [1, 2]
    assert warm.trial.trained_on[0] == [0, 1, 2, 3]
    assert [state["step"] for state in warm.trial.optimizer.state.values()] == [9] * 4


class Gate:
    """State whose writing waits until the gate is opened. Copying it does not."""

    def __init__(self):
        self.opened, self.writers = threading.Event(), []

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        self.writers.append(threading.current_thread())
        assert self.opened.wait(60)
        return str, ()


class Large(Classifier, pytorch.PyTorchCallback):
    def __init__(self, context):
        super().__init__(context)
        self.model.register_buffer("ballast", torch.zeros(BACKGROUND_BYTES, dtype=torch.uint8))
        self.gate, self.history = Gate(), []

    def build_callbacks(self):
        return {"own": self}

    def state_dict(self):
        return {"gate": self.gate, "history": self.history}

    def train_batch(self, batch, epoch_idx, batch_idx):
        outputs = super().train_batch(batch, epoch_idx, batch_idx)
        self.history.append(batch_idx)
        if batch_idx == 4:
            self.gate.opened.set()
        return outputs


def test_training_on_does_not_change_what_is_written_in_the_background():
    large = fit(Large, 5, checkpoint_period=Batch([2]))
    assert threading.main_thread() not in large.trial.gate.writers
    written = stored_state(large.checkpoints[2])
    expected = stored_state(fit(Classifier, 2).checkpoints[2])
    del written["models_state_dict"][0]["ballast"]
    assert same(written["models_state_dict"][0], expected["models_state_dict"][0])
    for index, state in expected["optimizers_state_dict"][0]["state"].items():
        assert same(written["optimizers_state_dict"][0]["state"][index], state)
    assert written["callbacks"]["own"]["history"] == [0, 1]


def test_a_callback_that_needs_the_folder_makes_training_wait():
    sizes = []

    def measure(self, checkpoint_dir):
        sizes.append(Path(checkpoint_dir, "state_dict.pth").stat().st_size)

    large = fit(variant(Large, on_checkpoint_write_end=measure), 5)
    assert large.trial.gate.writers == [threading.main_thread()]
    assert sizes[0] > BACKGROUND_BYTES


def test_a_failed_background_write_fails_the_trial():
    class Unwritable(Gate):
        def __reduce__(self):
            raise pickle.PicklingError("on purpose")

    with pytest.raises(pickle.PicklingError, match="on purpose"):
        fit(variant(Large, state_dict=lambda self: {"bad": Unwritable()}), 1)


def test_host_buffers_are_reused_and_hold_tied_weights_once():
    weight = torch.ones(3, 2)
    state = {"a": weight.detach(), "tied": weight.detach(), "b": [torch.zeros(3, 2), 5]}
    buffers = HostBuffers()
    first = buffers.copy(state)
    places = {first["a"].data_ptr(), first["tied"].data_ptr(), first["b"][0].data_ptr()}
    assert len(places) == 2
    weight += 1
    assert first["a"].eq(1).all()
    second = buffers.copy(state)
    assert {second["a"].data_ptr(), second["b"][0].data_ptr()} == places
    torch.testing.assert_close(second, state)


def test_host_buffers_keep_memory_layouts():
    """An optimizer takes its state's layout from the checkpoint, and kernels depend on that."""
    plain = torch.rand(2, 3, 4, 5)
    state = [plain, plain.to(memory_format=torch.channels_last)]
    buffers = HostBuffers()
    for _ in range(2):
        torch.testing.assert_close(buffers.copy(state), state, check_stride=True)

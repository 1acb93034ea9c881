"""Determined's older checkpoints and trials. The checkpoints are built here, from its layouts."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import Classifier, fit, network, same, variant

from undeterred import pytorch
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import LRScheduler


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


class Modern(Classifier):
    def __init__(self, context):
        super().__init__(context)
        context.wrap_lr_scheduler(halving(self.optimizer), LRScheduler.StepMode.STEP_EVERY_EPOCH)


class Old(pytorch.PyTorchTrial):
    build_training_data_loader = Classifier.build_training_data_loader
    build_validation_data_loader = Classifier.build_validation_data_loader

    def build_model(self):
        return network()

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    def create_lr_scheduler(self, optimizer):
        return LRScheduler(halving(optimizer), LRScheduler.StepMode.STEP_EVERY_EPOCH)

    def train_batch(self, batch, model, epoch_idx, batch_idx):
        return self.evaluate_batch(batch, model)

    def evaluate_batch(self, batch, model):
        return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1])}


def test_a_build_model_trial_trains_like_a_modern_one():
    old, modern = fit(Old, 12), fit(Modern, 12)
    assert same(old.weights, modern.weights)
    assert (
        old.reports("validation")[12]["loss"] == modern.reports("validation")[12]["validation_loss"]
    )
    assert old.trial.context.get_lr_scheduler().get_last_lr() == [0.0025]


def test_a_build_model_trial_can_evaluate_the_whole_dataset():
    trial_class = variant(
        Old,
        train_batch=lambda self, batch, model, **_: model(batch[0]).sum(),
        evaluate_batch=pytorch.PyTorchTrial.evaluate_batch,
        evaluate_full_dataset=lambda self, data_loader, model: {"layers": len(model)},
    )
    assert fit(trial_class, 1).reports("validation")[1]["layers"] == 4


def test_a_build_model_trial_must_return_its_loss():
    with pytest.raises(InvalidExperimentException, match="must return the loss"):
        fit(variant(Old, train_batch=lambda self, **_: {"error": 1}), 1)


@pytest.mark.parametrize(
    ("clipper", "order"), [(pytorch.ClipGradsL2Norm, 2), (pytorch.ClipGradsL2Value, torch.inf)]
)
def test_clipping_callbacks_bound_the_gradients(clipper, order):
    sizes = []

    class Measuring(pytorch.PyTorchCallback):
        def on_before_optimizer_step(self, parameters):
            sizes.append(torch.cat([p.grad.flatten() for p in parameters]).norm(order).item())

    fit(variant(Old, callbacks=lambda: {"clip": clipper(0.01), "measure": Measuring()}), 2)
    assert sizes == pytest.approx([0.01, 0.01], rel=1e-4)


def test_reset_parameters_draws_new_weights():
    model = network()
    before = model[3].weight.clone()
    pytorch.reset_parameters(model)
    assert not torch.equal(model[3].weight, before)


def old_checkpoint(folder, trained, *, singular=False, prefix="", state_file="state_dict.pth"):
    context = trained.trial.context
    parts = (
        {prefix + key: value for key, value in trained.weights.items()},
        context.get_optimizer().state_dict(),
        context.get_lr_scheduler().state_dict(),
    )
    if singular:
        keys = ("model_state_dict", "optimizer_state_dict", "lr_scheduler")
    else:
        keys = ("models_state_dict", "optimizers_state_dict", "lr_schedulers_state_dict")
        parts = ([part] for part in parts)
    state = dict(zip(keys, parts, strict=True))
    state["rng_state"] = {
        "cpu_rng_state": torch.get_rng_state(),
        "np_rng_state": np.random.get_state(),
        "random_rng_state": random.getstate(),
    }
    (folder / state_file).parent.mkdir(parents=True)
    torch.save(state, folder / state_file)
    return folder


LAYOUTS = [
    {},
    {"singular": True},
    {"prefix": "module."},
    {"singular": True, "state_file": "determined/state_dict.pth"},
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_old_checkpoint_resumes(layout, tmp_path, caplog):
    folder = old_checkpoint(tmp_path / "old", fit(Modern, 7), **layout)
    position = {"trial_id": 0, "steps_completed": 7, "step_id": 1, "last_ckpt": 7, "last_val": 7}
    (folder / "workload_sequencer.pkl").write_bytes(pickle.dumps(position))
    resumed = fit(Modern, 12, seed=1, latest_checkpoint=folder)
    assert len(resumed.losses) == 5
    assert same(resumed.weights, fit(Modern, 12).weights)
    assert "this resume is not exact" in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_old_checkpoint_loads_by_its_metadata(layout, tmp_path):
    trained = fit(Modern, 2)
    folder = old_checkpoint(tmp_path / "old", trained, **layout)
    (folder / "code").mkdir()
    (folder / "code" / "model_def.py").write_text(Path(__file__).read_text())
    for name, model_of in (("Modern", lambda trial: trial.model), ("Old", lambda model: model)):
        metadata = {"experiment_config": {"entrypoint": f"model_def:{name}"}, "hparams": {}}
        (folder / "metadata.json").write_text(json.dumps(metadata))
        loaded = pytorch.load_trial_from_checkpoint_path(folder)
        assert same(model_of(loaded).state_dict(), trained.weights)


def test_a_prefix_that_the_model_itself_has_is_added(tmp_path):
    trained = fit(Modern, 2)
    folder = old_checkpoint(tmp_path / "old", trained)
    (folder / "load_data.json").write_text("{}")
    wrapping = variant(Modern, make_model=lambda self: nn.ModuleDict({"module": network()}))
    loaded = pytorch.load_trial_from_checkpoint_path(folder, wrapping)
    assert same(loaded.model["module"].state_dict(), trained.weights)

import json
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch_support import Classifier, by_step, fit, network, on_ranks, same, samples, variant

from undeterred import client, pytorch
from undeterred.callbacks import EarlyStopping, NonFiniteGuard, Throughput, _throughput
from undeterred.errors import InvalidExperimentException
from undeterred.harness.registration import PYTORCH_STOCK
from undeterred.pytorch import Batch
from undeterred.pytorch.callbacks import (
    LearningRates,
    Norms,
    ParameterCounts,
    Profiler,
    WeightAveraging,
)

ACCUMULATING = {"aggregation_frequency": 2}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def named(*callbacks):
    return {type(callback).__name__: callback for callback in callbacks}


def points(trial, name):
    series = trial.series(name, "training")
    return dict(zip(series.step.tolist(), series.value.tolist(), strict=True))


def state_in(checkpoint):
    return torch.load(Path(checkpoint.download()) / "state_dict.pth")


def l2(tensors):
    return math.sqrt(sum(float(tensor.detach().double().square().sum()) for tensor in tensors))


def plain_loop(updates, batches_each, decay=0.9):
    """Yield each update's norms and the average after it, as `Classifier` should have them."""
    torch.manual_seed(0)
    model, (features, classes, _) = network(), samples(20).tensors
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay))
    for update in range(updates):
        rows = (4 * batches_each * update + torch.arange(4 * batches_each)) % 20
        nn.functional.cross_entropy(model(features[rows]), classes[rows]).backward()
        norms = {
            "gradient_norm": l2(p.grad for p in model.parameters()),
            "gradient_norm/3": l2(p.grad for p in model[3].parameters()),
            "parameter_norm": l2(model.parameters()),
            "parameter_norm/0": l2(model[0].parameters()),
        }
        optimizer.step()
        optimizer.zero_grad()
        averaged.update_parameters(model)
        yield norms, averaged.module


def test_norms_and_averages_are_those_of_a_plain_loop():
    watched = variant(callbacks=lambda: named(Norms(every=3, per_layer=True), WeightAveraging(0.9)))
    run = fit(watched, 12, optimizations=ACCUMULATING)
    norms, averages = zip(*plain_loop(6, batches_each=2), strict=True)
    for name in norms[0]:
        expected = {step: norms[step // 2 - 1][name] for step in (4, 6, 10, 12)}
        assert points(run.record, name) == pytest.approx(expected, rel=1e-5)

    (stored,) = state_in(run.checkpoints[12])["averaged_models_state_dict"]
    torch.testing.assert_close(stored, averages[-1].state_dict())
    features, classes, _ = samples(10, seed=1).tensors
    loss = nn.functional.cross_entropy(averages[-1](features), classes).item()
    assert run.reports("validation")[12]["validation_loss"] == pytest.approx(loss, rel=1e-5)


def test_training_is_untouched_and_a_resume_carries_everything_on():
    class Scheduled(Classifier):
        def __init__(self, context):
            super().__init__(context)
            halving = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)
            context.wrap_lr_scheduler(halving, pytorch.LRScheduler.StepMode.STEP_EVERY_EPOCH)
            self.rates = {}

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.rates[batch_idx + 1] = self.optimizer.param_groups[0]["lr"]
            return super().train_batch(batch, epoch_idx, batch_idx)

        def make_model(self):
            return nn.Sequential(nn.BatchNorm1d(4), network(dropout=0.3))

    def callbacks():
        return named(
            Norms(every=3),
            LearningRates(every=5),
            WeightAveraging(0.9, start_step=2),
            ParameterCounts(),
            EarlyStopping("validation_loss", patience=3, min_delta=10),
            NonFiniteGuard(),
            Throughput(),
            Profiler(start_step=1, steps=2),
        )

    watched = variant(Scheduled, callbacks=callbacks)
    options = {"optimizations": ACCUMULATING, "validation_period": Batch(4)}
    unbroken = fit(watched, 40, checkpoint_period=Batch([9]), **options)
    assert max(unbroken.checkpoints) == 16
    assert same(unbroken.weights, fit(Scheduled, 16, **options).weights)
    assert points(unbroken.record, "lr") == {s: unbroken.trial.rates[s] for s in (5, 10, 15)}
    counts = {"total": 8 + 80 + 51, "trainable": 8 + 80 + 51}
    assert unbroken.record.metadata["parameters"] == counts

    trace = json.loads(unbroken.record.artifact("trace-1").download().read_text())
    events = [event.get("name", "") for event in trace["traceEvents"]]
    assert sorted(name for name in events if name.startswith("step ")) == ["step 2", "step 3"]
    assert events.count("aten::dropout") == 2

    resumed = fit(watched, 40, seed=1, latest_checkpoint=unbroken.checkpoints[9].uuid, **options)
    assert max(resumed.checkpoints) == 16
    assert not [a for a in resumed.record.list_artifacts() if a.name == "trace-1"]
    for name in ("gradient_norm", "parameter_norm", "lr"):
        later = {step: v for step, v in points(unbroken.record, name).items() if step > 9}
        assert points(resumed.record, name) == later
    assert resumed.reports("validation")[16] == unbroken.reports("validation")[16]
    first, second = (state_in(run.checkpoints[16]) for run in (unbroken, resumed))
    assert same(*first["averaged_models_state_dict"], *second["averaged_models_state_dict"])
    assert not same(*first["averaged_models_state_dict"], unbroken.weights)
    Scheduled.make_model(None).load_state_dict(*first["averaged_models_state_dict"])


@pytest.mark.parametrize("unscales", [False, True])
def test_norms_see_through_a_trials_own_scaler(unscales):
    class Scaled(Classifier):
        def __init__(self, context):
            self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", growth_interval=1))
            super().__init__(context)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.context.backward(self.scaler.scale(loss := self.loss(batch)))
            if unscales:
                self.scaler.unscale_(self.optimizer)
            self.context.step_optimizer(self.optimizer, scaler=self.scaler)
            self.scaler.update()
            return loss

    run = fit(variant(Scaled, callbacks=lambda: named(Norms(every=1))), 3)
    expected = [norms["gradient_norm"] for norms, _ in plain_loop(3, batches_each=1)]
    assert list(points(run.record, "gradient_norm").values()) == pytest.approx(expected, rel=1e-5)


def test_norms_see_through_automatic_scaling():
    watched = variant(callbacks=lambda: named(Norms(every=1)))
    run = fit(watched, 1, optimizations={"precision": "fp16"})
    ((norms, _),) = plain_loop(1, batches_each=1)
    assert points(run.record, "gradient_norm")[1] == pytest.approx(norms["gradient_norm"], rel=1e-2)


def test_several_optimizers_with_shared_frozen_and_sparse_weights():
    class Pair(Classifier):
        def __init__(self, context):
            self.context = context
            self.table = context.wrap_model(nn.Embedding(3, 4, sparse=True))
            layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
            layers[1].weight = layers[0].weight
            layers[1].bias.requires_grad_(False)
            self.layers = context.wrap_model(layers)
            self.scale = nn.Parameter(torch.ones(()))
            groups = [{"params": layers.parameters()}, {"params": [self.scale], "name": "scale"}]
            context.wrap_optimizer(torch.optim.SGD(self.table.parameters(), lr=0.5))
            context.wrap_optimizer(torch.optim.Adam(groups, lr=0.25, betas=(0.5, 0.75)))
            self.trained = [self.table.weight, *layers[0].parameters(), self.scale]
            self.norms, self.weights = [], []

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.context.backward(loss := self.evaluate_batch(batch)["loss"])
            self.norms.append(l2(p.grad.to_dense() for p in self.trained))
            for optimizer in self.context.optimizers:
                self.context.step_optimizer(optimizer)
            self.weights.append(self.layers[0].weight.detach().clone())
            return loss

        def evaluate_batch(self, batch):
            return {"loss": self.scale * self.layers(self.table(batch[1])).square().mean()}

        def build_callbacks(self):
            rates = LearningRates(["lr", "betas"], every=2)
            return named(Norms(every=1), rates, ParameterCounts(), WeightAveraging(0.75))

    run = fit(Pair, 2)
    assert run.record.metadata["parameters"] == {"total": 12 + 16 + 8 + 1, "trainable": 33}
    assert list(points(run.record, "gradient_norm").values()) == pytest.approx(run.trial.norms)
    for name, value in {
        "lr/optimizer_0": 0.5,
        "lr/optimizer_1/group_0": 0.25,
        "betas_1/optimizer_1/scale": 0.75,
    }.items():
        assert points(run.record, name) == {2: value}
    averaged = state_in(run.checkpoints[2])["averaged_models_state_dict"][1]
    for name in ("0.weight", "1.weight"):
        first, second = run.trial.weights
        torch.testing.assert_close(averaged[name], 0.75 * first + 0.25 * second)


def test_half_precision_weights_are_averaged_in_float32():
    class Half(Classifier):
        def make_model(self):
            return network().bfloat16()

        def loss(self, batch):
            return super().loss([batch[0].bfloat16(), batch[1]])

    run = fit(variant(Half, callbacks=lambda: named(WeightAveraging())), 2)
    state = state_in(run.checkpoints[2])
    first, second = (weights["3.bias"].float() for weights in (fit(Half, 1).weights, run.weights))
    moved = state["averaged_models_state_dict"][0]["3.bias"] - first
    torch.testing.assert_close(moved, (second - first) / 1000, rtol=0.01, atol=0)


def test_weights_poisoned_by_the_last_update_are_not_saved():
    class Poisoned(Classifier):
        def loss(self, batch):
            # The square root of zero is finite, and its gradient is not.
            zero = (0 * self.model[3].bias.sum()).sqrt() if len(self.trained_on) == 4 else 0
            return super().loss(batch) + zero

    guarded = variant(Poisoned, callbacks=lambda: named(NonFiniteGuard()))
    with pytest.raises(InvalidExperimentException, match=r"3\.bias is not finite at step 4"):
        fit(guarded, 8, checkpoint_period=Batch(2))
    with pytest.raises(InvalidExperimentException, match="loss is nan at step 5"):
        fit(guarded, 8)
    assert [list(by_step(client.get_trial(number))) for number in (1, 2)] == [[2], []]


def test_throughput_measures_batches_and_the_wait_for_them(monkeypatch):
    class Timed(Classifier):
        now = 0.0

        def build_training_data_loader(self):
            def slowly(rows):
                Timed.now += 1
                return torch.utils.data.default_collate(rows)

            return pytorch.DataLoader(samples(14), batch_size=4, collate_fn=slowly)

        def loss(self, batch):
            Timed.now += 3
            return super().loss(batch)

    def slow_save(*arguments, save=torch.save):
        Timed.now += 1000
        save(*arguments)

    monkeypatch.setattr(_throughput, "perf_counter", lambda: Timed.now)
    monkeypatch.setattr(torch, "save", slow_save)
    periods = {"reporting_period": 4, "checkpoint_period": 4, "validation_period": 8}
    timed = variant(Timed, callbacks=lambda: named(Throughput()))
    record = fit(timed, 12, **{name: Batch(n) for name, n in periods.items()}).record
    assert points(record, "data_wait_share") == dict.fromkeys((4, 8, 12), 0.25)
    assert points(record, "batches_per_second/overall") == dict.fromkeys((4, 8, 12), 0.25)
    # The batch that follows the checkpoint at step 4 is left out.
    assert points(record, "samples_per_second/overall") == {4: 14 / 16, 8: 24 / 28, 12: 38 / 44}


def test_a_trace_is_cut_short_by_the_end_and_dropped_on_an_error():
    def fail(self, batch):
        raise RuntimeError("broken")

    profiled = variant(callbacks=lambda: named(Profiler(start_step=0)))
    with pytest.raises(RuntimeError, match="broken"):
        fit(variant(profiled, loss=fail), 2)
    assert not torch.autograd._profiler_enabled()
    assert fit(profiled, 2).record.artifact("trace-0").metadata == {"first_step": 1, "last_step": 2}


def test_what_cannot_be_done_is_refused_or_warned_of(fit_no_op, caplog):
    for callbacks, complaint in (
        (named(LearningRates("weight_decy")), "Did you mean 'weight_decay'?"),
        ({"a": WeightAveraging(), "b": WeightAveraging()}, "only one WeightAveraging"),
    ):
        with pytest.raises(InvalidExperimentException, match=re.escape(complaint)):
            fit(variant(callbacks=callbacks.copy), 1)
    with pytest.raises(InvalidExperimentException, match="Norms needs a PyTorchTrial"):
        fit_no_op(Norms())

    idle = named(Norms(every=1), WeightAveraging(), Profiler())
    fit(variant(callbacks=idle.copy, train_batch=lambda self, batch, **_: self.loss(batch)), 1)
    for warning in ("Norms has done nothing", "WeightAveraging has done", "past the last batch"):
        assert warning in caplog.text


def on_two_ranks():
    class Halved(Classifier):
        def build_training_data_loader(self):
            return pytorch.DataLoader(samples(20), batch_size=2)

        def build_callbacks(self):
            stopping = EarlyStopping("validation_loss", patience=1, min_delta=10)
            return named(Norms(every=1), WeightAveraging(0.9), stopping, NonFiniteGuard())

    run = fit(Halved, 20, optimizations=ACCUMULATING, validation_period=Batch(2))
    norms = points(run.record, "gradient_norm")
    return len(run.trial.trained_on), norms, run.reports("validation")[4]["validation_loss"]


def test_two_ranks_agree_with_one_plain_loop():
    results, _ = on_ranks(2, on_two_ranks)
    norms, averages = zip(*plain_loop(2, batches_each=2), strict=True)
    features, classes, _ = samples(10, seed=1).tensors
    loss = nn.functional.cross_entropy(averages[-1](features), classes).item()
    expected = {2: norms[0]["gradient_norm"], 4: norms[1]["gradient_norm"]}
    assert results == [(4, pytest.approx(expected, rel=1e-5), pytest.approx(loss, rel=1e-5))] * 2


def test_a_config_can_name_every_one():
    assert list(PYTORCH_STOCK) == pytorch.callbacks.__all__

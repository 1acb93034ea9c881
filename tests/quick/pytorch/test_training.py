"""The managed loop against hand-written ones."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torch_support import Classifier, assert_resumes_exactly, fit, network, same, samples, variant

from undeterred import pytorch
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import Batch, Epoch

Mode = pytorch.LRScheduler.StepMode


def plain_loop(steps, *, window=1, divisor=1, clip=None, dtype=None, make_optimizer=None):
    torch.manual_seed(0)
    model = network()
    optimizer = (make_optimizer or torch.optim.Adam)(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    batches = itertools.cycle(DataLoader(samples(20), batch_size=4))
    losses = []
    for step, (features, labels, _) in enumerate(itertools.islice(batches, steps), 1):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            scores = model(features)
        loss = nn.functional.cross_entropy(scores.float(), labels)
        losses.append(loss.item())
        scaler.scale(loss).backward()
        if step % window == 0:
            for parameter in model.parameters():
                parameter.grad /= divisor
            if clip:
                scaler.unscale_(optimizer)
                clip(model.parameters())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return losses, model.state_dict()


def assert_like(managed, plain):
    losses, weights = plain
    assert managed.losses == losses
    assert same(managed.weights, weights)


def clip(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.1)


class Clipping(Classifier):
    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer, clip_grads=clip)
        return loss


def test_losses_and_weights_equal_a_plain_loops():
    periods = {"validation_period": Batch(3), "checkpoint_period": Batch(4)}
    managed = fit(Classifier, 12, reporting_period=Batch(5), **periods)
    assert_like(managed, plain_loop(12))
    assert managed.record.series("loss").step.tolist() == list(range(1, 13))


def test_a_bare_tensor_is_the_loss_and_gradients_are_clipped():
    assert_like(fit(Clipping, 6), plain_loop(6, clip=clip))


@pytest.mark.parametrize(
    ("in_config", "in_wrap", "divisor"), [(True, None, 3), (False, None, 1), (True, False, 1)]
)
def test_gradients_accumulate(in_config, in_wrap, divisor):
    class Accumulating(Classifier):
        def __init__(self, context):
            self.context, self.trained_on, self.validated_on = context, [], []
            self.model = context.wrap_model(network())
            self.optimizer = context.wrap_optimizer(
                torch.optim.SGD(self.model.parameters(), lr=0.01),
                average_aggregated_gradients=in_wrap,
            )

    settings = {"aggregation_frequency": 3, "average_aggregated_gradients": in_config}
    managed = fit(Accumulating, 10, optimizations=settings, validation_period=Batch(2))
    assert_like(managed, plain_loop(10, window=3, divisor=divisor, make_optimizer=torch.optim.SGD))


def test_gradients_may_be_kept_unless_they_accumulate():
    class Keeping(Classifier):
        def train_batch(self, batch, epoch_idx, batch_idx):
            self.context.backward(loss := self.loss(batch))
            self.context.step_optimizer(self.optimizer, auto_zero_grads=False)
            return loss

    assert fit(Keeping, 1).trial.model[0].weight.grad.any()
    with pytest.raises(InvalidExperimentException, match="auto_zero_grads"):
        fit(Keeping, 1, init={"aggregation_frequency": 2})


def test_backward_takes_a_gradient_and_can_keep_the_graph():
    with pytorch.init() as context:
        value = torch.tensor([1.0, 2.0], requires_grad=True)
        squares = value**2
        context.backward(squares, torch.tensor([1.0, 10.0]), retain_graph=True)
        context.backward(squares.sum())
    assert value.grad.tolist() == [4.0, 44.0]


def scheduled(mode, frequency=1):
    class Scheduled(Classifier):
        def __init__(self, context):
            super().__init__(context)
            halving = lr_scheduler.ExponentialLR(self.optimizer, 0.5)
            self.scheduler = context.wrap_lr_scheduler(halving, mode, frequency)
            assert self.scheduler is halving
            self.steps_before = []

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.steps_before.append(self.scheduler.last_epoch)
            return super().train_batch(batch, epoch_idx, batch_idx)

    return Scheduled


@pytest.mark.parametrize(
    ("mode", "frequency", "window", "steps_before_each_batch"),
    [
        (Mode.STEP_EVERY_BATCH, 1, 1, "0123456789"),
        (Mode.STEP_EVERY_BATCH, 3, 1, "0001112223"),
        (Mode.STEP_EVERY_BATCH, 1, 2, "0022446688"),
        (Mode.STEP_EVERY_BATCH, 3, 2, "0000112222"),
        (Mode.STEP_EVERY_EPOCH, 1, 1, "00000111112"),
        (Mode.STEP_EVERY_EPOCH, 2, 1, "00000000001"),
        (Mode.STEP_EVERY_EPOCH, 1, 2, "00001111112"),
        (Mode.STEP_EVERY_OPTIMIZER_STEP, 1, 2, "0011223344"),
        pytest.param(Mode.STEP_EVERY_OPTIMIZER_STEP, 2, 2, "0000111122", id="t15"),
        (Mode.MANUAL_STEP, 1, 1, "000000"),
    ],
)
def test_schedulers_step_by_their_mode(mode, frequency, window, steps_before_each_batch):
    managed = fit(
        scheduled(mode, frequency),
        len(steps_before_each_batch),
        init={"aggregation_frequency": window},
    )
    assert "".join(map(str, managed.trial.steps_before)) == steps_before_each_batch


def test_a_checkpoint_amid_accumulation_resumes_exactly():
    trial_class = scheduled(Mode.STEP_EVERY_EPOCH)
    assert_resumes_exactly(trial_class, 13, [1, 5, 6], init={"aggregation_frequency": 3})


def test_a_scheduler_is_refused_where_it_could_not_work():
    with pytorch.init() as context:
        optimizer = torch.optim.SGD(network().parameters(), lr=1)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer)
        with pytest.raises(InvalidExperimentException, match="optimizer before"):
            context.wrap_lr_scheduler(plateau, Mode.MANUAL_STEP)
        context.wrap_optimizer(optimizer)
        with pytest.raises(InvalidExperimentException, match="MANUAL_STEP"):
            context.wrap_lr_scheduler(plateau, Mode.STEP_EVERY_EPOCH)
        with pytest.raises(TypeError, match="step_mode"):
            context.wrap_lr_scheduler(lr_scheduler.StepLR(optimizer, 1), 2)
        with pytest.raises(ValueError, match="frequency"):
            context.wrap_lr_scheduler(lr_scheduler.StepLR(optimizer, 1), Mode.MANUAL_STEP, 0)


def test_a_scheduler_stepped_by_a_callback_resumes_exactly():
    class OnPlateau(Classifier, pytorch.PyTorchCallback):
        def __init__(self, context):
            super().__init__(context)
            plateau = lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=1, threshold=0.9)
            self.scheduler = context.wrap_lr_scheduler(plateau, Mode.MANUAL_STEP)

        def build_callbacks(self):
            return {"plateau": self}

        def on_validation_end(self, metrics):
            self.scheduler.step(metrics["validation_loss"])

    unbroken = assert_resumes_exactly(OnPlateau, 10, [4, 5], validation_period=Batch(2))
    assert unbroken.trial.context.get_lr_scheduler().get_last_lr() == pytest.approx([1e-4])


class UsingAmp(Clipping):
    def __init__(self, context):
        context.experimental.use_amp()
        super().__init__(context)


class UsingApex(Clipping):
    def __init__(self, context):
        super().__init__(context)
        self.model, self.optimizer = context.configure_apex_amp(self.model, self.optimizer)


class ScalingByHand(Classifier):
    def __init__(self, context):
        self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu"))
        super().__init__(context)
        context.autocast_forward_pass(self.model)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.context.backward(self.scaler.scale(loss))
        self.scaler.unscale_(self.optimizer)
        self.context.step_optimizer(self.optimizer, clip, scaler=self.scaler)
        self.scaler.update()
        return loss


@pytest.mark.parametrize(
    ("trial_class", "settings", "dtype"),
    [
        (UsingAmp, None, torch.float16),
        (UsingApex, None, torch.float16),
        (ScalingByHand, None, torch.float16),
        (Clipping, {"precision": "fp16"}, torch.float16),
        (Clipping, {"mixed_precision": "O1"}, torch.float16),
        (Clipping, {"precision": "bf16"}, torch.bfloat16),
    ],
)
def test_half_precision_equals_a_plain_loops(trial_class, settings, dtype):
    assert_like(fit(trial_class, 8, optimizations=settings), plain_loop(8, clip=clip, dtype=dtype))


def test_a_loss_scale_that_has_backed_off_resumes_exactly():
    steep = variant(loss=lambda self, batch: 30 * Classifier.loss(self, batch))
    settings = {"precision": "fp16", "aggregation_frequency": 2}
    unbroken = assert_resumes_exactly(steep, 20, [7], optimizations=settings)
    assert unbroken.trial.context._updates.scaler.get_scale() < 2**16
    assert unbroken.trial.optimizer.state


def test_a_copy_of_a_half_precision_model_runs_its_own_weights():
    model = fit(Classifier, 1, optimizations={"precision": "bf16"}).trial.model
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert model(torch.ones(4)).any()
    assert not twin(torch.ones(4)).any()


def test_amp_and_scalers_come_before_the_model_and_exclude_one_another():
    with pytorch.init() as context:
        context.experimental.use_amp()
        with pytest.raises(InvalidExperimentException, match="a scaler already"):
            context.wrap_scaler(torch.amp.GradScaler("cpu"))
        context.wrap_model(network())
        with pytest.raises(InvalidExperimentException, match="use_amp before wrap_model"):
            context.experimental.use_amp()


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", None), ("bf16", torch.bfloat16)])
def test_compile_captures_the_model_and_keeps_its_keys(monkeypatch, precision, dtype):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    # The default backend would spend most of a minute in a C++ compiler.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    torch.compiler.reset()
    managed = fit(Classifier, 6, optimizations={"compile": True, "precision": precision})
    assert_like(managed, plain_loop(6, dtype=dtype))
    assert 1 <= len(graphs) <= 3
    assert all(graph.code.count("nn.linear(") == 2 for graph in graphs)


def test_two_models_and_their_optimizers_resume_exactly():
    class Pair(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.critic = context.wrap_model(nn.Linear(3, 1))
            momentum = torch.optim.SGD(self.critic.parameters(), lr=0.1, momentum=0.9)
            self.critics_optimizer = context.wrap_optimizer(momentum)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.context.backward(self.critic(self.model(batch[0]).detach()).square().mean())
            self.context.step_optimizer(self.critics_optimizer)
            # This leaves gradients on the critic, which its next step includes.
            self.context.backward(loss := self.critic(self.model(batch[0])).mean())
            self.context.step_optimizer(self.optimizer)
            return loss

    assert_resumes_exactly(Pair, 6, [3])


def test_lengths_and_periods_count_batches_or_epochs():
    managed = fit(
        Classifier,
        Epoch(3),
        validation_period=Epoch([1]),
        checkpoint_period=Batch([2, 7]),
        reporting_period=Epoch(2),
        step_zero_validation=True,
    )
    assert list(managed.reports("validation")) == [0, 5, 15]
    assert list(managed.reports("training")) == [2, 5, 7, 10, 15]
    assert sorted(managed.checkpoints) == [0, 2, 5, 7, 15]


def test_policy_none_saves_only_at_the_end():
    managed = fit(Classifier, 3, validation_period=Batch(0), checkpoint_policy="none")
    assert list(managed.reports("validation")) == [1, 2, 3]
    assert list(managed.checkpoints) == [3]


def test_test_mode_trains_validates_and_saves_once():
    managed = fit(Classifier, None, test_mode=True)
    assert managed.trial.trained_on == managed.trial.validated_on == [[0, 1, 2, 3]]
    assert list(managed.checkpoints) == [1]


def test_fit_needs_a_length():
    with pytest.raises(ValueError, match="max_length"):
        fit(Classifier, None)

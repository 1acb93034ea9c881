"""What a trial changes as it trains governs that training, and comes back after a resume."""

import functools
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch_support import (
    Classifier,
    assert_resumes_exactly,
    fit,
    flat,
    network,
    on_ranks,
    same,
    samples,
    variant,
)

from undeterred import client, pytorch
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import Batch, Epoch


def at_epoch_start(act):
    """A `build_callbacks` whose one hook calls `act(trial, epoch)`."""

    def build_callbacks(trial):
        class Hook(pytorch.PyTorchCallback):
            def on_training_epoch_start(self, epoch_idx):
                act(trial, epoch_idx)

        return {"hook": Hook()}

    return build_callbacks


class Window(data.Dataset):
    """`length` samples from `start` on."""

    def __init__(self):
        self.source, self.start, self.length = samples(60), 0, 12

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.source[self.start + index]


class Windowed(Classifier):
    options = {}  # noqa: RUF012

    def build_training_data_loader(self):
        self.window = Window()
        return data.DataLoader(self.window, 4, **self.options)

    def train_batch(self, batch, epoch_idx, batch_idx):
        vars(self).setdefault("epochs", []).append(epoch_idx)
        return super().train_batch(batch, epoch_idx, batch_idx)


def move_window(trial, epoch):
    trial.window.start, trial.window.length = 10 * epoch, (12, 20, 4, 10)[epoch]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_epochs_of_changing_data_are_those_of_a_hand_written_loop(options):
    trial_class = variant(Windowed, options=options, build_callbacks=at_epoch_start(move_window))
    result = fit(trial_class, Epoch(4), validation_period=Epoch(1))

    by_hand = type("Holder", (), {"window": Window()})
    expected = []
    for epoch in range(4):
        move_window(by_hand, epoch)
        expected += [(epoch, batch[2].tolist()) for batch in data.DataLoader(by_hand.window, 4)]
    assert list(zip(result.trial.epochs, result.trial.trained_on, strict=True)) == expected
    validated = {step: report["epochs"] for step, report in result.reports("validation").items()}
    assert validated == {3: 1, 8: 2, 9: 3, 12: 4}


def test_a_schedule_by_epochs_follows_their_lengths():
    class Scheduled(Windowed):
        build_callbacks = at_epoch_start(move_window)

        def __init__(self, context):
            super().__init__(context)
            halving = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
            context.wrap_lr_scheduler(halving, pytorch.LRScheduler.StepMode.STEP_EVERY_EPOCH)

        def train_batch(self, batch, epoch_idx, batch_idx):
            rate = self.optimizer.param_groups[0]["lr"]
            return {**super().train_batch(batch, epoch_idx, batch_idx), "rate": rate}

    result = fit(Scheduled, Epoch(4))
    assert result.record.series("rate").value.tolist() == [0.01 / 2**e for e in result.trial.epochs]


def thirds_on_each_rank():
    """Five batches do not divide among two ranks, so a pass outlasts its epoch's share."""

    def only_a_third(trial, epoch):
        trial.sampler.weights = (torch.arange(30) // 10 == epoch).double()

    class Curriculum(Classifier):
        build_callbacks = at_epoch_start(only_a_third)

        def build_training_data_loader(self):
            self.sampler = data.WeightedRandomSampler(torch.ones(30), 20)
            return data.DataLoader(samples(30), 4, sampler=self.sampler)

    class Unfreezing(Classifier):
        build_callbacks = at_epoch_start(lambda t, epoch: t.net[0].requires_grad_(epoch > 0))

        def make_model(self):
            self.net = network()
            self.net[0].requires_grad_(False)
            return self.net

        def make_optimizer(self):
            return torch.optim.SGD(self.net.parameters(), 0.1)

    class Bypassing(Unfreezing):
        def loss(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    weights = [fit(trial_class, 5).weights for trial_class in (Unfreezing, Bypassing)]
    return fit(Curriculum, Epoch(3)).trial.trained_on, weights


def test_on_two_ranks_a_hook_governs_its_epoch_and_every_gradient_is_averaged():
    results, _ = on_ranks(2, thirds_on_each_rank)
    torch.manual_seed(0)
    net, batches = network(), list(data.DataLoader(samples(20), 4)) * 2
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(5):
        net[0].requires_grad_(step >= 3)
        # The change of the second epoch is not to the data, so its passes run on.
        for features, labels, _ in batches[2 * step : 2 * step + 2]:
            (nn.functional.cross_entropy(net(features), labels) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    for trained_on, weights in results:
        assert [{i // 10 for i in batch} for batch in trained_on] == [{n // 3} for n in range(9)]
        torch.testing.assert_close(weights, [net.state_dict()] * 2)


def test_a_layer_that_a_hook_puts_in_eval_mode_stays_so_through_its_epoch():
    trial_class = variant(
        make_model=lambda self: nn.Sequential(nn.BatchNorm1d(4), network()),
        build_callbacks=at_epoch_start(lambda trial, epoch: trial.model[0].train(epoch != 1)),
    )
    unbroken = assert_resumes_exactly(trial_class, 15, [7], validation_period=Batch(2))
    assert unbroken.weights["0.num_batches_tracked"] == 10


class Lazy(Classifier):
    """Its first batch fetches a file and scales the weights, under one flag."""

    folder = None
    is_ready = False

    def train_batch(self, batch, epoch_idx, batch_idx):
        if not self.is_ready:
            Path(self.folder, "factor").write_text("0.5")
            self.model[0].weight.data /= batch[0].std()
            self.notes, self.is_ready = Path(self.folder, "notes").open("a"), True  # noqa: SIM115
        print(batch_idx, file=self.notes)
        self.context.run.log({"factor": float(Path(self.folder, "factor").read_text())}, batch_idx)
        return super().train_batch(batch, epoch_idx, batch_idx)


def test_set_up_in_the_first_batch_is_done_again_on_a_new_machine(tmp_path_factory):
    def elsewhere():
        return variant(Lazy, folder=tmp_path_factory.mktemp("machine"))

    unbroken = fit(elsewhere(), 9, checkpoint_period=Batch(3))
    uuid = unbroken.checkpoints[3].uuid
    for length in (6, 9):
        resumed = fit(elsewhere(), length, latest_checkpoint=uuid)
        uuid = resumed.checkpoints[length].uuid
    assert same(resumed.weights, unbroken.weights)
    assert resumed.record.series("factor").step.tolist() == [6, 7, 8]


class Decoding(data.Dataset):
    """It opens its source with the first sample, keeps what it decodes, and counts its reads."""

    def __init__(self):
        self.is_open, self.decoded, self.reads = False, {}, np.zeros(20)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if not self.is_open:
            os.environ["SOURCE"], self.is_open = "open", True
        assert os.environ["SOURCE"] == "open"
        self.reads[index] += 1
        image = self.decoded.setdefault(index, torch.full((2**17,), index / 20))
        return image[:4] * float(self.reads[index]), index % 3, index


def test_a_cache_a_frozen_model_and_an_excluded_attribute_are_not_saved(monkeypatch):
    class Distilling(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.teacher, self.scratch = nn.Linear(500, 500), torch.zeros(2**18)
            context.exclude_from_checkpoint("scratch")

        def build_training_data_loader(self):
            monkeypatch.setenv("SOURCE", "closed")
            return data.DataLoader(Decoding(), 4)

        def loss(self, batch):
            self.scratch += 1
            return super().loss(batch)

    unbroken = assert_resumes_exactly(Distilling, 12, [7])
    folder = Path(unbroken.checkpoints[7].download())
    assert (folder / "found_state.zip").stat().st_size < 20_000
    assert "models_state_dict" in torch.load(folder / "state_dict.pth", weights_only=True)


def test_a_layer_and_an_optimizer_that_training_adds_come_back():
    def grow(trial, epoch):
        if epoch == 1:
            trial.model.append(nn.Linear(3, 3))
            trial.optimizer = trial.context.wrap_optimizer(
                torch.optim.SGD(trial.model.parameters(), 0.1, momentum=0.9)
            )

    assert_resumes_exactly(variant(build_callbacks=at_epoch_start(grow)), 12, [3, 7])


def test_weights_that_the_first_epochs_hook_sets_govern_the_rest_of_it_after_a_resume():
    class Curriculum(Classifier):
        build_callbacks = at_epoch_start(lambda trial, epoch: trial.sampler.weights[:10].zero_())

        def build_training_data_loader(self):
            self.sampler = data.WeightedRandomSampler(torch.ones(20), 20)
            return data.DataLoader(samples(20), 4, sampler=self.sampler)

    assert min(flat(assert_resumes_exactly(Curriculum, 5, [2]).trial.trained_on)) >= 10


def test_a_mined_array_too_large_to_mark_is_still_replayed():
    class Ranked(data.Sampler):
        def __init__(self):
            self.scores = np.zeros(2**21)

        def __len__(self):
            return 20

        def __iter__(self):
            return iter(self.scores[:20].argsort(kind="stable").tolist())

    class Mining(Classifier):
        def rescore(self, epoch):
            self.sampler.scores[:20] = torch.rand(20).numpy()

        build_callbacks = at_epoch_start(rescore)

        def build_training_data_loader(self):
            self.sampler = Ranked()
            return data.DataLoader(samples(20), 4, sampler=self.sampler)

    assert_resumes_exactly(Mining, 14, [7, 12])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_made_with_the_first_sample_resumes(workers):
    class Jittering(Window):
        def __init__(self):
            super().__init__()
            self.rng = None

        def __getitem__(self, index):
            self.rng = self.rng or np.random.default_rng(torch.initial_seed())
            features, *rest = super().__getitem__(index)
            return features + self.rng.random(), *rest

    loader = lambda: data.DataLoader(Jittering(), 4, num_workers=workers)  # noqa: E731
    assert_resumes_exactly(variant(training=loader), 5, [2])


def test_a_generator_that_cannot_be_saved_is_named_once(caplog):
    class Endless(Classifier):
        def make_model(self):
            self.factors = (1 / n for n in range(1, 100))
            return network()

        def loss(self, batch):
            return super().loss(batch) * next(self.factors)

    fit(Endless, 4, checkpoint_period=Batch(1))
    warnings = [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]
    assert [text.split()[0] for text in warnings] == ["trial.factors"]


def test_a_sparse_buffer_beside_a_large_one_is_saved():
    def make_model(self):
        model = network()
        model.register_buffer("adjacency", torch.eye(5).to_sparse_csr())
        model.register_buffer("features", torch.zeros(2**21))
        return model

    folder = fit(variant(make_model=make_model), 2).checkpoints[2].download()
    (saved,) = torch.load(Path(folder, "state_dict.pth"))["models_state_dict"]
    assert torch.equal(saved["adjacency"].to_dense(), torch.eye(5))


def shard_after_wrapping():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Sharded(Classifier):
        def make_optimizer(self):
            fully_shard(self.model.module, mesh=init_device_mesh("cpu", (2,)))
            return super().make_optimizer()

    with pytest.raises(InvalidExperimentException) as refusal:
        fit(Sharded, 2)
    return str(refusal.value)


def test_a_sharded_model_is_refused():
    messages, _ = on_ranks(2, shard_after_wrapping)
    assert all("The model FSDPSequential is sharded (DTensor)" in text for text in messages)


@pytest.mark.parametrize(
    ("gpus", "expected"), [(["GPU-1"], "holds a GPU, but PyTorch"), ([], "cpu")]
)
def test_a_managed_trial_uses_exactly_the_gpus_that_it_holds(monkeypatch, gpus, expected):
    from undeterred import core
    from undeterred.pytorch import _parallel

    monkeypatch.setattr(_parallel, "managed_spec", lambda: type("Spec", (), {"gpu_uuids": gpus}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: not gpus)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    try:
        outcome = str(_parallel.device_of(core.DistributedContext.alone()))
    except InvalidExperimentException as error:
        outcome = str(error)
    assert expected in outcome


TUNED = """
import os
import torch
from torch_support import Classifier, network
from undeterred import pytorch

class Tuned(Classifier):
    def __init__(self, context):
        super().__init__(context)
        self.weight, self.steps = context.get_hparam("weight"), 0
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 4)
        context.wrap_lr_scheduler(cosine, pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH)

    def make_model(self):
        model = network()
        model.register_buffer("temperature", torch.tensor(self.context.get_hparam("temperature")))
        model.register_buffer("projection", torch.rand(3))
        return model

    def make_optimizer(self):
        settings = {name: self.context.get_hparam(name) for name in ("lr", "weight_decay")}
        return torch.optim.Adam(self.model.parameters(), **settings)

    def train_batch(self, batch, epoch_idx, batch_idx):
        group, model = self.optimizer.param_groups[0], self.model
        used = {"lr": group["lr"], "weight_decay": group["weight_decay"], "weight": self.weight}
        used |= {"steps": self.steps, "temperature": model.temperature}
        used |= {"projection": model.projection[0]}
        self.weight, self.steps = self.weight / 2, self.steps + 1
        super().train_batch(batch, epoch_idx, batch_idx)
        return {**used, "moments": self.optimizer.state[model[0].bias]["step"]}

class Unfindable(Classifier):
    def loss(self, batch):
        os.environ["CALLS"] = os.environ.get("CALLS", "") + "x" * self.model.training
        if len(os.environ["CALLS"]) == 9 and not self.context.get_initial_batch():
            os._exit(1)
        is_late = self.context.current_train_batch() >= 6
        return super().loss(batch) * (len(os.environ["CALLS"]) if is_late else 1)
"""


@pytest.fixture
def run(project):
    project.write("torch_support.py", Path(Classifier.loss.__code__.co_filename).read_text())
    project.write("tuned.py", TUNED)
    return project.run


def first_values(trial_id, step):
    trial = client.get_trial(trial_id)
    names = ("lr", "weight_decay", "weight", "temperature", "steps", "moments", "projection")
    curves = {name: trial.series(name) for name in names}
    return {name: curve.value[curve.step == step].item() for name, curve in curves.items()}


def test_a_warm_start_and_a_fork_use_the_hyperparameters_that_they_list(run):
    from support import undeterred

    old = {"lr": 0.5, "weight_decay": 0.0, "weight": 8.0, "temperature": 1.0}
    new = {"lr": 0.25, "weight_decay": 0.125, "weight": 2.0, "temperature": 3.0}
    searcher = {"metric": "validation_loss", "max_length": {"batches": 4}}
    run = functools.partial(run, entrypoint="tuned:Tuned")
    run(hyperparameters=old, searcher=searcher)
    projection = first_values(1, 1)["projection"]

    seed = {"experiment_seed": 8}
    run(hyperparameters=new, searcher={**searcher, "source_trial_id": 1}, reproducibility=seed)
    assert first_values(2, 1) == {**new, "steps": 0, "moments": 5, "projection": projection}

    changes = ["searcher.max_length.batches=5", "hyperparameters.weight=2.0"]
    changes += ["hyperparameters.temperature=3.0"]
    undeterred("trial", "fork", 1, *flat(("--config", change) for change in changes))
    expected = {"weight": 2.0, "temperature": 3.0, "steps": 4, "projection": projection}
    assert first_values(3, 5).items() >= expected.items()


def test_state_that_cannot_be_found_gets_the_verdict_differs(run):
    run(
        entrypoint="tuned:Unfindable",
        searcher={"metric": "validation_loss", "max_length": {"batches": 10}},
        min_checkpoint_period={"batches": 5},
        scheduling_unit=1,
        max_restarts=1,
    )
    (resume,) = client.get_trial(1).resumes
    assert (resume.step, resume.verdict) == (5, "differs")
    assert (resume.difference.step, resume.difference.name) == (7, "loss")

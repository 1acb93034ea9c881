"""Scripts as people write them, cut short and run again. Lightning alone gives the answers."""

import contextlib
import functools
import itertools
import random
import shutil
import sys

import lightning
import pytest
import torch
import torchmetrics
from bridge_support import attempt, checkpoints, curve, pause, points
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from lightning_trial_support import QUIET, Noisy
from torch.nn.utils import prune
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, random_split

from undeterred.clearml import TaskTypes
from undeterred.errors import InvalidExperimentException
from undeterred.lightning import DetCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
# Outside every object that a checkpoint restores.
TRAINED = []
ACTIONS = {}


class Net(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.lr = lr
        self.backbone = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        self.head = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 2))

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)

    def train_dataloader(self):
        return DataLoader(Noisy(), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Noisy(), 4)

    test_dataloader = val_dataloader

    def error(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        rows = torch.cat([part[0] if isinstance(part, list) else part for part in parts])
        return (self.head(self.backbone(rows)) - rows).square().mean()

    def training_step(self, batch):
        TRAINED.append(self.global_step)
        ACTIONS.pop(len(TRAINED), int)()
        loss = self.error(batch)
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch):
        self.log("error", self.error(batch), batch_size=1)

    test_step = validation_step


def run(script, context=None):
    def trainer(*others, **settings):
        ours = [DetCallback(context)] if context else []
        return lightning.Trainer(**QUIET | {"max_epochs": 4} | settings, callbacks=[*ours, *others])

    TRAINED.clear()
    lightning.seed_everything(0, verbose=False)
    return script(trainer)


def check(script, *stops, repeats=None):
    """Each stop is the number of an attempt's batch: a crash, or a pause if it is negative."""
    expected = run(script)
    batches = len(TRAINED)
    with attempt("unbroken") as context:
        torch.testing.assert_close(run(script, context), expected, rtol=0, atol=0)
    trained = 0
    for stop in stops:
        with pytest.raises((SystemExit, ZeroDivisionError)), attempt("broken") as context:
            ACTIONS[abs(stop)] = functools.partial(pause, context) if stop < 0 else lambda: 1 / 0
            run(script, context)
        trained += len(TRAINED)
    for _ in range(2):  # The second follows a failure after the last fit.
        with attempt("broken") as context:
            torch.testing.assert_close(run(script, context), expected, rtol=0, atol=0)
        trained += len(TRAINED)
    assert points(2) == points(1)
    if repeats is not None:
        assert trained - batches == repeats


def fitted(trainer, model=None, *data, **options):
    model = model or Net()
    trainer.fit(model, *data, **options)
    return model.state_dict(), dict(trainer.callback_metrics), torch.rand(1)


def test_fine_tuning_and_an_accumulation_schedule():
    def script(trainer):
        schedule = callbacks.GradientAccumulationScheduler({0: 1, 1: 2, 3: 3})
        others = callbacks.BackboneFinetuning(1), schedule, callbacks.TQDMProgressBar()
        return fitted(trainer(*others, enable_progress_bar=True))

    check(script, -2, -4, 4, -1, repeats=2)


def test_a_checkpoint_that_names_a_moved_class_is_resumed():
    class Typed(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["kind"] = TaskTypes.testing

        def on_load_checkpoint(self, checkpoint):
            loaded.append(checkpoint["kind"])

    def script(trainer):
        trainer(max_epochs=2).fit(Typed())

    loaded, old = [], "undeterred.clearml._options"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, old, sys.modules[TaskTypes.__module__])
        patch.setattr(TaskTypes, "__module__", old)
        with pytest.raises(SystemExit), attempt("moved") as context:
            ACTIONS[2] = functools.partial(pause, context)
            run(script, context)
    with attempt("moved") as context:
        run(script, context)
    assert loaded == [TaskTypes.testing]


def test_state_that_is_declared_nowhere():
    class Scaling(lightning.Callback):
        def on_train_start(self, trainer, model):
            self.noise, self.epochs = random.Random(1), 0

        def on_train_epoch_start(self, trainer, model):
            self.epochs += 1
            model.scale = self.noise.random() * self.epochs
            if self.epochs == 2:
                model.backbone.requires_grad_(True).eval()
                trainer.optimizers[0].add_param_group({"params": model.backbone.parameters()})

    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.backbone.requires_grad_(False)
            self.seen, self.mean = 0, torchmetrics.MeanMetric()

        def training_step(self, batch):
            self.seen += 1
            loss = super().training_step(batch)
            self.mean(loss.detach())
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss * self.scale / self.seen

    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.order = torch.Generator().manual_seed(3)

        def train_dataloader(self):
            return DataLoader(Noisy(), 2, shuffle=True, generator=self.order)

    check(lambda trainer: fitted(trainer(Scaling()), Counting(), Data()), -2, -4, -2, 3, repeats=3)


@pytest.mark.parametrize("period", [1, 2])
def test_loaders_that_reload(period):
    class Growing(Net):
        def train_dataloader(self):
            rows = torch.randn(6 + 2 * self.current_epoch, 2) + self.head[1].bias.detach()
            return DataLoader(rows, 2, shuffle=True)

        def val_dataloader(self):
            return DataLoader(torch.randn(4, 2), 4)

    def script(trainer):
        return fitted(trainer(reload_dataloaders_every_n_epochs=period), Growing())

    check(script, -2, -3, 7, -7)


class Shuffled(IterableDataset):
    """Draws from the generator that dropout draws from."""

    def __iter__(self):
        waiting = [torch.full((2,), float(n)) for n in range(10)]
        while waiting:
            yield waiting.pop(torch.randint(len(waiting), ()).item()) + random.random()


class Positioned:
    def __init__(self):
        self.done = 0

    def __len__(self):
        return 4

    def __iter__(self):
        while True:
            self.done += 1
            yield torch.tensor([[1.0, self.done], [self.done % 3, 0]])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize(
    "loaders",
    [
        lambda: [{n: DataLoader(Subset(Noisy(), range(n)), 2, shuffle=True) for n in (4, 10)}],
        lambda: [DataLoader(Shuffled(), 2)],
        lambda: [Positioned()],
    ],
    ids=["combined", "stream", "stateful"],
)
def test_loaders_go_on_where_they_were(loaders):
    def script(trainer):
        return fitted(trainer(max_epochs=3), Net(), *loaders())

    check(script, -3, -5, -2, repeats=0)


def test_persistent_workers_go_on_without_reading_earlier_epochs_again(tmp_path):
    class Counting(Noisy):
        def __init__(self, name):
            self.name, self.reads = name, 0

        def __getitem__(self, index):
            self.reads += 1
            with (tmp_path / self.name).open("a") as file:
                file.write(f"{self.reads} ")
            return super().__getitem__(index) + self.reads / 10

    def script(trainer):
        options = {"num_workers": 1, "persistent_workers": True}
        loaders = (DataLoader(Counting(name), 4, shuffle=True, **options) for name in "tv")
        return fitted(trainer(max_epochs=6, num_sanity_val_steps=0), Net(), *loaders)

    check(script, -9, 2, repeats=1)
    # The two unbroken runs and the first attempt read the third epoch, and no restart does.
    assert [(tmp_path / name).read_text().split().count("20") for name in "tv"] == [3, 3]


def test_gradients_that_are_accumulated_by_hand():
    class Manual(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.head, self.backbone)]

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch))
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                optimizer.step()
                optimizer.zero_grad()

    check(lambda trainer: fitted(trainer(max_epochs=2), Manual()), -3, repeats=0)


def test_what_replaces_a_scheduler_or_a_parameter_restarts_from_before_that():
    class Pruning(lightning.Callback):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                prune.l1_unstructured(model.head[1], "bias", 1)
            elif trainer.current_epoch == 2:
                prune.remove(model.head[1], "bias")

    def script(trainer):
        return fitted(trainer(Pruning(), callbacks.StochasticWeightAveraging(0.1, 4), max_epochs=5))

    check(script, -6, 14)


@pytest.mark.parametrize("habit", ["hook", "iterator"])
def test_what_cannot_be_saved_restarts_from_before_it(habit):
    class Late(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1 and habit == "hook":
                self.head[1].weight.register_hook(lambda gradient: gradient.clamp(min=0))
            elif self.current_epoch == 1:
                self.scales = (1 / n for n in itertools.count(1))

        def training_step(self, batch):
            return super().training_step(batch) * next(getattr(self, "scales", iter([1])))

    expected = run(lambda trainer: fitted(trainer(max_epochs=3), Late()))
    with pytest.raises(SystemExit), attempt() as context:
        ACTIONS[9] = functools.partial(pause, context)
        run(lambda trainer: fitted(trainer(max_epochs=3), Late()), context)
    with attempt() as context:
        result = run(lambda trainer: fitted(trainer(max_epochs=3), Late()), context)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert list(range(4, 12)) == TRAINED


def test_a_stage_that_starts_from_the_scripts_own_file(tmp_path):
    def script(trainer):
        (first := trainer(max_epochs=1)).fit(Net())
        first.save_checkpoint(tmp_path / "first.ckpt")
        (second := trainer(max_epochs=3)).fit(model := Net(), ckpt_path=tmp_path / "first.ckpt")
        return model.state_dict(), second.global_step

    check(script, -6, 5, repeats=3)
    assert [step for step, _ in curve(2, "loss_step")] == list(range(1, 13))


def test_a_script_that_resumes_by_itself_is_resumed_exactly(tmp_path):
    def script(trainer):
        folder = tmp_path / str(next(folders))
        own = callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
        return fitted(trainer(own, max_epochs=2, enable_checkpointing=True), ckpt_path="last")

    folders = itertools.chain((0, 1), itertools.repeat(2))
    check(script, 3, 7, repeats=3 + 3)  # The first crash precedes any checkpoint of the trial.


def test_stages_with_early_stopping_a_tuner_and_the_best_model(tmp_path):
    def script(trainer):
        model, results = Net(), []
        model.backbone.requires_grad_(False)
        stopping = callbacks.EarlyStopping("error", min_delta=1e9, patience=1)
        results += [fitted(trainer(stopping, max_epochs=9), model)[1]]
        model.backbone.requires_grad_(True)
        # Each attempt has a new folder, as on another machine.
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        best = callbacks.ModelCheckpoint(
            tmp_path / f"out/{next(folders)}", monitor="error", mode="max"
        )
        second = trainer(best, max_epochs=2, enable_checkpointing=True, default_root_dir=tmp_path)
        results += second.test(model, verbose=False)
        with contextlib.ExitStack() as stack:
            stack.callback(TRAINED.__setitem__, slice(None), [*TRAINED])
            stack.callback(ACTIONS.update, {key: ACTIONS.pop(key) for key in [*ACTIONS]})
            Tuner(second).lr_find(model, min_lr=1e-3, max_lr=0.1, num_training=14)
        second.fit(model)
        second.fit_loop.max_epochs = 4
        results += [fitted(second, model)[1]]
        results += second.test(ckpt_path="best", verbose=False)
        return model.state_dict(), results

    folders = itertools.count()
    check(script, 7, 6, -3, -7, 4, repeats=3 + 2 + 2)
    assert [step for step, _ in curve(2, "loss_step")] == list(range(1, 25))


def folds(trainer, numbers=range(3)):
    rows, results = TensorDataset(torch.arange(24.0).reshape(12, 2) / 9), []
    for fold in numbers:
        lightning.seed_everything(fold, verbose=False)
        kept = Subset(rows, [n for n in range(12) if n % 3 != fold])
        loaders = DataLoader(kept, 4, shuffle=True), DataLoader(Subset(rows, range(fold, 12, 3)), 4)
        model, made = Net(), trainer(max_epochs=2, enable_progress_bar=True)
        made.fit(model, *loaders)
        results += [model.state_dict(), made.test(model, loaders[1], verbose=False)]
    return results


def test_a_new_model_for_each_fold():
    check(folds, 5, -3, 3, repeats=1 + 2)
    assert [step for step, _ in curve(2, "error", "test")] == [4, 8, 12]
    assert checkpoints(2)[12].metadata["depends_on"] == [checkpoints(2)[n].uuid for n in (4, 8)]


def test_a_script_may_skip_the_folds_that_it_has_done():
    with pytest.raises(ZeroDivisionError), attempt() as context:
        ACTIONS[8] = lambda: 1 / 0
        run(folds, context)
    with attempt() as context:
        results = run(functools.partial(folds, numbers=(1, 2)), context)
    assert len(TRAINED) == 2 + 4
    torch.testing.assert_close(results, run(folds)[2:], rtol=0, atol=0)


def test_a_fit_whose_checkpoint_is_gone_is_trained_again(caplog):
    with attempt() as context:
        expected = run(folds, context)
    before = curve(1, "loss_step")
    checkpoints(1)[8].delete()
    with attempt() as context:
        torch.testing.assert_close(run(folds, context), expected, rtol=0, atol=0)
    assert (len(TRAINED), curve(1, "loss_step")) == (8, before)
    assert "of an earlier fit, is gone" in caplog.text


def test_a_split_that_comes_out_otherwise_is_not_resumed(caplog):
    def script(trainer):
        order = torch.Generator().manual_seed(next(seeds))
        parts = random_split(torch.arange(24.0).reshape(12, 2), [8, 4], order)
        return fitted(trainer(max_epochs=2), Net(), *(DataLoader(part, 2) for part in parts))

    seeds = iter((1, 2, 2))
    with pytest.raises(ZeroDivisionError), attempt() as context:
        ACTIONS[6] = lambda: 1 / 0
        run(script, context)
    with attempt() as context:
        torch.testing.assert_close(run(script, context), run(script), rtol=0, atol=0)
    assert "If the data is drawn or split at random, seed it" in caplog.text
    assert [step for step, _ in curve(1, "loss_step")] == list(range(1, 9))


def test_a_fork_that_could_not_be_exact_is_refused():
    def script(trainer):
        return fitted(trainer(callbacks.StochasticWeightAveraging(0.1, 2)))

    with pytest.raises(SystemExit), attempt() as context:
        ACTIONS[7] = functools.partial(pause, context)
        run(script, context)
    with pytest.raises(InvalidExperimentException, match="Use a warm start"):  # noqa: SIM117
        with attempt(continued=True) as context:
            run(script, context)


def test_a_fit_that_the_searcher_would_cut_short_is_refused():
    searcher = {"metric": "error", "time_metric": "epochs", "max_time": 2}
    refusal = pytest.raises(InvalidExperimentException, match="would be cut short")
    with refusal, attempt(judged=True, **searcher) as context:
        run(folds, context)
    assert len(TRAINED) == 4


def test_a_warm_start_gives_each_new_model_the_weights_and_moments_under_its_own_rate():
    class Noting(lightning.Callback):
        def on_train_start(self, trainer, model):
            state = trainer.optimizers[0].state_dict()
            steps = {float(moments["step"]) for moments in state["state"].values()}
            starts.append((model.head[1].bias.tolist(), steps, state["param_groups"][0]["lr"]))

    def script(trainer):
        for model in (first := Net(0.01), first, Net(0.02)):
            trainer(Noting(), max_epochs=1).fit(model)

    starts = []
    with attempt() as context:
        bias = run(lambda trainer: fitted(trainer(max_epochs=1)), context)[0][
            "head.1.bias"
        ].tolist()
    with attempt("second", source=checkpoints(1)[4].uuid) as context:
        run(script, context)
    assert (starts[0], starts[2]) == ((bias, {4}, 0.01), (bias, {4}, 0.02))
    assert starts[1][0] != bias
    assert starts[1][1:] == (set(), 0.01)

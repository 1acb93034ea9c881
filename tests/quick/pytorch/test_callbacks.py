from pathlib import Path

import hook_table
import pytest
import torch
from torch_support import Classifier, by_step, fit, samples, stored_state, variant

import undeterred
from undeterred import Range, Schedule, client, pytorch
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import Batch


def recorder(base, calls):
    """A callback that overrides every hook, and notes each call's name and arguments."""

    def hook(name):
        def note(self, *args, **kwargs):
            calls.append((name, *args, *kwargs.values()))
            return {"kept": 1} if name == "state_dict" else None

        return note

    return type("Recorder", (base,), {n: hook(n) for n in vars(base) if n[0] != "_"})()


def names(calls):
    return [name.removeprefix("on_") for name, *_ in calls]


def watched(base, calls):
    """Two batches an epoch, and one to validate."""

    class Watched(Classifier):
        def __init__(self, context):
            super().__init__(context)
            context.wrap_lr_scheduler(
                torch.optim.lr_scheduler.StepLR(self.optimizer, 1),
                pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH,
            )

        def build_callbacks(self):
            return {"recorder": recorder(base, calls)}

        def build_training_data_loader(self):
            calls.append(("LOADERS",))
            return pytorch.DataLoader(samples(8), batch_size=4)

        def build_validation_data_loader(self):
            return pytorch.DataLoader(samples(4), batch_size=4)

        def loss(self, batch):
            calls.append(("BATCH",))
            return super().loss(batch)

    return Watched


def test_pytorch_callback_hooks_fire_in_determineds_order():
    calls = []
    trial_class = watched(pytorch.PyTorchCallback, calls)
    first = fit(trial_class, 2)
    uuid = first.checkpoints[2].uuid
    assert names(calls) == [
        *("trial_startup", "LOADERS", "training_start", "training_epoch_start"),
        *("BATCH", "before_optimizer_step") * 2,
        *("training_epoch_end", "training_workload_end"),
        *("validation_step_start", "validation_start", "validation_epoch_start", "BATCH"),
        *("validation_epoch_end", "validation_step_end", "validation_end"),
        *("state_dict", "checkpoint_save_start", "checkpoint_end", "checkpoint_write_end"),
        *("checkpoint_upload_end", "trial_shutdown"),
    ]
    given = {name: arguments for name, *arguments in calls}
    assert given["on_trial_startup"] == [0, None]
    assert given["on_checkpoint_upload_end"] == [uuid]
    averages, batches = given["on_training_workload_end"]
    assert [batch["loss"].item() for batch in batches] == first.losses
    assert averages["loss"] == sum(first.losses) / 2
    loss = first.reports("validation")[2]["validation_loss"]
    assert given["on_validation_epoch_end"] == [[{"validation_loss": loss}]]

    calls.clear()
    fit(trial_class, 3, latest_checkpoint=uuid)
    assert calls[0] == ("on_trial_startup", 2, uuid)
    assert names(calls[1:3]) == ["LOADERS", "checkpoint_load_start"]
    assert calls[3:6] == [
        ("load_state_dict", {"kept": 1}),
        ("on_training_start",),
        ("on_training_epoch_start", 1),
    ]


def test_callback_hooks_fire_in_order_and_update_hooks_only_on_updates():
    calls = []
    trial_class = watched(undeterred.Callback, calls)
    first = fit(trial_class, 2, init={"aggregation_frequency": 2})
    start = ("pre_setup", "setup", "post_setup", "LOADERS", "enter_fit")
    batch = (
        *("train_batch_start", "train_step_start", "BATCH"),
        *("before_forward", "after_forward", "before_backward", "after_backward"),
    )
    assert names(calls) == [
        *(*start, "fit_start", "enter_train", "train_start", "train_epoch_start"),
        *(*batch, "train_step_end", "train_batch_end"),
        *(*batch, "before_optimizer_step", "after_optimizer_step"),
        *("before_optimizer_zero_grad", "after_optimizer_zero_grad"),
        *("before_scheduler_step", "after_scheduler_step") * 2,
        *("train_step_end", "train_batch_end", "train_epoch_end", "train_metrics", "train_end"),
        *("enter_validate_all", "enter_validate", "validate_start", "validate_epoch_start"),
        *("validate_batch_start", "validate_step_start", "BATCH"),
        *("validate_step_end", "validate_batch_end"),
        *("validate_epoch_end", "validate_metrics", "validate_end", "run_validation"),
        *("state_dict", "save_trainer_state"),
        *("save_checkpoint", "postprocess_checkpoint", "after_save_checkpoint"),
        *("checkpoint_stored", "fit_end", "finalize"),
    ]

    calls.clear()
    fit(trial_class, 2, latest_checkpoint=first.checkpoints[2].uuid)
    assert names(calls) == [
        *(*start, "before_load_checkpoint", "preprocess_checkpoint", "load_state_dict"),
        *("load_checkpoint", "load_trainer_state", "fit_start", "fit_end", "finalize"),
    ]


@pytest.mark.parametrize("base", [undeterred.Callback, pytorch.PyTorchCallback])
def test_hooks_fire_in_the_order_of_the_docs(base):
    calls = []
    one_batch = variant(watched(base, calls), training=lambda: pytorch.DataLoader(samples(4), 4))
    first = fit(one_batch, 1)
    calls.clear()
    fit(one_batch, 2, latest_checkpoint=first.checkpoints[1].uuid)
    older_names = ("on_validation_step_start", "on_validation_step_end", "on_checkpoint_end")
    fired = [name for name, *_ in calls if name.islower() and name not in older_names]
    assert fired == hook_table.order(base.__name__, without=("Error",))


def test_fit_takes_schedules_and_a_trainer_takes_callbacks_of_both_kinds():
    validated, steps = [], []

    class Old(pytorch.PyTorchCallback):
        def on_validation_end(self, metrics):
            validated.append(context.current_train_batch() + 1)

    class New(undeterred.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            if batch_idx in (trainer.schedule.checkpoint_steps or ()):
                steps.append(trainer.global_step + 1)

    with pytorch.init() as context:
        trainer = pytorch.Trainer(Classifier(context), context, callbacks=[Old(), New()])
        trainer.fit(
            max_length=Batch(12),
            checkpoint_period=Schedule([Range(1, 3), Range(3, 100, 4)]),
            validation_period=pytorch.Epoch(Range(1, 2)),
            checkpoint_policy="none",
        )
    assert sorted(by_step(client.get_trial(trainer.run.id))) == steps == [1, 2, 3, 7, 11, 12]
    assert validated == [5, 12]
    assert list(trainer.callbacks) == ["Old", "New"]


@pytest.mark.parametrize(
    ("method", "hook"), [("train_batch", "train"), ("evaluate_batch", "validate")]
)
def test_an_error_reaches_the_exception_hooks_and_then_finalize(method, hook):
    calls = []
    failing = variant(watched(undeterred.Callback, calls), **{method: lambda self, **_: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        fit(failing, 2)
    assert names(calls[-3:]) == [f"{hook}_exception", "fit_exception", "finalize"]
    assert torch.is_grad_enabled()


def test_callbacks_start_in_order_and_shut_down_in_reverse():
    calls = []

    class Named(pytorch.PyTorchCallback):
        def __init__(self, name):
            self.name = name

        def on_training_epoch_start(self):
            calls.append(self.name)

        def on_trial_shutdown(self):
            calls.append(self.name.upper())

    fit(variant(callbacks=lambda: {name: Named(name) for name in "ba"}), 1)
    assert calls == ["b", "a", "A", "B"]


def test_callbacks_can_edit_metrics_and_checkpoints():
    class Editing(pytorch.PyTorchCallback):
        def on_validation_end(self, metrics):
            metrics["added"] = 2

        def on_checkpoint_save_start(self, checkpoint):
            checkpoint["extra"] = "saved"

        def on_checkpoint_write_end(self, checkpoint_dir):
            Path(checkpoint_dir + "/note.txt").write_text("kept")

    managed = fit(variant(callbacks=lambda: {"editing": Editing()}), 1)
    assert managed.reports("validation")[1]["added"] == 2
    assert stored_state(managed.checkpoints[1])["extra"] == "saved"
    assert Path(managed.checkpoints[1].download(), "note.txt").read_text() == "kept"


def test_validation_hooks_run_in_eval_mode_without_gradients():
    """As under Determined, where callbacks swap averaged weights in and keep dropout on."""
    modes = []

    class Swapping(Classifier, pytorch.PyTorchCallback):
        def build_callbacks(self):
            return {"swapping": self}

        def on_validation_start(self):
            modes.append((self.model.training, torch.is_grad_enabled()))
            self.model[2].train()

        def on_validation_end(self, metrics):
            modes.append((self.model[2].training, torch.is_grad_enabled()))

    fit(Swapping, 2, validation_period=Batch(1))
    assert modes == [(False, False), (True, False)] * 2


def test_a_forward_hook_can_change_the_models_input():
    class Blanking(undeterred.Callback):
        def on_before_forward(self, trainer, model, batch, args, kwargs):
            args[0] = torch.zeros_like(args[0])

    blank = variant(loss=lambda self, batch: Classifier.loss(self, [batch[0] * 0, batch[1]]))
    assert fit(variant(callbacks=lambda: {"b": Blanking()}), 3).losses == fit(blank, 3).losses


def test_a_misspelt_hook_is_pointed_out(caplog):
    class Old(pytorch.PyTorchCallback):
        def on_validaton_end(self, metrics): ...

    class New(undeterred.Callback):
        def on_fit_strat(self, *args): ...

    fit(variant(callbacks=lambda: {"old": Old()}), 1)
    assert "Did you mean on_validation_end?" in caplog.text
    with pytest.raises(InvalidExperimentException, match="Did you mean on_fit_start"):
        fit(variant(callbacks=lambda: {"new": New()}), 1)

import errno
import inspect
import traceback
from pathlib import Path

import hook_table
import pytest

import undeterred
from undeterred import client
from undeterred.catalog.store import Store
from undeterred.harness import Batch
from undeterred.journal.records import Outcome
from undeterred.system.disk import DiskFull


def recorder(calls):
    hooks = {name: lambda *_, name=name: calls.append(name) for name in hook_table.signatures()}
    return type("Recorder", (undeterred.Callback,), hooks)()


def test_the_table_in_the_docs_lists_every_hook_with_its_arguments():
    signatures = {
        name: [p for p in inspect.signature(method).parameters if p not in ("self", "trainer")]
        for name, method in vars(undeterred.Callback).items()
        if name[0] != "_"
    }
    assert hook_table.signatures() == signatures


def test_any_controller_gets_the_hooks_in_the_order_of_the_docs(fit):
    fresh, resumed = [], []
    first = client.get_trial(fit(callbacks=[recorder(fresh)], max_length=Batch(1)))
    fit(callbacks=[recorder(resumed)], max_length=Batch(2), start=first.top_checkpoint().uuid)
    assert fresh == hook_table.order(without=("*", "Load", "Error"))
    assert resumed == hook_table.order(without=("*", "Error"))


def test_an_error_unwinds_each_open_phase_from_the_inside(fit):
    calls = []

    class Stacking(undeterred.Callback):
        def on_enter_fit(self, trainer, stack, *_):
            stack.callback(calls.append, "fit unwound")

        def on_enter_train(self, trainer, stack, *_):
            stack.callback(calls.append, "segment unwound")

        def finalize(self):
            calls.append("first callback finalized")

    with pytest.raises(RuntimeError, match="fail_at_step"):
        fit(
            callbacks={"s": Stacking(), "r": recorder(calls)},
            hparams={"fail_at_step": 1},
            max_length=Batch(2),
        )
    assert calls[calls.index("on_train_start") + 1 :] == [
        *("on_train_exception", "segment unwound", "on_fit_exception", "fit unwound"),
        *("finalize", "first callback finalized"),
    ]


def test_a_segment_is_the_training_between_two_validations(fit):
    segments = []

    class Watching(undeterred.Callback):
        def on_train_start(self, trainer, model, train_dataloader, loop, loop_idx):
            segments.append(
                (loop_idx, trainer.global_step, loop.train_steps, list(loop.checkpoint_steps))
            )

    plan = {"max_length": Batch(23), "validation_period": Batch(10), "checkpoint_period": Batch(4)}
    trial = client.get_trial(fit(callbacks={"w": Watching()}, **plan))
    assert segments == [(0, 0, 10, [3, 7]), (1, 10, 10, [1, 5, 9]), (2, 20, 3, [2])]

    (middle,) = (c for c in trial.list_checkpoints() if c.metadata["steps_completed"] == 12)
    fit(callbacks={"w": Watching()}, start=middle.uuid, **plan)
    assert segments[3:] == [(1, 12, 8, [3, 7]), (2, 20, 3, [2])]


def test_a_callback_keeps_its_state_and_can_add_metrics_and_stop(fit):
    class Patient(undeterred.Callback):
        validations = 0

        def on_validate_metrics(self, trainer, metrics):
            self.validations = metrics["validations"] = self.validations + 1
            trainer.context.set_stop_requested(self.validations % 2 == 0)

        def state_dict(self):
            return {"validations": self.validations}

        def load_state_dict(self, state_dict):
            self.validations = state_dict["validations"]

    plan = {"max_length": Batch(100), "validation_period": Batch(1)}
    first = client.get_trial(fit(callbacks={"p": Patient()}, **plan))
    second = client.get_trial(
        fit(callbacks={"p": Patient()}, start=first.top_checkpoint().uuid, **plan)
    )
    assert first.series("validations").value.tolist() == [1, 2]
    assert second.series("validations").value.tolist() == [3, 4]


def test_further_validations_run_inside_the_outer_stack_only(fit):
    calls = []

    class Further(undeterred.Callback):
        def on_enter_validate_all(self, trainer, stack, val_dataloaders, loop, ckpt_paths):
            stack.callback(calls.append, "all unwound")

        def on_enter_validate(self, trainer, stack, *_):
            stack.callback(calls.append, "one unwound")

        def run_validation(self, trainer, loop_idx, is_last):
            calls.append((loop_idx, is_last))

    plan = {"max_length": Batch(3), "validation_period": Batch(2), "initial_validation": True}
    fit(callbacks=[Further()], **plan)
    assert calls[1::3] == [(None, False), (0, False), (1, True)]
    assert calls[:3] == ["one unwound", (None, False), "all unwound"]


def test_trainer_state_comes_back_on_a_resume_but_not_on_a_warm_start(fit):
    loaded = []

    class Restarting(undeterred.Callback):
        def on_save_trainer_state(self, trainer, state_dict):
            state_dict["step"] = trainer.global_step

        def on_load_trainer_state(self, trainer, state_dict):
            loaded.append(state_dict)

    first = client.get_trial(fit(callbacks=[Restarting()], max_length=Batch(2)))
    fit(callbacks=[Restarting()], max_length=Batch(3), start=first.top_checkpoint().uuid)
    assert loaded == [{"step": 2}]

    weights_only = Path(first.top_checkpoint().download())
    (weights_only / "trial_state.pkl").unlink()
    fit(callbacks=[Restarting()], max_length=Batch(3), start=str(weights_only))
    assert loaded == [{"step": 2}]


@pytest.mark.parametrize(
    ("hook", "error", "outcome"),
    [
        ("on_train_start", KeyError("key"), Outcome.FAILED),
        ("finalize", KeyError("key"), Outcome.FAILED),
        ("state_dict", OSError(errno.ENOSPC, "full"), Outcome.DISK_FULL),
        ("setup", undeterred.InvalidHP("odd"), Outcome.INVALID_HP),
    ],
)
def test_a_hooks_error_names_its_source_and_keeps_its_meaning(fit, caplog, hook, error, outcome):
    def fail(*_):
        raise error

    failing = type("Failing", (undeterred.Callback,), {hook: fail})()
    with pytest.raises((type(error), DiskFull, SystemExit)):
        fit(callbacks={"mine": failing}, max_length=Batch(1))
    assert Store().attempts.of_trial(1)[-1].outcome is outcome
    told = "".join(traceback.format_exception(error)) + caplog.text
    assert f"Raised in {hook} of the callback 'mine'." in told

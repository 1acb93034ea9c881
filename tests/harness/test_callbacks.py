import dataclasses

import pytest

import undeterred
from undeterred import client
from undeterred.errors import InvalidExperimentException
from undeterred.harness import Batch, Range, Schedule
from undeterred.harness._hooks import HOOK_NAMES


def recorder(calls):
    hooks = {name: lambda *_, name=name: calls.append(name) for name in [*HOOK_NAMES, "finalize"]}
    return type("Recorder", (undeterred.Callback,), hooks)()


def test_any_controller_gets_the_hooks_around_its_workloads(fit):
    calls = []
    fit(callbacks={"r": recorder(calls)}, max_length=Batch(2), reporting_period=Batch(1))
    assert " ".join(calls) == (
        "pre_setup setup post_setup on_enter_fit on_fit_start "
        "on_enter_train on_train_start on_train_metrics on_train_metrics on_train_end "
        "on_enter_validate on_validate_start on_validate_metrics on_validate_end "
        "on_save_checkpoint postprocess_checkpoint on_after_save_checkpoint on_checkpoint_stored "
        "on_fit_end finalize"
    )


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


def test_a_misspelt_hook_is_caught_before_training(fit):
    class Misspelt(undeterred.Callback):
        def on_validation_start(self, *_): ...

    with pytest.raises(InvalidExperimentException, match=r"Did you mean on_validate_start\?"):
        fit(callbacks={"m": Misspelt()}, max_length=Batch(1))


def test_a_schedule_lists_its_ranges():
    schedule = Schedule([Range(3, 10, 4, True), Range(10, 13, 2, True)])
    assert (list(schedule), len(schedule)) == ([3, 7, 9, 10, 12], 5)
    assert [index for index in range(20) if schedule.match(index)] == list(schedule)
    assert dataclasses.asdict(schedule)["intervals"][0] == {
        "start": 3,
        "end": 10,
        "step": 4,
        "include_last": True,
    }
    with pytest.raises(ValueError, match="must start after"):
        Schedule([Range(0, 5), Range(4, 6)])

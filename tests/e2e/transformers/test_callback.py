"""The trainer's own `log_history`, and runs without the callback, are the independent answers."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from bridge_support import attempt, checkpoints, curve, pause
from transformers_support import At, arguments, logged, sentences, trainer

from undeterred import client, core
from undeterred.compat import SHIMS
from undeterred.errors import CheckpointNotFound, UndeterredError
from undeterred.transformers import DetCallback


def train(context, args, *callbacks, **changes):
    made = trainer(args, DetCallback(context, args), *callbacks, **changes)
    made.train(resume_from_checkpoint=args.resume_from_checkpoint)
    return made


def reports(group):
    return {row.steps_completed: row.metrics for row in client.get_trial(1).iter_metrics(group)}


def test_a_plain_script_records_each_value_once_and_stores_its_checkpoints(tmp_path):
    args = arguments(tmp_path / "out", eval_strategy="no", save_strategy="steps", save_steps=5)
    (tmp_path / "out/runs").mkdir(parents=True)
    (tmp_path / "out/runs/events").touch()
    with core.init() as context:
        made = trainer(args, DetCallback(context, args, user_data={"a": [1]}))
        made.train()
        made.evaluate(sentences()[8:])
        made.evaluate(metric_key_prefix="test")

    assert curve(1, "loss") == logged(made, "loss")
    assert len(logged(made, "eval_loss")) == 2
    assert reports("validation") == {
        12: {"eval_loss": logged(made, "eval_loss")[0][1], "batches": 12, "epochs": 2.4}
    }
    names = {"loss", "grad_norm", "learning_rate", "batches", "epochs"}
    assert reports("training")[1].keys() == names
    assert reports("training")[12].keys() == names | {"train_loss", "total_flos"}
    assert "eval_runtime" in made.evaluate()

    assert list(checkpoints(1)) == [5, 10, 12]
    folder = Path(checkpoints(1)[12].download(tmp_path / "back"))
    assert {path.name for path in folder.iterdir()} == {"checkpoint-12", "runs", "metadata.json"}
    assert json.loads((folder / "checkpoint-12/my_data.json").read_text()) == {"a": [1]}
    loaded = type(made.model).from_pretrained(folder / "checkpoint-12")
    torch.testing.assert_close(loaded.state_dict(), made.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eval_strategy": "steps", "eval_steps": 3, "gradient_accumulation_steps": 2},
        {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True},
    ],
)
def test_pauses_change_neither_weights_nor_curves(tmp_path, settings):
    unbroken = trainer(arguments(tmp_path / "unbroken", **settings))
    unbroken.train()

    for step in (2, 5, 6, 12):
        with attempt(metric="eval_loss") as context:
            args = arguments(tmp_path / f"out-{step}", **settings)
            made = train(context, args, At(step, lambda: pause(context)))
            assert made.state.global_step == step
            if step < 12:
                made.evaluate()

    torch.testing.assert_close(made.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    assert curve(1, "loss") == logged(unbroken, "loss")
    assert curve(1, "eval_loss", "validation") == logged(unbroken, "eval_loss")
    assert [step for step, _ in curve(1, "train_loss")] == [12]


def test_a_crash_goes_back_to_the_stored_checkpoint_and_not_a_later_folder(tmp_path):
    def settings():
        return arguments(tmp_path / "out", save_strategy="steps", save_steps=4)

    with pytest.raises(ZeroDivisionError), attempt(metric="eval_loss") as context:
        train(context, settings(), At(7, lambda: 1 / 0))
    (tmp_path / "out/checkpoint-8").mkdir()
    with attempt(metric="eval_loss") as context:
        made = train(context, settings())
    assert made.args.resume_from_checkpoint == str(tmp_path / "out/checkpoint-4")
    assert [step for step, _ in curve(1, "loss")] == list(range(1, 13))
    assert [step for step, _ in curve(1, "eval_loss", "validation")] == [5, 10, 12]


@pytest.mark.parametrize("schedule", ["linear", "polynomial", "reduce_lr_on_plateau"])
def test_a_fork_trains_with_its_new_rate_and_a_resume_keeps_it(tmp_path, schedule):
    def settings(rate):
        return arguments(tmp_path, learning_rate=rate, lr_scheduler_type=schedule)

    for rate, continued, step in ((0.01, False, 4), (0.003, True, 8), (0.003, False, 12)):
        with attempt(metric="eval_loss", continued=continued) as context:
            train(context, settings(rate), At(step, lambda: pause(context)))
    from_the_start = trainer(settings(0.003))
    from_the_start.train()

    rates = dict(curve(1, "learning_rate"))
    assert rates[1] == 0.01
    expected = dict(logged(from_the_start, "learning_rate")[4:])
    assert {step: rates[step] for step in expected} == pytest.approx(expected, rel=1e-4)


def test_a_fork_takes_every_changed_setting_of_every_group(tmp_path):
    for rate, beta, continued, step in ((0.01, 0.9, False, 4), (0.003, 0.5, True, 8)):
        with attempt(metric="eval_loss", continued=continued) as context:
            args = arguments(tmp_path, lr_scheduler_type="constant")
            made = trainer(args, DetCallback(context, args), At(step, lambda: pause(context)))
            first, *rest = made.model.parameters()
            groups = [{"params": [first], "lr": rate / 10}, {"params": rest}]
            made.optimizer = torch.optim.AdamW(groups, rate, (beta, 0.99), weight_decay=beta / 2)
            made.train(resume_from_checkpoint=args.resume_from_checkpoint)
    used = [(g["lr"], g["betas"][0], g["weight_decay"]) for g in made.optimizer.param_groups]
    assert used == [(0.003 / 10, 0.5, 0.25), (0.003, 0.5, 0.25)]
    assert made.optimizer.state[first]["step"] == 8


@pytest.mark.parametrize("steps", [5, 7], ids=["between epochs", "within an epoch"])
def test_a_restart_from_the_last_step_trains_no_more(tmp_path, steps):
    with attempt(metric="eval_loss") as context:
        first = train(context, arguments(tmp_path, max_steps=steps))
    before = reports("training"), reports("validation")
    with attempt(metric="eval_loss") as context:
        again = train(context, arguments(tmp_path, max_steps=steps))
    assert again.state.global_step == steps
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert curve(1, "train_loss") == logged(first, "train_loss")
    assert (reports("training"), reports("validation")) == before
    assert "get_batch_samples" not in vars(again)


def test_a_filter_spares_the_search_metric_of_any_data_set(tmp_path):
    args = arguments(tmp_path, max_steps=-1, num_train_epochs=2)
    wanted = ["learning"]
    sets = {name: sentences()[:4] for name in "abc"}
    with attempt(metric="eval_b_loss", time_metric="epochs", max_time=2) as context:
        trainer(args, DetCallback(context, args, wanted), eval_dataset=sets).train()
    assert wanted == ["learning"]
    assert reports("training")[1].keys() == {"learning_rate", "batches", "epochs"}
    assert reports("validation")[5].keys() == {"eval_b_loss", "batches", "epochs"}
    assert curve(1, "epochs", "validation") == [(5, 1), (10, 2)]
    assert list(checkpoints(1)) == [10]


def test_with_nothing_to_evaluate_the_end_is_still_saved(tmp_path):
    with core.init() as context:
        train(context, arguments(tmp_path, max_steps=2, eval_strategy="no"), eval_dataset=None)
    assert list(checkpoints(1)) == [2]


@pytest.mark.parametrize(
    ("searcher", "message"),
    [
        ({"max_length": {"batches": 13}}, "searcher.max_length is {'batches': 13}"),
        ({"max_length": {"epochs": 12}}, "to run for {'batches': 12}"),
        ({"max_length": 13}, "searcher.max_length is 13"),
        ({"time_metric": "batches", "max_time": 8}, "searcher.max_time is {'batches': 8}"),
        ({"metric": "eval_f1"}, "'eval_f1', but there are only: batches, epochs, eval_loss"),
        (
            {"metric": "eval_loss", "time_metric": "tokens", "max_time": 8},
            "needs the validation metric 'tokens'",
        ),
    ],
)
def test_a_config_that_the_trainer_cannot_serve_is_refused(tmp_path, searcher, message):
    with pytest.raises(ValueError, match=message), attempt(**searcher) as context:
        train(context, arguments(tmp_path))


def test_mistakes_are_named(tmp_path):
    args = arguments(tmp_path / "out", max_steps=1)
    with pytest.raises(TypeError, match=r"the result of core\.init"):
        DetCallback(args, args)
    with attempt() as context:
        with pytest.raises(TypeError, match="not JSON serializable"):
            DetCallback(context, args, user_data={"a": object()})
        train(context, args)
    with attempt() as context:
        trainer(args, DetCallback(context, args)).train()
        context.checkpoint.upload(tmp_path / "out/checkpoint-1", {"steps_completed": 2})
    with attempt() as context, pytest.raises(CheckpointNotFound, match="not saved by a Transf"):
        DetCallback(context, args)


def test_trials_of_a_search_do_not_share_an_output_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    shared, own = arguments(tmp_path / "shared"), arguments("out")
    with attempt(name="random") as context:
        for args in (shared, shared, own):
            DetCallback(context, args)
    assert (shared.output_dir, own.output_dir) == (str(tmp_path / "shared/trial-1"), "out")


def test_the_determined_name_and_the_missing_extra(monkeypatch):
    shim = {"__name__": "determined.transformers"}
    exec((SHIMS / "determined/transformers.py").read_text(), shim)
    assert shim["__getattr__"]("DetCallback") is DetCallback

    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "undeterred.transformers")
    with pytest.raises(UndeterredError, match=r'pip install "\.\[transformers\]"'):
        importlib.import_module("undeterred.transformers")


def test_stored_arguments_lose_their_token(tmp_path):
    token = "Tr6planted-0x7"
    args = arguments(tmp_path / "out", max_steps=1, save_strategy="steps", hub_token=token)
    with core.init() as context:
        train(context, args)
    folder = Path(checkpoints(1)[1].download(tmp_path / "back"))
    stored = torch.load(folder / "checkpoint-1/training_args.bin", weights_only=False)
    assert (stored.hub_token, stored.max_steps, args.hub_token) == ("********", 1, token)

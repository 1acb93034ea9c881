"""Scripts as people write them, cut short and run again. The trainer alone gives the answers."""

import contextlib
import itertools
import random

import pytest
import safetensors.torch
import torch
import transformers
from bridge_support import attempt, checkpoints, curve, pause, points
from transformers_support import arguments, logged, sentences, trainer

from undeterred.transformers import DetCallback

# Outside every object that a checkpoint restores.
TRAINED = []
ACTIONS = {}


class Counted(transformers.TrainerCallback):
    def on_optimizer_step(self, *_, **__):
        TRAINED.append(1)
        ACTIONS.pop(len(TRAINED), int)()


@pytest.fixture
def check(tmp_path):
    folders = itertools.count()

    def run(script, context=None):
        def make(*callbacks, data=None, **settings):
            args = arguments(folder, **settings)
            made = trainer(args, Counted(), *callbacks, **(data or {}))
            if context:
                made.add_callback(DetCallback(context, args))
            return made

        folder = tmp_path / str(next(folders))  # As on another machine.
        TRAINED.clear()
        return script(make)

    def check(script, *stops, repeats):
        """Each stop is the number of an attempt's step: a crash, or a pause if it is negative."""
        expected = run(script)
        steps, trained = len(TRAINED), 0
        with attempt("unbroken") as context:
            torch.testing.assert_close(run(script, context), expected, rtol=0, atol=0)
        for stop in stops:
            with attempt("broken") as context:
                ACTIONS[abs(stop)] = (lambda: pause(context)) if stop < 0 else lambda: 1 / 0
                with contextlib.suppress(SystemExit, ZeroDivisionError):
                    run(script, context)
            trained += len(TRAINED)
        for _ in range(2):  # The second follows a failure after the last call of train.
            with attempt("broken") as context:
                torch.testing.assert_close(run(script, context), expected, rtol=0, atol=0)
            trained += len(TRAINED)
        assert points(2) == points(1)
        assert trained - steps == repeats

    return check


def trained(made):
    loss = made.train().training_loss
    return made.model.state_dict(), loss, logged(made, "loss"), torch.rand(1)


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.noise, self.shift = sentences(), random.Random(0), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        noise = torch.randint(2, (4,)) + self.noise.randrange(2) + self.shift
        return {**row, "input_ids": (row["input_ids"] + noise) % 10}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        waiting = sentences()[:12]
        while waiting:
            yield waiting.pop(torch.randint(len(waiting), ()).item())


def test_callbacks_and_data_that_keep_state(check):
    class Curriculum(transformers.TrainerCallback):
        def __init__(self, data):
            self.data = data

        def on_train_begin(self, args, state, control, **kwargs):
            self.ended = 0

        def on_epoch_begin(self, args, state, control, model, **kwargs):
            self.data.shift += 1 + self.ended + torch.randint(3, ()).item()

        def on_step_end(self, args, state, control, model, **kwargs):
            self.data.shift += 1
            if state.global_step == 2:
                model.bert.embeddings.requires_grad_(False)

        def on_epoch_end(self, args, state, control, **kwargs):
            self.ended += 1

    def script(make):
        data = Noisy()
        saves = {"save_strategy": "steps", "save_steps": 5, "eval_on_start": True}
        return trained(
            make(Curriculum(data), data={"train_dataset": data}, logging_steps=3, **saves)
        )

    # The crash follows a save at an epoch's last step, before that epoch's hooks.
    check(script, -2, 4, -2, repeats=1)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (Stream, {"gradient_accumulation_steps": 2, "max_steps": 6}),
        (Noisy, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}),
    ],
    ids=["stream", "persistent workers"],
)
def test_loaders_go_on_where_they_were(check, data, settings):
    def script(make):
        sets = {"train_dataset": data(), "eval_dataset": Noisy()}
        return trained(make(data=sets, **settings))[:3]

    check(script, -3, -2, repeats=0)


def test_stages_with_early_stopping_and_the_best_model(check):
    def script(make):
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        every = {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_strategy": "steps",
            "save_steps": 2,
        }
        stopping = transformers.EarlyStoppingCallback(2, early_stopping_threshold=1e9)
        first = make(stopping, **best, **every)
        first.train(resume_from_checkpoint=first.args.resume_from_checkpoint)
        results = [first.state.global_step, first.evaluate()["eval_loss"]]
        second = make(max_steps=5, logging_strategy="epoch", save_strategy="steps", save_steps=5)
        second.model.load_state_dict(first.model.state_dict())
        second.train(resume_from_checkpoint=second.args.resume_from_checkpoint)
        return results, trained(second)

    check(script, 6, -1, -3, 5, -1, repeats=2 + 2)
    assert [step for step, _ in curve(2, "train_loss")] == [6, 11, 16]


def test_a_checkpoint_of_the_model_alone_is_passed_over(check):
    def script(make):
        return trained(make(max_steps=5, save_only_model=True, save_strategy="steps", save_steps=1))

    # From the pause, whose checkpoint is whole, after the crash and again after the end.
    check(script, -1, 3, repeats=3 + 4)


def test_a_script_that_resumes_by_itself_passes_over_a_torn_folder(tmp_path, monkeypatch):
    def script(folder, context=None):
        args = arguments(folder, max_steps=3, save_strategy="steps", save_steps=2)
        made = trainer(
            args, *[DetCallback(context, args)] if context else [], train_dataset=Noisy()
        )
        made.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
        return made.model.state_dict()

    with pytest.raises(ZeroDivisionError), attempt() as context, monkeypatch.context() as crash:
        crash.setattr(transformers.Trainer, "_save_rng_state", lambda *_: 1 / 0)
        script(tmp_path / "out", context)
    with attempt() as context:
        weights = script(tmp_path / "out", context)
    torch.testing.assert_close(weights, script(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_model_that_is_saved_under_other_names(check, tmp_path):
    trainer(arguments(tmp_path)).model.save_pretrained(tmp_path / "old")
    weights = safetensors.torch.load_file(tmp_path / "old/model.safetensors")
    renamed = {name.replace("Norm.weight", "Norm.gamma"): value for name, value in weights.items()}
    safetensors.torch.save_file(renamed, tmp_path / "old/model.safetensors")

    def script(make):
        made = make(max_steps=5)
        made.model = made.model_wrapped = type(made.model).from_pretrained(tmp_path / "old")
        return trained(made)

    check(script, -2, repeats=0)


def test_a_warm_start_takes_weights_and_moments_under_its_own_settings(tmp_path):
    with attempt() as context:
        args = arguments(tmp_path / "source", max_steps=3)
        source = trainer(args, DetCallback(context, args))
        source.train()
    settings = {"max_steps": 5, "learning_rate": 0.003, "weight_decay": 0.2, "adam_beta1": 0.5}
    with attempt("second", source=checkpoints(1)[3].uuid) as context:
        args = arguments(tmp_path / "warm", **settings)
        warm = trainer(args, DetCallback(context, args))
        warm.train(resume_from_checkpoint=args.resume_from_checkpoint)

    by_hand = trainer(arguments(tmp_path / "by-hand", **settings))
    by_hand.model.load_state_dict(source.model.state_dict())
    optimizer = by_hand.create_optimizer()
    moments = source.optimizer.state_dict()["state"]
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    by_hand.train()
    assert curve(2, "learning_rate") == logged(by_hand, "learning_rate")
    torch.testing.assert_close(warm.model.state_dict(), by_hand.model.state_dict(), rtol=0, atol=0)

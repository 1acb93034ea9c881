import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support import undeterred

from undeterred import client, core, harness
from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness import Batch
from undeterred.harness.runner import run_trial
from undeterred.journal.spec import SPEC_VARIABLE
from undeterred.tracking import scripts

pytest.importorskip("tensorflow_estimator", reason="needs TensorFlow 2.15: make test-estimator")

import tensorflow as tf

from undeterred import estimator

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
Y = X @ np.float32([[1], [-2], [3]])
STEPS = 12  # With five batches in a pass, so that the data runs out twice.


def model_fn(features, labels, mode, params):
    weights = v1.get_variable("weights", initializer=tf.ones((3, 1)))
    predictions = features @ weights
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"y": predictions})
    loss = tf.reduce_mean((predictions - labels) ** 2)
    v1.summary.scalar("first", features[0, 0])
    v1.summary.scalar("noise", tf.random.uniform(()))
    update = v1.train.AdamOptimizer(params["rate"]).minimize(loss, v1.train.get_global_step())
    metrics = {"error": v1.metrics.mean_absolute_error(labels, predictions)}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update, eval_metric_ops=metrics)


def in_order():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)


def shuffled(params):
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(20, seed=params["seed"]).batch(4)


def as_tensors():
    return v1.data.make_one_shot_iterator(in_order()).get_next()


def receiver():
    rows = v1.placeholder(tf.float32, (None, 3))
    return tf.estimator.export.TensorServingInputReceiver(rows, {"x": rows})


def linear(seed=1, **options):
    return tf.estimator.Estimator(model_fn, params={"rate": 0.1, "seed": seed}, **options)


def fit(
    *,
    model=linear,
    train=shuffled,
    validate=None,
    hooks=lambda estimator: (),
    exports=(),
    start=None,
    seed=7,
    told=(),
    **config,
):
    """Train in this process, with a report every 2 batches and a checkpoint every 6."""

    class Trial(estimator.EstimatorTrial):
        def build_estimator(self):
            self.estimator = model()
            return self.estimator

        def build_train_spec(self):
            if isinstance(train, tf.estimator.TrainSpec):
                return train
            return tf.estimator.TrainSpec(train, hooks=hooks(self.estimator))

        def build_validation_spec(self):
            return validate or tf.estimator.EvalSpec(in_order, steps=None)

        def build_serving_input_receiver_fns(self):
            return dict.fromkeys(exports, receiver)

    spec = msgspec.structs.replace(
        scripts.begin(config, {}), seed=seed, config=config, **dict(told)
    )
    plan = harness.Plan(
        max_length=Batch(STEPS),
        reporting_period=Batch(2),
        validation_period=Batch(6),
        checkpoint_policy="all",
    )
    with core.Context(spec, core.DistributedContext.alone()) as core_context:
        context = estimator.EstimatorTrialContext(core_context, {}, config)
        run_trial(harness.Trainer(Trial(context), context), plan, start)
    return client.get_trial(spec.trial_id)


def checkpoints(trial):
    return {c.metadata["steps_completed"]: c for c in trial.list_checkpoints()}


def curve(trial, name="loss", group="training"):
    return trial.series(name, group).value.tolist()


class Losses(tf.estimator.SessionRunHook):
    def __init__(self):
        self.seen = []

    def before_run(self, run_context):
        return tf.estimator.SessionRunArgs(v1.get_collection(v1.GraphKeys.LOSSES)[0])

    def after_run(self, run_context, run_values):
        self.seen.append(float(run_values.results))


def trained_plainly(input_fn):
    plain, losses = linear(config=tf.estimator.RunConfig(tf_random_seed=7)), Losses()
    plain.train(input_fn, [losses], steps=STEPS)
    return plain, losses.seen


def test_curves_checkpoints_and_exports_match_a_plain_train(tmp_path):
    plain, losses = trained_plainly(lambda params: shuffled(params).repeat())
    trial = fit(exports=["web", "batch"])
    assert curve(trial) == losses
    expected = plain.evaluate(in_order)
    for name in ("loss", "error"):
        assert curve(trial, name, "validation")[-1] == expected[name]

    last = checkpoints(trial)[STEPS]
    assert (last.metadata["framework"], last.metadata["format"]) == (
        f"tensorflow-{tf.__version__}",
        "saved_model",
    )
    folder = Path(last.download(tmp_path / "moved"))
    assert (folder / "checkpoint").read_text().startswith('model_checkpoint_path: "model.ckpt-12"')
    stored = linear(model_dir=str(folder))
    assert {"global_step", "weights/Adam", "beta1_power"} < set(plain.get_variable_names())
    for name in plain.get_variable_names():
        np.testing.assert_array_equal(
            stored.get_variable_value(name), plain.get_variable_value(name)
        )

    served = estimator.load_estimator_from_checkpoint_path(folder, name="web")
    answer = served.signatures["serving_default"](x=tf.constant(X))["y"]
    np.testing.assert_allclose(answer, X @ plain.get_variable_value("weights"), atol=1e-5)
    with pytest.raises(ValueError, match=r"name= one of \['batch', 'web'\]"):
        estimator.load_estimator_from_checkpoint_path(folder)
    with pytest.raises(CheckpointNotFound, match="Did you mean 'web'"):
        estimator.load_estimator_from_checkpoint_path(folder, name="webs")
    with pytest.raises(CheckpointNotFound, match="build_serving_input_receiver_fns"):
        estimator.load_estimator_from_checkpoint_path(folder / "web")


def test_the_trial_seed_fixes_the_order_and_a_resume_carries_on_in_it():
    def unseeded():
        return linear(seed=None)

    straight = fit(model=unseeded)
    order = curve(straight, "first")
    assert order[:5] != order[5:10]
    assert curve(fit(model=unseeded), "noise") == curve(straight, "noise")
    assert curve(fit(model=unseeded, seed=8), "first") != order

    resumed = fit(model=unseeded, start=checkpoints(straight)[6].uuid)
    assert curve(resumed) == curve(straight)[6:]
    assert curve(resumed, "noise") == curve(straight, "noise")[6:]
    assert len(set(curve(straight, "noise"))) == STEPS


def test_tensors_that_run_out_start_again_and_resume_at_their_place():
    trial = fit(train=as_tensors)
    assert curve(trial) == trained_plainly(lambda: in_order().repeat())[1]
    resumed = fit(train=as_tensors, start=checkpoints(trial)[6].uuid)
    for name in ("loss", "noise"):
        assert curve(resumed, name) == curve(trial, name)[6:]


def with_dropout(features, labels, mode):
    weights = v1.get_variable("weights", (3, 1))
    scale = v1.placeholder_with_default(1.0, (), "scale")
    _, mean = v1.metrics.mean(features)  # A local variable.
    dropped = tf.nn.dropout(features + tf.random.normal((3,)) * mean, 0.3)
    loss = scale * tf.reduce_mean((dropped @ weights - labels) ** 2)
    update = v1.train.MomentumOptimizer(0.01, 0.9).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)


class Annealing(tf.estimator.SessionRunHook):
    def begin(self):
        self.batches = 0

    def before_run(self, run_context):
        self.batches += 1
        return tf.estimator.SessionRunArgs([], {"scale:0": 1 / self.batches})


def noisy():
    def rows():
        return ((X[row] + np.random.normal(), Y[row]) for row in np.random.permutation(20))

    signature = tf.TensorSpec(3), tf.TensorSpec(1)
    return tf.data.Dataset.from_generator(rows, output_signature=signature).batch(4).prefetch(2)


def test_dropout_hooks_local_variables_and_generators_resume_exactly():
    def fit_untidily(**options):
        np.random.seed(0)
        options |= {"train": noisy, "validate": tf.estimator.EvalSpec(noisy)}
        model = lambda: tf.estimator.Estimator(with_dropout)  # noqa: E731
        return fit(model=model, hooks=lambda estimator: [Annealing()], **options)

    straight = fit_untidily()
    resumed = fit_untidily(start=checkpoints(straight)[6].uuid)
    assert curve(resumed) == curve(straight)[6:]


def test_dropout_draws_what_it_does_in_a_plain_train():
    config, losses = tf.estimator.RunConfig(tf_random_seed=7), Losses()
    plain = tf.estimator.Estimator(with_dropout, config=config)
    plain.train(lambda: in_order().repeat().skip(0), [losses], steps=STEPS)
    trial = fit(model=lambda: tf.estimator.Estimator(with_dropout), train=in_order)
    assert curve(trial) == losses.seen


def tuned(rate, kind="SGD"):
    def model_fn(features, labels, mode):
        weights, step = (
            v1.get_variable("weights", initializer=tf.ones((3, 1))),
            v1.train.get_global_step(),
        )
        loss = tf.reduce_mean((features @ weights - labels) ** 2)
        if kind == "SGD":
            optimizer = tf.keras.optimizers.legacy.SGD(rate, momentum=0.5)
            optimizer.iterations = step
            update = optimizer.get_updates(loss, [weights])[0]
        else:
            decayed = v1.train.exponential_decay(rate, v1.train.get_global_step(), 1, 0.5)
            update = v1.train.MomentumOptimizer(decayed, 0.0).minimize(loss, step)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    return lambda: tf.estimator.Estimator(model_fn)


def descend(weights, velocity, rates, first, momentum):
    losses = []
    for batch, rate in enumerate(rates, first):
        x, y = X[batch % 5 * 4 :][:4], Y[batch % 5 * 4 :][:4]
        losses.append(np.mean((x @ weights - y) ** 2))
        velocity = momentum * velocity - rate * 2 * x.T @ (x @ weights - y) / 4
        weights = weights + velocity
    return weights, velocity, losses


def test_a_warm_start_and_a_fork_use_their_own_settings():
    start = checkpoints(fit(model=tuned(0.01), train=in_order))[6].uuid
    weights, velocity, _ = descend(np.ones((3, 1)), 0, [0.01] * 6, 0, 0.5)
    for told, model, rates, first, momentum in (
        ("is_warm_start", tuned(0.03), [0.03] * 12, 0, 0.5),
        ("is_continued", tuned(0.03), [0.03] * 6, 6, 0.5),
        ("is_warm_start", tuned(0.1, "Momentum"), 0.1 * 0.5 ** np.arange(12), 0, 0),
    ):
        trial = fit(model=model, train=in_order, start=start, told={told: True})
        expected = descend(weights, velocity, rates, first, momentum)[2]
        np.testing.assert_allclose(curve(trial), expected, rtol=1e-3)


def test_a_gpu_that_cannot_be_used_is_refused(monkeypatch):
    spec = msgspec.structs.replace(scripts.begin(), gpu_uuids=["GPU-0"])
    monkeypatch.setenv(SPEC_VARIABLE, str(spec.save()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-0")
    env = harness.EnvContext({}, {}, 0, managed_training=True)
    with pytest.raises(InvalidExperimentException, match="holds a GPU, but TensorFlow"):
        estimator.EstimatorTrial.trial_controller_class.pre_execute_hook(env, None)


def test_a_canned_estimator_warm_starts_only_when_it_is_not_resuming(tmp_path):
    def columns():
        return in_order().map(lambda x, y: ({"x": x}, y))

    def regressor(**options):
        return tf.estimator.LinearRegressor([tf.feature_column.numeric_column("x", 3)], **options)

    source = regressor(model_dir=str(tmp_path / "source")).train(columns)
    options = {
        "model": lambda: regressor(warm_start_from=source.model_dir),
        "train": columns,
        "validate": tf.estimator.EvalSpec(columns),
    }
    straight = fit(**options)
    assert curve(straight)[0] == pytest.approx(source.evaluate(columns, steps=1)["loss"])
    shutil.rmtree(source.model_dir)
    assert curve(fit(**options, start=checkpoints(straight)[6].uuid)) == curve(straight)[6:]


class Diary(estimator.RunHook):
    def __init__(self):
        self.entries = []

    def on_checkpoint_load(self, checkpoint_dir):
        self.entries.append(Path(checkpoint_dir, "note").read_text())

    def on_checkpoint_end(self, checkpoint_dir):
        Path(checkpoint_dir, "note").write_text("loaded")

    def end(self, session):
        self.entries.append("ended")

    def on_trial_close(self):
        self.entries.append("closed")


class Stopper(tf.estimator.SessionRunHook):
    def after_run(self, run_context, run_values):
        run_context.request_stop()


def test_hooks_keep_files_and_stop_the_trial_at_the_next_report():
    diary = Diary()
    stopped = fit(train=tf.estimator.TrainSpec(shuffled, hooks=[v1.train.StopAtStepHook(3), diary]))
    assert (len(curve(stopped)), [*checkpoints(stopped)]) == (4, [4])
    assert diary.entries == ["ended", "closed"]

    resumed = fit(
        train=tf.estimator.TrainSpec(shuffled, hooks=[diary]),
        validate=tf.estimator.EvalSpec(in_order, hooks=[Stopper()]),
        start=checkpoints(stopped)[4].uuid,
    )
    assert resumed.series("loss", "training").step.tolist() == [5, 6]
    assert diary.entries[2:] == ["loaded", "ended", "closed"]


def test_tensorflows_early_stopping_sees_the_validations():
    def hooks(model):
        stop_if_lower = tf.estimator.experimental.stop_if_lower_hook
        return [stop_if_lower(model, "loss", 1e9, run_every_secs=None, run_every_steps=1)]

    assert len(curve(fit(hooks=hooks))) == 8  # The first report after the first validation.


def test_settings_without_effect_are_named(tmp_path, caplog):
    def named():
        ours = [r for r in caplog.records if r.name == "undeterred.estimator"]
        return {r.getMessage().split()[0] for r in ours if r.levelno == logging.WARNING}

    fit()
    assert named() == set()
    config = tf.estimator.RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=1)
    exporter = tf.estimator.FinalExporter("final", receiver)
    trial = fit(
        model=lambda: linear(config=config, model_dir=str(tmp_path / "mine")),
        train=tf.estimator.TrainSpec(shuffled, max_steps=3),
        validate=tf.estimator.EvalSpec(in_order, exporters=exporter, throttle_secs=5),
        optimizations={"precision": "bf16"},
    )
    assert named() == {
        "RunConfig.model_dir",
        "RunConfig.save_checkpoints_steps",
        "RunConfig.keep_checkpoint_max",
        "TrainSpec.max_steps",
        "EvalSpec.exporters",
        "EvalSpec.throttle_secs",
        "optimizations.precision",
    }
    assert len(curve(trial)) == STEPS
    assert not (tmp_path / "mine").exists()
    for step, checkpoint in checkpoints(trial).items():
        folder = checkpoint.download(tmp_path / str(step))
        assert tf.train.load_variable(str(folder), "global_step") == step


def mirrored():
    return linear(config=tf.estimator.RunConfig(train_distribute=tf.distribute.MirroredStrategy()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": lambda: in_order().take(0)}, "TrainSpec's input_fn gave no batches"),
        ({"validate": tf.estimator.EvalSpec(lambda: in_order().take(0))}, "EvalSpec's input_fn"),
        ({"model": dict}, "build_estimator must return a tf.estimator.Estimator, not dict"),
        ({"model": mirrored}, "RunConfig.train_distribute"),
        ({"exports": ["../outside"]}, "plain folder name"),
        ({"optimizations": {"aggregation_frequency": 2}}, "aggregation_frequency"),
    ],
)
def test_mistakes_are_refused_by_name(options, message):
    with pytest.raises(InvalidExperimentException, match=message):
        fit(**options)


def test_the_documented_trial_survives_a_kill_and_refuses_two_slots(project):
    page = (Path(__file__).parents[3] / "docs/guide/estimator.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    project.write("model_def.py", example.replace("undeterred", "determined"))
    project.write(
        "dying.py",
        """
        import os, sys

        assert "tensorflow" not in sys.modules, "The fork server imported it."

        import undeterred
        from model_def import LineTrial

        class Kill(undeterred.Callback):
            def on_train_metrics(self, trainer, avg_metrics, batch_metrics):
                if trainer.global_step == 70 and trainer.checkpoint_uuid is None:
                    os.kill(os.getpid(), 9)

        class Trial(LineTrial):
            def build_callbacks(self):
                return {"kill": Kill()}
        """,
    )
    settings = {
        "hyperparameters": {"global_batch_size": 8, "rate": 0.01},
        "searcher": {"metric": "loss"},
        "scheduling_unit": 10,
        "min_checkpoint_period": {"batches": 50},
    }
    project.run(entrypoint="model_def:LineTrial", **settings)
    project.run(entrypoint="dying:Trial", max_restarts=1, **settings)
    straight, killed = client.get_trial(1), client.get_trial(2)
    assert "Resuming at step 50" in undeterred("trial", "logs", 2).stdout
    assert curve(killed) == curve(straight)
    assert curve(killed)[-1] < curve(killed)[0] / 10
    served = estimator.load_estimator_from_checkpoint_path(checkpoints(killed)[100].download())
    answer = served.signatures["serving_default"](x=tf.constant([1.0]))["y"]
    assert answer.numpy() == pytest.approx([3], abs=0.1)

    refused = project.run(
        "--slots",
        2,
        entrypoint="model_def:LineTrial",
        resources={"slots_per_trial": 2},
        check=False,
        **settings,
    )
    assert refused.returncode != 0
    assert "Set resources.slots_per_trial to 1" in refused.stdout + refused.stderr


def test_the_tracker_and_the_command_line_work_with_this_numpy():
    script = """
import numpy as np, undeterred
with undeterred.init(project="old") as run:
    run.log({"loss": np.float32(0.5)}, step=np.int64(3))
    run.log_split("train", np.arange(3))
    run.log_image("samples", "first", np.zeros((2, 2), "uint8"), step=3)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    trial = client.get_trial(1)
    assert (curve(trial), trial.splits()) == ([0.5], {"train": [0, 1, 2]})
    assert trial.image("samples", "first", step=3).size == (2, 2)
    assert len(json.loads(undeterred("experiment", "list", "--json").stdout)) == 1

"""Keras trials that run in this process."""

import keras
import msgspec
import numpy as np

from undeterred import client, core, harness
from undeterred.harness import Batch
from undeterred.harness.runner import run_trial
from undeterred.keras import InputData, TFKerasTrial
from undeterred.tracking import scripts

ON_TORCH = keras.backend.backend() == "torch"
HPARAMS = {"global_batch_size": 4}
# Ten samples make epochs of three batches, the last of them short.
X = np.random.default_rng(0).normal(size=(10, 2)).astype("float32")
Y = (X.sum(axis=1, keepdims=True) > 0).astype("float32")


class Line(TFKerasTrial):
    """Simple enough for NumPy to follow."""

    rate = 0.1
    listeners = ()
    hooks = None

    def build_model(self):
        self.context.configure_fit(shuffle=False)
        line = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        self.model = self.context.wrap_model(keras.Sequential([keras.Input((2,)), line]))
        optimizer = self.context.wrap_optimizer(keras.optimizers.SGD(self.rate))
        self.model.compile(optimizer, "mse", metrics=["mae", keras.metrics.RootMeanSquaredError()])
        return self.model

    def build_training_data_loader(self) -> InputData:
        return self.context.wrap_dataset((X, Y))

    def build_validation_data_loader(self):
        return X, Y

    def keras_callbacks(self):
        return list(self.listeners)

    def build_callbacks(self):
        return {"hooks": self.hooks} if self.hooks else {}


def fit(
    trial_class,
    steps,
    *,
    start=None,
    validate_every=None,
    save_every=None,
    told=(),
    config=(),
    **attributes,
):
    """`told` overrides fields of the attempt's spec."""
    config = {"searcher": {"metric": "val_loss"}, **dict(config)}
    spec = msgspec.structs.replace(scripts.begin(config, HPARAMS), seed=3, **dict(told))
    plan = harness.Plan(
        max_length=Batch(steps) if isinstance(steps, int) else steps,
        validation_period=validate_every and Batch(validate_every),
        checkpoint_period=save_every and Batch(save_every),
        checkpoint_policy="none",
    )
    with core.Context(spec, core.DistributedContext.alone()) as core_context:
        env = harness.EnvContext(HPARAMS, config, spec.seed, managed_training=False)
        trial_class.trial_controller_class.pre_execute_hook(env, None)
        context = trial_class.trial_context_class(core_context, HPARAMS, config)
        trial = trial_class(context)
        vars(trial).update(attributes)
        run_trial(harness.Trainer(trial, context), plan, start)
    return client.get_trial(spec.trial_id)


def last_checkpoint(trial):
    return max(trial.list_checkpoints(), key=lambda c: c.metadata["steps_completed"]).uuid

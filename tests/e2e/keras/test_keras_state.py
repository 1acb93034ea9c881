"""Keras trials written as researchers write them, resumed, forked and warm-started."""

import copy
import logging
import threading
import time

import keras
import msgspec
import numpy as np
import pytest
from keras_support import ON_TORCH, Line, X, Y, fit, last_checkpoint

import undeterred
from undeterred import client, errors, harness
from undeterred.journal.spec import SPEC_VARIABLE
from undeterred.tracking import scripts

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

ops = keras.ops
WARM, FORK = {"is_warm_start": True}, {"is_continued": True}


def curves(trial):
    found = (trial.series("loss", "training"), trial.series("val_loss", "validation"))
    return [dict(zip(s.step.tolist(), s.value.tolist(), strict=True)) for s in found]


def assert_resumes_exactly(trial_class, length, steps, **options):
    """Return the curves of the trial that was never interrupted."""
    straight = fit(trial_class, length, save_every=1, **options)
    saved = {c.metadata["steps_completed"]: c.uuid for c in straight.list_checkpoints()}
    expected = curves(straight)
    for step in steps:
        resumed = fit(trial_class, length, start=saved[step], **options)
        rest = [{at: value for at, value in curve.items() if at > step} for curve in expected]
        assert curves(resumed) == rest, f"resumed at step {step}"
    return expected


class Scale(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.factor, self.calls = 1.0, 0
        self.seeds = keras.random.SeedGenerator(5)

    def call(self, x, training=False):
        if not ON_TORCH:
            import tensorflow as tf

            x += tf.random.normal(tf.shape(x), stddev=0.01)
        elif training:
            self.calls += 1
        return x * self.factor + keras.random.normal((), seed=self.seeds) / (20 + self.calls)


class Habits(keras.callbacks.Callback):
    """Keeps an average, a copy of the model and a variable, all of which act on training."""

    def __init__(self, trial):
        super().__init__()
        self.trial, self.is_odd, self.late = trial, False, None
        self.pull = keras.Variable(0.0, trainable=False)

    def on_train_begin(self, logs=None):
        self.teacher = keras.models.clone_model(self.model)
        self.teacher.set_weights(self.model.get_weights())

    def on_epoch_begin(self, epoch, logs=None):
        self.is_odd = not self.is_odd
        self.model.layers[0].trainable = self.is_odd
        self.model.optimizer.beta_1 *= 0.9
        self.model.layers[-1].bias.assign(self.model.layers[-1].bias * 0.5)
        if epoch == 1:
            self.late = self.late or keras.models.clone_model(self.teacher)

    def on_train_batch_end(self, batch, logs=None):
        self.trial.seen += 1
        self.pull.assign_add(0.02)
        self.model.layers[1].factor = 1 + 1 / self.trial.seen
        for ours, theirs in zip(self.teacher.weights, self.model.weights, strict=True):
            ours.assign(0.8 * ours + 0.2 * theirs)
            theirs.assign(theirs + self.pull * (ours - theirs))
        if self.late:
            self.model.weights[0].assign_add(0.01 * self.late.weights[0])


class Untidy(Line):
    def build_model(self):
        self.seen = 0
        model = keras.Sequential(
            [keras.Input((2,)), keras.layers.Dense(3), Scale(), keras.layers.Dense(1)]
        )
        model.compile(keras.optimizers.Nadam(0.05), "mse")
        return model

    def keras_callbacks(self):
        plateau = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.05, factor=0.5)
        return [Habits(self), plateau]


def test_state_on_the_trial_its_callbacks_and_its_layers_is_found(caplog):
    assert_resumes_exactly(Untidy, 10, (3, 5, 7) if ON_TORCH else (5,), validate_every=3)
    assert [
        r.message for r in caplog.records if r.levelno > logging.INFO and r.name != "tensorflow"
    ] == []


class Growing(keras.utils.PyDataset):
    """Draws from a generator of its own, mines by the losses it is told, and grows each epoch."""

    def __init__(self, **options):
        super().__init__(**options)
        self.rng, self.rows, self.losses = np.random.default_rng(0), np.arange(4), []

    def __len__(self):
        return len(self.rows) // 2

    def __getitem__(self, index):
        time.sleep(np.random.default_rng().random() / 200)  # Threads would overtake each other.
        rows = self.rows[2 * index : 2 * index + 2]
        return X[rows] + np.float32(self.rng.normal(0, 0.1) + np.random.normal(0, 0.1)), Y[rows]

    def on_epoch_end(self):
        hardest = int(np.argmax(self.losses))
        self.rows = self.rng.permutation([*self.rows, hardest, len(self.rows)])


class Mining(Line):
    def build_training_data_loader(self):
        self.data = Growing(workers=self.workers)
        return self.data

    def keras_callbacks(self):
        def tell(batch, logs):
            self.data.losses.append(logs["loss"])

        return [keras.callbacks.LambdaCallback(on_train_batch_end=tell)]


def test_a_dataset_that_draws_mines_and_grows_resumes_with_workers_too():
    losses, validations = assert_resumes_exactly(Mining, harness.Epoch(3), (4,), workers=3)
    assert [*validations] == [2 + 3 + 4]
    assert curves(fit(Mining, harness.Epoch(3), workers=1))[0] == losses


class Staged(keras.utils.PyDataset):
    stage = -1

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return np.full((1, 2), self.stage, "float32"), Y[:1]


@pytest.mark.parametrize("workers", [1, 3])
def test_what_a_hook_sets_governs_the_next_batch(workers, caplog):
    data, seen = Staged(workers=workers), []

    class Watch(undeterred.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            seen.append(batch[0][0, 0])
            if len(seen) == 12:
                assert "workers are not used" not in caplog.text
                data.stage = 9

    stager = keras.callbacks.LambdaCallback(lambda epoch, logs: setattr(data, "stage", epoch))
    fit(Line, 15, build_training_data_loader=lambda: data, listeners=[stager], hooks=Watch())
    assert seen == [0] * 5 + [1] * 5 + [2, 2, 9, 9, 9]


def endless():
    rng = np.random.default_rng(0)
    while True:
        rows = rng.choice(10, 4)
        yield X[rows], Y[rows]


def backends_own():
    rng = np.random.default_rng(0)
    if not ON_TORCH:
        import tensorflow as tf

        def samples():
            return ((X[row] + rng.normal(), Y[row]) for row in rng.permutation(10))

        signature = tf.TensorSpec(2), tf.TensorSpec(1)
        data = tf.data.Dataset.from_generator(samples, output_signature=signature)
        return data.batch(4).prefetch(2)
    import torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, row):
            return X[row] + np.float32(rng.normal()), Y[row]

    options = {"generator": torch.Generator().manual_seed(0), "persistent_workers": True}
    return torch.utils.data.DataLoader(Samples(), 4, shuffle=True, num_workers=1, **options)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("data", [endless, backends_own])
def test_a_stream_with_its_own_generator_resumes(data):
    assert_resumes_exactly(Line, 7, (5,), build_training_data_loader=data)


class Unfreezing(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.layers[0].trainable = True
            self.model.compile(keras.optimizers.RMSprop(0.01), "mae")


class HeadFirst(Line):
    def build_model(self):
        layers = [keras.layers.Dense(3, trainable=False), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        model.compile(keras.optimizers.Adam(0.05), "mse")
        return model


def test_a_callback_may_unfreeze_and_compile_again():
    assert_resumes_exactly(HeadFirst, 9, (7,), listeners=[Unfreezing()])
    start, told = last_checkpoint(client.get_trial(1)), {**FORK, "hparams": {"rate": 1}}
    with pytest.raises(errors.InvalidExperimentException, match="would not reach its optimizer"):
        fit(HeadFirst, 10, start=start, told=told, listeners=[Unfreezing()])


class Pair(keras.Model):
    """Has an optimizer for each half, and only one of them in its weights file."""

    def __init__(self, outside):
        super().__init__()
        self.halves = [keras.layers.Dense(1), keras.layers.Dense(1)]
        self.second = keras.optimizers.Adam(0.1)
        self.outside = lambda: outside

    def call(self, x):
        return self.halves[0](x) + self.halves[1](x)

    def train_step(self, data):
        for half, optimizer in zip(self.halves, (self.second, self.outside()), strict=True):
            error = self(data[0]) - data[1]
            optimizer.apply([ops.matmul(ops.transpose(data[0]), error)], [half.kernel])
        return {"loss": ops.mean(error**2)}


def test_further_optimizers_need_not_be_built():
    class Two(Line):
        def build_model(self):
            self.optimizer = keras.optimizers.RMSprop(0.1)
            model = Pair(self.optimizer)
            model.compile(loss="mse")
            return model

    assert_resumes_exactly(Two, 4, (2,))


def test_set_up_in_the_first_batch_is_done_again_and_disturbs_nothing():
    class Lazy(keras.callbacks.Callback):
        is_ready = False

        def on_train_batch_begin(self, batch, logs=None):
            if not self.is_ready:
                self.is_ready, self.lock = True, threading.Lock()
                self.model.set_weights([weights + 1 for weights in self.model.get_weights()])
            assert not self.lock.locked()

    class Lazily(Line):
        def keras_callbacks(self):
            return [Lazy()]

    assert_resumes_exactly(Lazily, 4, (2,))


def test_an_excluded_attribute_starts_afresh():
    class Counting(Line):
        def keras_callbacks(self):
            self.kept = self.dropped = 0
            self.context.exclude_from_checkpoint("dropped")

            def count(batch, logs):
                self.kept, self.dropped = self.kept + 1, self.dropped + 1
                self.context.run.log({"kept": self.kept, "dropped": self.dropped})

            return [keras.callbacks.LambdaCallback(on_train_batch_end=count)]

    start = last_checkpoint(fit(Counting, 2))
    for told, expected in (({}, [3, 1]), (WARM, [3, 3])):
        trial = fit(Counting, 3, start=start, told=told)
        assert [trial.series(name).value[-1] for name in ("kept", "dropped")] == expected


class Weighted(keras.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = keras.Variable(weight, trainable=False)

    def call(self, x):
        return x * self.weight


class Tuned(Line):
    weight = 1.0

    def build_model(self):
        self.context.configure_fit(shuffle=False)
        line = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((2,)), line, Weighted(self.weight)])
        model.compile(self.optimizer(), "mse")
        return model


class ByHand:
    """Adam and momentum in NumPy, as Keras writes them."""

    def __init__(self):
        self.w, self.m, self.v, self.updates = np.zeros((2, 1)), 0, 0, 0

    def gradient(self, batch, weight):
        x, y = X[batch % 3 * 4 :][:4], Y[batch % 3 * 4 :][:4]
        return 2 * weight * x.T @ (weight * x @ self.w - y) / len(x)

    def adam(self, batch, rate, beta=0.9, decay=0, weight=1):
        g, self.updates = self.gradient(batch, weight), self.updates + 1
        self.m, self.v = beta * self.m + (1 - beta) * g, 0.999 * self.v + 0.001 * g**2
        size = rate * np.sqrt(1 - 0.999**self.updates) / (1 - beta**self.updates)
        self.w = self.w * (1 - rate * decay) - size * self.m / (np.sqrt(self.v) + 1e-7)

    def momentum(self, batch, rate):
        self.m = 0.9 * self.m - rate * self.gradient(batch, 1)
        self.w = self.w + self.m

    def agrees_with(self, trial, weight=1):
        expected = np.mean((weight * X @ self.w - Y) ** 2)
        return trial.series("val_loss").value[-1] == pytest.approx(expected, rel=1e-4)


def test_a_warm_start_and_a_fork_use_the_settings_that_they_are_listed_with():
    start = last_checkpoint(fit(Tuned, 4, optimizer=lambda: keras.optimizers.Adam(0.1)))
    source = ByHand()
    for batch in range(4):
        source.adam(batch, 0.1)

    def retuned():
        schedule = keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.5)
        return keras.optimizers.Adam(schedule, beta_1=0.5, weight_decay=0.3)

    options = {"optimizer": retuned, "weight": 2.0}
    for told, batches in ((WARM, range(6)), (FORK, range(4, 6))):
        hand = copy.deepcopy(source)
        for batch in batches:
            hand.adam(batch, 0.2 * 0.5**batch, beta=0.5, decay=0.3, weight=2)
        first = fit(Tuned, 5, start=start, told=told, **options)
        assert hand.agrees_with(fit(Tuned, 6, start=last_checkpoint(first), **options), 2), told

    hand = ByHand()
    hand.w = source.w
    for batch in range(3):
        hand.momentum(batch, 0.05)
    other = fit(Tuned, 3, start=start, told=WARM, optimizer=lambda: keras.optimizers.SGD(0.05, 0.9))
    assert hand.agrees_with(other)


def test_a_fork_takes_a_new_schedule_within_an_epoch():
    def scheduled(rate):
        return [keras.callbacks.LearningRateScheduler(lambda epoch: rate)]

    start = last_checkpoint(fit(Line, 1, listeners=scheduled(0.2)))
    hand = ByHand()
    for batch, rate in enumerate((0.2, 0.01)):
        hand.w = hand.w - rate * hand.gradient(batch, 1)
    assert hand.agrees_with(fit(Line, 2, start=start, told=FORK, listeners=scheduled(0.01)))


def test_what_a_callback_copies_from_a_warm_start_outlives_a_restart():
    class Anchor(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.anchor = self.model.get_weights()

        def on_train_batch_end(self, batch, logs=None):
            self.model.set_weights(self.anchor)

    source = fit(Line, 3)
    warm = fit(Line, 1, start=last_checkpoint(source), told=WARM, listeners=[Anchor()])
    resumed = fit(Line, 2, start=last_checkpoint(warm), listeners=[Anchor()])
    assert resumed.series("val_loss").value.tolist() == source.series("val_loss").value.tolist()


def test_a_gpu_that_cannot_be_used_is_refused(monkeypatch):
    spec = msgspec.structs.replace(scripts.begin(), gpu_uuids=["GPU-0"])
    monkeypatch.setenv(SPEC_VARIABLE, str(spec.save()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-0")
    env = harness.EnvContext({}, {}, 0, managed_training=True)
    with pytest.raises(errors.InvalidExperimentException, match=r"holds a GPU, but (PyT|Tens)"):
        Line.trial_controller_class.pre_execute_hook(env, None)

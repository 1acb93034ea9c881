import logging

import keras
import numpy as np
import pytest
from keras_support import ON_TORCH, Line, X, Y, fit, last_checkpoint

import undeterred
from undeterred import client, errors, harness
from undeterred.keras import callbacks

# Keras's own conversion of PyTorch's tensors.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def by_hand(steps, sample_weight=None):
    """Each batch's loss under plain gradient descent, and the final errors on all samples."""
    weights, losses = np.zeros((2, 1)), []
    scale = np.ones_like(Y) if sample_weight is None else sample_weight
    for step in range(steps):
        rows = slice(step % 3 * 4, step % 3 * 4 + 4)
        error = X[rows] @ weights - Y[rows]
        losses.append(np.mean(scale[rows] * error**2))
        weights -= 0.1 * 2 * X[rows].T @ (scale[rows] * error) / len(error)
    return losses, X @ weights - Y


class Epochs(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events, self.logs = [], []

    def on_train_begin(self, logs=None):
        self.events.append(f"begin {self.params['epochs']}x{self.params['steps']}")

    def on_epoch_begin(self, epoch, logs=None):
        self.events.append(f"({epoch}")

    def on_train_batch_end(self, batch, logs=None):
        self.events.append(f"b{batch}")

    def on_test_end(self, logs=None):
        self.events.append("test")

    def on_epoch_end(self, epoch, logs=None):
        self.events.append(f"{epoch})")
        self.logs.append(logs)

    def on_train_end(self, logs=None):
        self.events.append("end")


class Batches(undeterred.Callback):
    def __init__(self):
        self.trained, self.validated, self.epochs = [], [], []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.trained.append((trainer.global_step, batch_idx, np.asarray(batch[0])))

    def on_train_epoch_end(self, trainer, model, epoch_idx):
        self.epochs.append(epoch_idx)

    def on_validate_batch_start(self, trainer, model, batch, batch_idx):
        self.validated.append(np.asarray(batch[0]))


def test_metrics_epochs_and_hooks_agree_with_numpy():
    epochs, hooks = Epochs(), Batches()
    trial = fit(Line, 7, validate_every=2, listeners=[epochs], hooks=hooks)
    losses, error = by_hand(7)
    np.testing.assert_allclose(trial.series("loss").value, losses, rtol=1e-5)
    expected = {
        "val_loss": np.mean(error**2),
        "val_mae": np.mean(abs(error)),
        "val_root_mean_squared_error": np.mean(error**2) ** 0.5,
    }
    for name, value in expected.items():
        assert trial.series(name, "validation").value[-1] == pytest.approx(value, rel=1e-5)

    order = "(0 b0 b1 test b2 0) (1 b0 test b1 b2 test 1) (2 b0 test end"
    assert epochs.events == ["begin 3x3", *order.split()]
    assert epochs.logs[1]["loss"] == pytest.approx(np.average(losses[3:6], weights=[4, 4, 2]))
    assert "val_loss" not in epochs.logs[0]
    assert epochs.logs[1]["val_loss"] == pytest.approx(np.mean(by_hand(6)[1] ** 2), rel=1e-5)

    assert [entry[:2] for entry in hooks.trained] == [(n + 1, n % 2) for n in range(7)]
    np.testing.assert_array_equal(np.concatenate([entry[2] for entry in hooks.trained[3:6]]), X)
    np.testing.assert_array_equal(np.concatenate(hooks.validated), np.tile(X, (4, 1)))
    assert hooks.epochs == [0, 1]


def test_class_weight_and_validation_steps_are_carried_out():
    class Weighted(Line):
        def build_validation_data_loader(self):
            self.context.configure_fit(class_weight={1: 3.0}, validation_steps=1)
            return X, Y

    trial = fit(Weighted, 3)
    losses, error = by_hand(3, sample_weight=1 + 2 * Y)
    np.testing.assert_allclose(trial.series("loss").value, losses, rtol=1e-5)
    (value,) = trial.series("val_loss", "validation").value
    assert value == pytest.approx(np.mean(error[:4] ** 2), rel=1e-5)


class Shuffling(keras.utils.PyDataset):
    """Reshuffles in place after each epoch, and adds noise, all from NumPy's global generator."""

    def __init__(self, noise=0.1, **options):
        super().__init__(**options)
        self.order, self.noise = np.arange(10), noise

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows] + np.float32(self.noise and np.random.normal(0, self.noise)), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def backends_own(sized=True):
    if ON_TORCH:
        import torch

        class Unsized(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (samples[index] for index in torch.randperm(10))

        samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        return torch.utils.data.DataLoader(samples if sized else Unsized(), 4, shuffle=sized)
    import tensorflow as tf

    samples = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(10)
    return (samples if sized else samples.filter(lambda x, y: True)).batch(4)


DATA = {
    "arrays": lambda: (X, Y),
    "PyDataset": Shuffling,
    "threads": lambda: Shuffling(noise=0, workers=2),
    "native": backends_own,
    "unsized": lambda: backends_own(sized=False),
}


class Noisy(keras.Model):
    """Unbuilt until it is called, and random in validation too."""

    def __init__(self):
        super().__init__()
        self.hidden, self.last = keras.layers.Dense(4), keras.layers.Dense(1)
        self.norm, self.dropout = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)

    def call(self, x, training=False):
        hidden = self.norm(self.hidden(x), training=training)
        return self.last(self.dropout(hidden, training=True))


class Random(Line):
    def build_model(self):
        model = Noisy()
        model.compile(keras.optimizers.Adam(0.05), "mse")
        return model

    def build_training_data_loader(self):
        return self.data()

    build_validation_data_loader = build_training_data_loader

    def keras_callbacks(self):
        return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]


@pytest.mark.parametrize("kind", DATA)
def test_a_resume_is_exact_and_validation_disturbs_nothing(kind):
    hooks = Batches()
    straight = fit(Random, 10, data=DATA[kind], hooks=hooks)
    first = fit(Random, 7, data=DATA[kind], validate_every=4)
    second = fit(Random, 10, data=DATA[kind], start=last_checkpoint(first))
    parts = [value for part in (first, second) for value in part.series("loss").value]
    assert parts == straight.series("loss").value.tolist()
    one, two = (np.concatenate([entry[2] for entry in hooks.trained[n : n + 3]]) for n in (0, 3))
    assert len(one) == len(two) == sum(map(len, hooks.validated)) == 10
    assert not np.array_equal(one, two)
    if kind != "PyDataset":
        np.testing.assert_array_equal(np.sort(two, axis=0), np.sort(X, axis=0))


@pytest.mark.parametrize(
    "stopper, validate_every", [(keras.callbacks.EarlyStopping, 3), (callbacks.EarlyStopping, 2)]
)
def test_early_stopping_keeps_its_patience_across_a_resume(stopper, validate_every):
    def fit_flat(steps, start=None):
        options = {"start": start, "validate_every": validate_every, "rate": 0.0}
        return fit(Line, steps, listeners=[stopper(patience=2)], **options)

    trial = fit_flat(100, start=last_checkpoint(fit_flat(2 * validate_every)))
    assert trial.state is client.TrialState.COMPLETED
    assert trial.series("val_loss", "validation").step.tolist() == [3 * validate_every]
    assert [c.metadata["steps_completed"] for c in trial.list_checkpoints()] == [3 * validate_every]


@pytest.mark.parametrize(
    "told, rate, then, said",
    [
        ({"is_continued": True}, 0.4, 0.2, "new learning_rate replaces"),
        ({"is_continued": True}, 0.1, 0.05, None),
        ({}, 0.1, 0.05, None),
        ({"is_warm_start": True}, 0.4, 0.4, None),
    ],
)
def test_a_changed_learning_rate_is_carried_out(told, rate, then, said, caplog):
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    start = last_checkpoint(fit(Line, 1, listeners=[halving]))
    with caplog.at_level(logging.INFO, "undeterred.keras"):
        trial = fit(Line, 3, start=start, told=told, rate=rate)

    def descend(weights, batch, rate):
        x, y = X[4 * batch : 4 * batch + 4], Y[4 * batch : 4 * batch + 4]
        return weights - rate * 2 * x.T @ (x @ weights - y) / len(x)

    weights = descend(np.zeros((2, 1)), 0, 0.05)
    for batch in range(0 if "is_warm_start" in told else 1, 3):
        weights = descend(weights, batch, then)
    assert trial.series("val_loss").value[-1] == pytest.approx(np.mean((X @ weights - Y) ** 2))
    assert said in caplog.text if said else "learning_rate" not in caplog.text


def test_determineds_callbacks_see_workloads_and_keep_state(tmp_path):
    class Counter(callbacks.Callback):
        workloads = ()

        def on_train_workload_end(self, total_batches_trained, logs):
            self.workloads += ((total_batches_trained, "loss" in logs),)

        def on_checkpoint_end(self, checkpoint_dir):
            np.save(f"{checkpoint_dir}/workloads.npy", self.workloads)

        def get_state(self):
            return self.workloads

        def load_state(self, state):
            self.workloads = state

    first = fit(Line, 1, listeners=[Counter()])
    second = fit(Line, 3, listeners=[Counter()], start=last_checkpoint(first))
    second.top_checkpoint().download(tmp_path / "last")
    assert np.load(tmp_path / "last/workloads.npy").tolist() == [[1, True], [3, True]]


def test_a_secret_in_a_trial_or_a_callback_is_resumed_and_not_stored(tmp_path, monkeypatch):
    token = "Ke8planted-0x7"
    monkeypatch.setenv("HUB_TOKEN", token)

    class Session(callbacks.Callback):
        made = loaded = None

        def on_train_workload_end(self, total_batches_trained, logs):
            self.made = self.made or {"header": f"{total_batches_trained} {token}"}

        def get_state(self):
            return token

        def load_state(self, state):
            self.loaded = state

    first, again = fit(Line, 1, listeners=[Session()]), Session()
    fit(Line, 2, listeners=[again], start=last_checkpoint(first))
    assert (again.made, again.loaded) == ({"header": f"1 {token}"}, token)
    first.top_checkpoint().download(tmp_path / "back")
    assert not [p.name for p in tmp_path.glob("back/*.*") if token.encode() in p.read_bytes()]


def test_stop_training_ends_the_trial_at_the_next_boundary():
    class Stopper(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    trial = fit(Line, 100, validate_every=4, listeners=[Stopper()])
    assert trial.state is client.TrialState.COMPLETED
    assert len(trial.series("loss")) == 4


def test_what_cannot_be_carried_out_is_named(caplog):
    class Gradients(undeterred.Callback):
        def on_after_backward(self, trainer, model, outputs):
            raise AssertionError

    class Dated(Line):
        def build_model(self):
            self.context.configure_fit(workers=2, max_queue_size=3, use_multiprocessing=True)
            model = super().build_model()
            model.compile("sgd", "mse", steps_per_execution=2)
            return model

        def session_config(self):
            raise AssertionError

    with caplog.at_level(logging.WARNING):
        stopper = callbacks.EarlyStopping(restore_best_weights=True)
        config = {"optimizations": {"aggregation_frequency": 2, "precision": "bf16"}}
        trial = fit(Dated, 3, config=config, hooks=Gradients(), listeners=[stopper])
    assert len(trial.series("loss")) == 3
    names = "workers max_queue_size use_multiprocessing steps_per_execution session_config"
    names += " optimizations.aggregation_frequency optimizations.precision"
    for name in [*names.split(), "restore_best_weights", "on_after_backward"]:
        assert name in caplog.text


@pytest.mark.parametrize(
    "method, result, complaint",
    [
        ("build_model", keras.Sequential, "must return a compiled keras.Model"),
        ("build_training_data_loader", lambda: iter([]), "returned a list_iterator"),
        ("build_training_data_loader", lambda: (X, Y[:3]), r"lengths are \[3, 10\]"),
        ("build_training_data_loader", lambda: (X[:0], Y[:0]), "training data holds no batches"),
        ("build_validation_data_loader", lambda: (X[:0], Y[:0]), "validation data holds no"),
    ],
)
def test_mistakes_are_named(method, result, complaint):
    with pytest.raises(errors.InvalidExperimentException, match=complaint):
        fit(Line, 1, **{method: result})


def test_several_slots_are_refused():
    env = harness.EnvContext({}, {"resources": {"slots_per_trial": 2}}, 0, managed_training=True)
    with pytest.raises(errors.InvalidConfigurationException, match="slots_per_trial is 2"):
        Line.trial_controller_class.pre_execute_hook(env, None)

"""Scripts that call `fit` themselves, cut short and run again from their first line."""

import contextlib
import itertools

import keras
import numpy as np
import pytest
from bridge_support import attempt, checkpoints, curve, pause
from keras_support import ON_TORCH, X, Y

from undeterred.keras import DeterminedCallback

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


class Crash(Exception):
    pass


def at_epoch(count, act):
    """A callback that acts as the attempt's `count`th epoch begins, over all its fits."""
    begun = itertools.count(1)
    return keras.callbacks.LambdaCallback(lambda epoch, logs: next(begun) == count and act())


def crash():
    raise Crash


def build(rate=0.05):
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(3), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def reporter(context):
    spec = context._attempt.link.spec
    return DeterminedCallback(context, spec.latest_checkpoint, spec.trial_id)


def assert_restarts_exactly(script, *crashes):
    """`script` returns what it has made of its fits. A crash at 0 comes after its last line."""
    with attempt("straight") as straight:
        expected = script(straight, [])
    for count in crashes:
        with attempt("broken") as context, pytest.raises(Crash):
            script(context, [at_epoch(count, crash)])
            crash()
    epochs = []
    with attempt("broken") as broken:
        watch = keras.callbacks.LambdaCallback(lambda epoch, logs: epochs.append(epoch))
        np.testing.assert_equal(script(broken, [watch]), expected)
    for group in ("training", "validation"):
        assert curve(broken.run.id, "loss", group) == curve(straight.run.id, "loss", group)
    return epochs, [step for step, _ in curve(broken.run.id, "loss")]


OPTIONS = {"validation_data": (X, Y), "verbose": 0}


def test_two_stages_each_go_on_from_their_own_checkpoint():
    def script(context, more):
        model, results = build(), []
        for is_tuning in (False, True):
            model.layers[0].trainable = is_tuning
            model.compile(keras.optimizers.Adam(0.01 if is_tuning else 0.1), "mse")
            plateau = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=1)
            callbacks = [reporter(context), plateau, *more]
            fitted = model.fit(X, Y, batch_size=4, epochs=3, callbacks=callbacks, **OPTIONS)
            results += [fitted.history["loss"], model.get_weights()]
        return results

    epochs, steps = assert_restarts_exactly(script, 3, 4)
    assert (epochs, steps) == ([2], [3, 6, 9, 12, 15, 18])


@pytest.mark.parametrize("checkpoint_epochs", [1, 0])
def test_a_fit_that_stopped_early_trains_no_more(checkpoint_epochs):
    def script(context, more):
        model = build()
        stopper = keras.callbacks.EarlyStopping(min_delta=9, patience=2, restore_best_weights=True)
        # It names no checkpoint, and so would start over.
        report = DeterminedCallback(context, None, 0, checkpoint_epochs=checkpoint_epochs)
        model.fit(X, Y, epochs=9, callbacks=[report, stopper, *more], **OPTIONS)
        return model.get_weights()

    assert assert_restarts_exactly(script, 3, 0) == ([], [1, 2, 3])


class Reshuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.rng, self.order = np.random.default_rng(0), np.arange(10)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def endless():
    rng = np.random.default_rng(0)
    return ((X[rows], Y[rows]) for rows in (rng.choice(10, 4) for _ in itertools.count()))


def backends_own(sized=True):
    if ON_TORCH:
        import torch

        samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        return torch.utils.data.DataLoader(samples, 4, shuffle=True)
    import tensorflow as tf

    samples = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(10)
    return (samples if sized else samples.filter(lambda x, y: True)).batch(4)


@pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:.*shuffle=True")
@pytest.mark.parametrize(
    "data, steps",
    [
        (Reshuffling, None),
        (endless, 2),
        (backends_own, None),
        *([] if ON_TORCH else [(backends_own, 3), (lambda: backends_own(sized=False), None)]),
    ],
)
def test_the_data_goes_on_in_its_order(data, steps):
    def script(context, more):
        model, callbacks = build(), [reporter(context), *more]
        model.fit(data(), epochs=4, steps_per_epoch=steps, callbacks=callbacks, **OPTIONS)
        return model.get_weights()

    assert assert_restarts_exactly(script, 3)[0] == [2, 3]


def test_a_pause_in_one_fit_keeps_the_next_from_starting():
    with attempt() as context, pytest.raises(SystemExit) as exit:
        model, pausing = build(), at_epoch(2, lambda: pause(context))
        for _ in range(2):
            model.fit(X, Y, epochs=3, callbacks=[pausing, reporter(context)], verbose=0)
    assert exit.value.code == 0
    assert [*checkpoints(context.run.id)] == [1, 2]


def test_only_the_first_stage_takes_a_warm_start():
    with attempt("source") as context:
        source = build()
        source.fit(X, Y, epochs=2, callbacks=[reporter(context)], verbose=0)
    with attempt("warm", source=checkpoints(context.run.id)[2].uuid) as context:
        model = build(rate=0.0)
        model.fit(X, Y, callbacks=[reporter(context)], verbose=0)
        np.testing.assert_equal(model.get_weights(), source.get_weights())
        model.set_weights(moved := [weights + 1 for weights in model.get_weights()])
        model.fit(X, Y, callbacks=[reporter(context)], verbose=0)
    np.testing.assert_equal(model.get_weights(), moved)


def test_a_fit_whose_validation_samples_differ_starts_again(caplog):
    for rows, count in ((slice(5), 2), (slice(5, 10), 0)):
        with attempt() as context, contextlib.suppress(Crash):
            callbacks = [reporter(context), at_epoch(count, crash)]
            held_out = X[rows], Y[rows]
            fitted = build().fit(X, Y, epochs=2, validation_data=held_out, callbacks=callbacks)
    assert fitted.epoch == [0, 1]
    assert "starts again from its beginning" in caplog.text

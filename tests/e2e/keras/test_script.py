import keras
import msgspec
import numpy as np
import pytest
from bridge_support import attempt

from undeterred import client, core
from undeterred.keras import DeterminedCallback, TensorBoard
from undeterred.tracking import scripts

# Keras's own conversion of PyTorch's tensors.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

X = np.random.default_rng(0).normal(size=(10, 2)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def fit(epochs, checkpoint=None, continue_id="a", pause_after=None, leap=1, **options):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse", steps_per_execution=leap)
    with core.init() as context:

        def pause(epoch, logs):
            if epoch + 1 == pause_after:
                flag = context._attempt.link.spec.preemption_flag
                flag.parent.mkdir(parents=True, exist_ok=True)
                flag.touch()

        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=pause),
            DeterminedCallback(context, checkpoint, continue_id, **options),
        ]
        settings = {"batch_size": 4, "shuffle": False, "validation_data": (X, Y), "verbose": 0}
        history = model.fit(X, Y, epochs=epochs, callbacks=callbacks, **settings).history
    trial = client.get_trial(context.run.id)
    return trial, history, {c.metadata["steps_completed"]: c for c in trial.list_checkpoints()}


def test_a_script_reports_pauses_and_resumes_exactly(tmp_path):
    trial, history, checkpoints = fit(4, checkpoint_epochs=3)
    assert checkpoints.keys() == {9, 12}
    for group, name in (("training", "loss"), ("validation", "val_loss")):
        assert trial.series("loss", group).value.tolist() == history[name]
        assert trial.series("batches", group).value.tolist() == [3, 6, 9, 12]
        assert trial.series("epochs", group).value.tolist() == [1, 2, 3, 4]

    _, before, checkpoints = fit(4, pause_after=2, checkpoint_epochs=0)
    assert checkpoints.keys() == {6}
    checkpoints[6].download(tmp_path / "paused")
    names = {path.name for path in (tmp_path / "paused").iterdir()}
    assert {"model_checkpoint.weights.h5", "callback_state"} <= names

    resumed, after, _ = fit(4, checkpoints[6].uuid)
    assert resumed.series("loss", "training").step.tolist() == [9, 12]
    assert (before["loss"], after["loss"]) == (history["loss"][:2], history["loss"])

    forked, afresh, _ = fit(1, checkpoints[6].uuid, continue_id="b")
    assert forked.series("loss", "training").step.tolist() == [3]
    assert afresh["val_loss"][0] < history["val_loss"][1]


@pytest.mark.parametrize("continue_id", ["a", "b"])
def test_a_continued_trial_and_a_warm_start_take_a_new_rate(continue_id):
    def train(rate, epochs, checkpoint, continue_id):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(rate), "mse")
        spec = msgspec.structs.replace(scripts.begin(), is_continued=checkpoint is not None)
        with core.Context(spec, core.DistributedContext.alone()) as context:
            callback = DeterminedCallback(context, checkpoint, continue_id)
            model.fit(X, Y, epochs=epochs, callbacks=[callback], verbose=0)
        return model.optimizer.get_config()["learning_rate"]

    train(0.25, 1, None, "a")
    (saved,) = client.get_trial(1).list_checkpoints()
    assert train(0.5, 2, saved.uuid, continue_id) == 0.5


def test_a_later_evaluation_does_not_replace_the_last_validation():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with core.init() as context:
        options = {"callbacks": [DeterminedCallback(context, None, 1)], "verbose": 0}
        history = model.fit(X, Y, validation_data=(X, Y), **options).history
        model.evaluate(X, Y + 100, **options)
    assert client.get_trial(1).series("loss", "validation").value.tolist() == history["val_loss"]


def test_a_search_is_not_left_without_its_metric():
    searcher = {"judged": True, "metric": "val_loss"}
    with (
        attempt(**searcher) as context,
        pytest.raises(ValueError, match="only: batches, epochs, loss"),
    ):
        DeterminedCallback(context, None, 1).on_test_end({"loss": 1.0})


def test_reports_follow_batches_even_when_keras_runs_several_at_once():
    trial, _, checkpoints = fit(2, leap=2, train_metrics_report_period=2)
    assert trial.series("loss", "training").step.tolist() == [2, 5, 6]
    assert checkpoints.keys() == {3, 6}


def test_bad_options_are_named_and_tensorboard_keeps_to_the_trial(caplog):
    with core.init() as context:
        for name, value in (("train_metrics_report_period", "batch"), ("checkpoint_epochs", -1)):
            with pytest.raises(ValueError, match=name):
                DeterminedCallback(context, None, 1, **{name: value})
        board = TensorBoard(context, "elsewhere", write_graph=False)
        assert board.log_dir == str(context.train.get_tensorboard_path())
    assert not board.write_graph
    assert "log_dir is ignored" in caplog.text

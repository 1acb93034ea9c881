"""Keras in processes of its own."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from support import printed, undeterred

from undeterred import client
from undeterred.keras import load_model_from_checkpoint_path

EXAMPLE = Path(__file__).parents[3] / "examples" / "keras"
BACKEND = keras.backend.backend()


def run_example(config, *overrides):
    backend = f"environment.environment_variables=[KERAS_BACKEND={BACKEND}]"
    changes = (backend, "reproducibility.experiment_seed=1", "max_restarts=0", *overrides)
    undeterred("run", EXAMPLE / config, *(f"--config={change}" for change in changes))
    return client.get_experiment(1)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_the_example_learns_and_its_checkpoint_loads(tmp_path):
    best = run_example("const.yaml").top_checkpoint()
    accuracy = best.training.validation_metrics["avgMetrics"]["val_accuracy"]
    best.download(tmp_path / "best")
    model = load_model_from_checkpoint_path(tmp_path / "best")
    x, y = runpy.run_path(str(EXAMPLE / "model_def.py"))["spirals"](256, seed=1)
    assert (model.predict(x, verbose=0).argmax(axis=1) == y).mean() == accuracy > 0.9


def test_the_example_search_stops_weak_trials():
    trials = run_example("adaptive.yaml", "searcher.max_trials=5").list_trials()
    lengths = [len(trial.series("loss")) for trial in trials]
    assert min(lengths) < max(lengths) == 160


def test_a_search_stops_a_weak_script_written_for_determined(project):
    project.write(
        "train.py",
        """
        import sys
        print("torch" in sys.modules)
        import keras, numpy
        import determined as det
        from determined.keras.callbacks import EarlyStopping

        info = det.get_cluster_info()
        line = keras.layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), line])
        model.compile(keras.optimizers.SGD(0.05 / info.trial.trial_id), "mse")
        x = numpy.ones((4, 1))
        with det.core.init() as core:
            report = det.keras.DeterminedCallback(core, info.latest_checkpoint, info.trial.trial_id)
            model.fit(x, x, epochs=3, validation_data=(x, x), callbacks=[report], verbose=2)
        """,
    )
    searcher = {"name": "async_halving", "metric": "loss", "max_length": None, "divisor": 3}
    searcher |= {"time_metric": "epochs", "max_time": 3, "num_rungs": 2}
    project.run(
        entrypoint="python train.py",
        searcher={**searcher, "max_trials": 2, "max_concurrent_trials": 1},
    )
    trials = [client.get_trial(1), client.get_trial(2)]
    assert [trial.state for trial in trials] == [client.TrialState.COMPLETED] * 2
    assert [len(trial.series("loss", "training")) for trial in trials] == [3, 1]
    assert printed(1)[0] == str(BACKEND == "torch" and sys.platform == "linux")  # A warm start.


@pytest.mark.parametrize(
    "absent, advice", [("keras", 'pip install ".[keras]"'), ("tensorflow", "KERAS_BACKEND=torch")]
)
def test_a_missing_package_is_one_line_of_advice(absent, advice, tmp_path):
    code = f"import sys; sys.modules[{absent!r}] = None; import undeterred.keras"
    variables = {**os.environ, "KERAS_BACKEND": "", "KERAS_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert advice in done.stderr.decode().splitlines()[-1]

"""What every controller promises, tested once for all of them.

Each framework has a module in `contract_trials/`, which imports nothing from the tests and defines:

- `Trial`, a trial class that takes a second at most to train `STEPS` batches. Its hyperparameters
  are `global_batch_size` (4) and `rate` (0.001 to 0.03), and a higher rate always validates better.
  It reports `loss` for every batch, and the same trial seed gives the same curve. Its optimizer has
  state, such as momentum, so that a resume which lost that state would bend the curve.
- `METRIC`, the name under which it reports a validation metric for which smaller is better.
- `RESUME_TOLERANCE`, how far a resumed curve may be from a straight one, relatively. 0 is exact.
"""

import importlib.metadata
import math
import os
import re
import runpy
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import hook_table
import msgspec
import numpy as np
import pytest

import undeterred
from undeterred import callbacks, client, core, harness, workload
from undeterred.errors import InvalidExperimentException
from undeterred.harness import Batch
from undeterred.harness.runner import run_trial
from undeterred.tracking import scripts

os.environ.setdefault("KERAS_BACKEND", "torch")
# Keras's own conversion of PyTorch's tensors.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

TRIALS = Path(__file__).parent / "contract_trials"
# Each trial's module, with the distribution that it needs and the start of that one's version.
NEEDS = {
    "noop_trial.py": ("numpy", ""),
    "pytorch_trial.py": ("torch", ""),
    "keras_trial.py": ("keras", "3."),
    "estimator_trial.py": ("tensorflow-estimator", "2."),
}
STEPS = 12
HPARAMS = {"global_batch_size": 4, "rate": 0.02}
LETTERS = dict(zip(workload.Workload.Kind, "TVCX", strict=True))


@dataclass
class Outcome:
    """`orders` has a word for each workload: Train, Validate, Checkpoint or eXit, and its step."""

    trial: client.Trial = None
    orders: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    hooks: list = field(default_factory=list)

    def spy_on(self, workloads):
        for order, args, respond in workloads:
            word = f"{LETTERS[order.kind]}{order.total_batches_processed}"
            self.orders.append(word)

            def answer(response, word=word, respond=respond):
                self.answers.append(word)
                respond(response)

            yield order, args, answer

    def checkpoints(self):
        return {c.metadata["steps_completed"]: c.uuid for c in self.trial.list_checkpoints()}


class Meddler(undeterred.Callback):
    """Calls `action(trainer)` after the report at `step`, and counts reports across resumes."""

    def __init__(self, outcome, step, action):
        self.outcome, self.step, self.action, self.reports = outcome, step, action, 0

    def on_train_metrics(self, trainer, avg_metrics, batch_metrics):
        self.reports += 1
        if trainer.global_step == self.step:
            self.action(trainer)

    def on_fit_end(self, trainer, loop):
        self.outcome.hooks.append(f"end after {self.reports} reports")

    def on_fit_exception(self, trainer, exception):
        self.outcome.hooks.append(type(exception).__name__)

    def finalize(self):
        self.outcome.hooks.append("finalize")

    def state_dict(self):
        return {"reports": self.reports}

    def load_state_dict(self, state_dict):
        self.reports = state_dict["reports"]


class Framework:
    def __init__(self, path):
        self.path = path
        module = runpy.run_path(str(path), run_name=path.stem)
        self.trial_class, self.metric = module["Trial"], module["METRIC"]
        self.tolerance = module["RESUME_TOLERANCE"]

    def fit(self, outcome=None, *, at=None, do=None, start=None, rate=HPARAMS["rate"], **named):
        """Train in this process, reporting every 2 batches and validating every 6."""
        outcome = outcome or Outcome()

        class Controller(self.trial_class.trial_controller_class):
            @classmethod
            def from_trial(cls, trial, context, env, workloads, *others):
                return super().from_trial(trial, context, env, outcome.spy_on(workloads), *others)

        class Trial(self.trial_class):
            trial_controller_class = Controller

            def build_callbacks(self):
                for record in ("orders", "answers", "hooks"):  # Each attempt has its own.
                    self.context.exclude_from_checkpoint(record)
                return {"meddler": Meddler(outcome, at, do), **named}

        config = {"searcher": {"metric": self.metric}}
        hparams = {**HPARAMS, "rate": rate}
        spec = msgspec.structs.replace(scripts.begin(config, hparams), seed=7)
        plan = harness.Plan(
            max_length=Batch(STEPS),
            reporting_period=Batch(2),
            validation_period=Batch(6),
            checkpoint_policy="all",
        )
        try:
            with core.Context(spec, core.DistributedContext.alone()) as core_context:
                env = harness.EnvContext(hparams, config, spec.seed, managed_training=False)
                Controller.pre_execute_hook(env, None)
                context = Trial.trial_context_class(core_context, hparams, config)
                run_trial(harness.Trainer(Trial(context), context), plan, start)
        finally:
            outcome.trial = client.get_trial(spec.trial_id)
        return outcome


@pytest.fixture(scope="module", params=NEEDS, ids=lambda name: name.removesuffix("_trial.py"))
def framework(request):
    distribution, series = NEEDS[request.param]
    versions = [found.version for found in importlib.metadata.distributions(name=distribution)]
    if not any(version.startswith(series) for version in versions):
        pytest.skip(f"needs {distribution}=={series}*" if series else f"needs {distribution}")
    return Framework(TRIALS / request.param)


def ask_to_stop(trainer):
    trainer.context.set_stop_requested(True)


def ask_to_pause(trainer):
    flag = trainer.context._core._attempt.link.spec.preemption_flag
    flag.parent.mkdir(parents=True, exist_ok=True)
    flag.touch()


def test_each_workload_is_answered_once_and_the_trial_terminates(framework):
    done = framework.fit()
    work = ["T0", "T2", "T4", "V6", "C6", "T6", "T8", "T10", "V12", "C12"]
    assert done.orders == [*work, "X12"]
    assert done.answers in (work, done.orders)  # The answer to TERMINATE is optional.
    assert done.hooks == ["end after 6 reports", "finalize"]
    assert done.trial.state is client.TrialState.COMPLETED
    assert done.trial.series("loss", "training").step.tolist() == list(range(1, STEPS + 1))
    validation = done.trial.series(framework.metric, "validation")
    assert validation.step.tolist() == [6, 12]
    assert validation.value[1] < validation.value[0]
    assert done.checkpoints().keys() == {6, 12}


def test_a_stop_request_checkpoints_and_completes(framework):
    done = framework.fit(at=4, do=ask_to_stop)
    assert done.orders == ["T0", "T2", "C4", "X4"]
    assert done.hooks == ["end after 2 reports", "finalize"]
    assert done.trial.state is client.TrialState.COMPLETED
    assert (len(done.trial.series("loss", "training")), done.checkpoints().keys()) == (4, {4})


def test_an_error_reaches_the_caller_and_the_callbacks(framework):
    done = Outcome()
    with pytest.raises(ZeroDivisionError):
        framework.fit(done, at=4, do=lambda trainer: 1 / 0)
    assert done.orders == done.answers == ["T0", "T2"]
    assert done.hooks == ["ZeroDivisionError", "finalize"]
    assert done.trial.state is client.TrialState.ERROR


def test_pause_then_resume_keeps_steps_optimizer_state_and_curves(framework):
    straight = framework.fit()
    paused = framework.fit(at=8, do=ask_to_pause)
    assert paused.orders == [*straight.orders[:6], "C8", "X8"]
    resumed = framework.fit(start=paused.checkpoints()[8])
    assert resumed.orders == straight.orders[6:]
    assert resumed.hooks == straight.hooks
    for name, group in (("loss", "training"), (framework.metric, "validation")):
        whole, *parts = (done.trial.series(name, group) for done in (straight, paused, resumed))
        assert [step for part in parts for step in part.step] == whole.step.tolist()
        joined = np.concatenate([part.value for part in parts])
        np.testing.assert_allclose(joined, whole.value, rtol=framework.tolerance)


def test_hooks_fire_as_documented_and_the_others_are_warned_about(framework, caplog):
    fired = []

    def recorder(hook):
        return lambda self, *args: fired.append(hook) or {}

    documented = hook_table.order(without=("Load", "Error"))
    Recorder = type("Recorder", (undeterred.Callback,), {h: recorder(h) for h in documented})
    framework.fit(recorder=Recorder(), throughput=callbacks.Throughput())

    inside_steps = [h for h in documented if re.search("ward|optimizer|scheduler", h)]
    starred = [h for h in documented if h not in hook_table.order(without=("*",))]
    unfired = {"pytorch_trial": [], "keras_trial": inside_steps}.get(framework.path.stem, starred)
    warned = [text for text in caplog.messages if "never calls" in text]
    assert re.findall(r"\bon_\w+", " ".join(warned)) == unfired
    assert all("'recorder'" in text for text in warned)
    if unfired:  # PyTorch's order is tested with a scheduler, which this trial lacks.
        expected = [hook for hook in documented if hook not in unfired]
        assert set(fired) == set(expected)
        # The first epoch ends after the first report.
        in_order = [hook for hook in expected if hook != "on_train_epoch_end"]
        assert sorted(in_order, key=fired.index) == in_order


def test_stock_callbacks_work_and_resume(framework):
    def stock():
        return {
            "guard": callbacks.NonFiniteGuard(),
            "throughput": callbacks.Throughput(),
            "early": callbacks.EarlyStopping(patience=1, min_delta=1e9),
        }

    paused = framework.fit(at=8, do=ask_to_pause, **stock())
    batches, samples = (
        paused.trial.series(f"{unit}_per_second/overall") for unit in ("batches", "samples")
    )
    assert batches.step.tolist() == [2, 4, 6, 8]
    np.testing.assert_allclose(samples.value, 4 * batches.value)
    resumed = stock()
    framework.fit(start=paused.checkpoints()[8], **resumed)
    best = paused.trial.series(framework.metric, "validation").value[0]
    assert resumed["early"].state_dict() == {"best": pytest.approx(best), "misses": 1}


def test_the_guard_ends_a_trial_that_diverges(framework):
    done = Outcome()
    with pytest.raises(InvalidExperimentException, match="Training diverged"):
        framework.fit(done, rate=math.nan, guard=callbacks.NonFiniteGuard())
    assert not done.checkpoints()


def test_an_asha_search_stops_weak_trials(framework, project):
    shutil.copy(framework.path, project.folder)
    project.run(
        entrypoint=f"{framework.path.stem}:Trial",
        hyperparameters={**HPARAMS, "rate": {"type": "double", "minval": 0.001, "maxval": 0.03}},
        scheduling_unit=2,
        reproducibility={"experiment_seed": 1},
        searcher={
            "name": "async_halving",
            "metric": framework.metric,
            "max_length": None,
            "time_metric": "batches",
            "max_time": STEPS,
            "num_rungs": 2,
            "divisor": 3,
            "max_trials": 4,
            "max_concurrent_trials": 1,
        },
    )
    trials = sorted(client.get_experiment(1).list_trials(), key=lambda trial: trial.id)
    assert [trial.state for trial in trials] == [client.TrialState.COMPLETED] * 4
    # With so few trials, one passes the rung only if it is the best to have reached it.
    at_rung = [trial.series(framework.metric, "validation").value[0] for trial in trials]
    passed = [value == min(at_rung[: n + 1]) for n, value in enumerate(at_rung)]
    assert not all(passed)
    lengths = [len(trial.series("loss", "training")) for trial in trials]
    assert lengths == [STEPS if has_passed else STEPS // 3 for has_passed in passed]

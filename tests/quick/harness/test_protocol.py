import numpy as np
import pytest

import undeterred
from undeterred import check, client, errors, util, workload
from undeterred.harness import Batch
from undeterred.harness.noop import NoOpController

Kind = workload.Workload.Kind


class OwnsItsLoop(undeterred.TrialController):
    """Like Keras: the framework's loop runs on, and a hook pulls the workloads."""

    def run(self):
        self.trained = self.remaining = 0
        while True:
            if not self.remaining:
                self.pull_until_there_is_training()
            self.trained, self.remaining = self.trained + 1, self.remaining - 1
            self.batches.append({"seen": self.trained})
            if not self.remaining:
                self.answer_training({"metrics": util.make_metrics(None, self.batches)})

    def pull_until_there_is_training(self):
        for order, args, respond in self.workloads:
            if order.kind is Kind.RUN_STEP:
                self.remaining, self.batches, self.answer_training = order.num_batches, [], respond
                return
            if order.kind is Kind.TERMINATE:
                raise errors.WorkerFinishedGracefully
            if order.kind is Kind.CHECKPOINT_MODEL:
                (args[0] / "count").write_text(str(self.trained))
                respond({"framework": "counting", "format": "text"})
            else:
                respond({"metrics": {"validation_metrics": {"validation_error": -self.trained}}})


def test_a_framework_that_owns_its_loop_pulls_workloads(fit, tmp_path):
    trial = client.get_trial(fit(OwnsItsLoop, max_length=Batch(7), validation_period=Batch(3)))
    assert trial.state is client.TrialState.COMPLETED
    assert trial.series("seen").value.tolist() == list(range(1, 8))
    assert trial.series("validation_error").step.tolist() == [3, 6, 7]
    best = trial.top_checkpoint()
    assert (best.metadata["framework"], best.metadata["steps_completed"]) == ("counting", 7)
    best.download(tmp_path / "best")
    assert (tmp_path / "best/count").read_text() == "7"


@pytest.mark.parametrize(
    "answer, complaint",
    [
        (lambda respond: None, "did not answer a RUN_STEP"),
        (lambda respond: [respond(workload.Skipped()) for _ in "12"], "RUN_STEP workload twice"),
        (lambda respond: respond(None), "must be a dict or Skipped"),
        (lambda respond: respond({"loss": 1}), '{"metrics": {"avg_metrics": ...}}'),
    ],
)
def test_each_workload_needs_exactly_one_proper_answer(fit, answer, complaint):
    class Careless(undeterred.TrialController):
        def run(self):
            for _, _, respond in self.workloads:
                answer(respond)

    with pytest.raises(errors.InternalException) as raised:
        fit(Careless, max_length=Batch(1))
    assert complaint in str(raised.value)
    assert client.get_trial(1).state is client.TrialState.ERROR


def test_a_controller_that_returns_early_has_not_completed(fit):
    class Quitter(undeterred.TrialController):
        def run(self):
            next(self.workloads)
            raise errors.WorkerFinishedGracefully

    with pytest.raises(errors.InternalException, match="before its last workload"):
        fit(Quitter, max_length=Batch(1))


def test_a_skipped_checkpoint_leaves_nothing(fit, home):
    class Skipping(NoOpController):
        def save(self, path):
            (path / "part").write_text("")
            raise errors.SkipWorkloadException

        def terminate(self):
            raise NotImplementedError

    trial = client.get_trial(fit(Skipping, max_length=Batch(1)))
    assert trial.state is client.TrialState.COMPLETED
    assert trial.list_checkpoints() == list((home / "checkpoints").iterdir()) == []


def test_a_failed_background_write_fails_the_trial_and_lists_nothing(fit, home):
    class Failing(NoOpController):
        def save(self, path):
            return {"write": lambda: 1 / 0}

    with pytest.raises(ZeroDivisionError):
        fit(Failing, max_length=Batch(1))
    assert client.get_trial(1).list_checkpoints() == list((home / "checkpoints").iterdir()) == []


def test_the_interceptor_keeps_one_answer():
    interceptor = workload.WorkloadResponseInterceptor()
    ((order, args, respond),) = interceptor.send(workload.train_workload(3, num_batches=5), [])
    assert (order.step_id, order.num_batches, args) == (3, 5, [])
    with pytest.raises(check.CheckFailedError, match="not been answered"):
        interceptor.result()
    respond({"metrics": {}})
    assert interceptor.metrics_result() == {"metrics": {}}
    with pytest.raises(check.CheckFailedError, match="twice"):
        respond({})


def test_a_workload_is_read_by_its_kinds_name():
    ids = {"experiment_id": 2, "trial_id": 3, "step_id": 4}
    data = {"kind": "TERMINATE", **ids, "num_batches": 0, "total_batches_processed": 0}
    assert workload.Workload.from_json(data) == workload.terminate_workload(4, 2, 3)


def test_metrics_are_averaged_by_kind():
    batches = [
        {"nan": np.nan, "vector": np.array([1, 3]), "ragged": [1, 2, 3], "one": [1]},
        {"nan": 1.0, "vector": np.array([5, 7]), "ragged": [10], "one": [2]},
    ]
    metrics = util.make_metrics(16, batches)
    np.testing.assert_equal(
        metrics["avg_metrics"], {"nan": np.nan, "vector": [3, 5], "ragged": 4, "one": 1.5}
    )
    assert metrics["num_inputs"] == 16
    with pytest.raises(check.CheckFailedError, match="same metrics"):
        util.make_metrics(None, [{"a": 1}, {"b": 1}])


@pytest.mark.parametrize(
    "name, passing, failing",
    [
        ("true", [1], [0]),
        ("false", [0], [1]),
        ("is_none", [None], [0]),
        ("is_not_none", [0], [None]),
        ("eq", [1, 1], [1, 2]),
        ("not_eq", [1, 2], [1, 1]),
        ("gt", [2, 1], [1, 1]),
        ("gt_eq", [1, 1], [0, 1]),
        ("lt", [1, 2], [1, 1]),
        ("lt_eq", [1, 1], [2, 1]),
        ("equal_lengths", ["ab", "cd"], ["a", "cd"]),
        ("len_eq", ["ab", 2], ["ab", 1]),
        ("is_in", [1, [1]], [2, [1]]),
        ("not_in", [2, [1]], [1, [1]]),
        ("is_type", [1, int], [True, int]),
        ("is_instance", [True, int], ["", int]),
        ("is_not_instance", ["", int], [True, int]),
        ("is_subclass", [bool, int], [int, bool]),
    ],
)
def test_checks(name, passing, failing):
    getattr(check, name)(*passing)
    with pytest.raises(check.CheckFailedError, match=r"^the \{reason\}"):
        getattr(check, name)(*failing, reason="the {reason}")

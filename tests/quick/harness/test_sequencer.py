import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from undeterred import client, util
from undeterred.errors import InvalidExperimentException
from undeterred.harness import Batch, Epoch, Plan, Range, Schedule
from undeterred.harness.noop import NoOpController
from undeterred.harness.plan import Cadence


def orders(fit, scores=(), **options):
    """The workloads that a plan issues, as `train 10`, `validate@10`, `save@10` and `end`."""
    seen, scores = [], list(scores)

    class Recording(NoOpController):
        def _carry_out(self, order, args):
            at = order.total_batches_processed
            words = (f"train {order.num_batches}", f"validate@{at}", f"save@{at}", "end")
            seen.append(words[order.kind.value - 1])
            return super()._carry_out(order, args)

        def compute_validation_metrics(self, step_id):
            if not scores:
                return super().compute_validation_metrics(step_id)
            return util.wrap_metrics(
                {"validation_metrics": {"validation_error": scores.pop(0)}}, False
            )

    fit(Recording, **options)
    return ", ".join(seen)


def test_a_workload_runs_to_the_next_boundary_of_any_kind(fit):
    plan = {
        "validation_period": Batch(10),
        "checkpoint_period": Batch(6),
        "checkpoint_policy": "none",
    }
    assert orders(fit, max_length=Batch(13), reporting_period=Batch(4), **plan) == (
        "train 4, train 2, save@6, train 2, train 2, validate@10, train 2, save@12, "
        "train 1, validate@13, save@13, end"
    )


def test_epochs_and_exact_points(fit):
    plan = {"validation_period": Epoch([1, 3]), "checkpoint_period": Batch({2, 99})}
    assert orders(fit, max_length=Epoch(4), checkpoint_policy="none", **plan) == (
        "train 2, save@2, train 3, validate@5, train 10, validate@15, train 5, validate@20, "
        "save@20, end"
    )


def test_best_saves_only_after_a_strictly_better_finite_validation(fit):
    scores = [math.nan, 3, 3, 4, 2, 5]
    issued = orders(fit, scores, max_length=Batch(6), validation_period=Batch(1))
    assert [order for order in issued.split(", ") if "save" in order] == [
        "save@2",
        "save@5",
        "save@6",
    ]


def test_the_initial_validation_is_not_repeated_by_a_resume(fit):
    plan = {"max_length": Batch(2), "initial_validation": True, "checkpoint_policy": "all"}
    assert orders(fit, **plan) == "validate@0, save@0, train 2, validate@2, save@2, end"
    first, last = client.get_trial(1).list_checkpoints("batches", client.OrderBy.ASC)
    assert orders(fit, start=first.uuid, **plan) == "train 2, validate@2, save@2, end"
    assert orders(fit, start=last.uuid, **plan) == "end"


def test_a_stop_request_saves_and_ends_without_validating(fit):
    plan = {"max_length": Batch(50), "reporting_period": Batch(5), "validation_period": Batch(5)}
    assert orders(fit, hparams={"request_stop": True}, **plan) == "train 5, save@5, end"


def test_reports_hold_averages_and_counts_and_series_hold_every_batch(fit):
    trial = client.get_trial(fit(max_length=Batch(10), reporting_period=Batch(6)))
    reports = list(trial.iter_metrics("training"))
    assert [report.metrics for report in reports] == [
        {"loss": pytest.approx(0.9), "batches": 6, "epochs": 1},
        {"loss": pytest.approx(0.81), "batches": 10, "epochs": 2},
    ]
    assert reports[1].batch_metrics == [{"loss": 0.81}] * 4
    assert trial.series("loss").step.tolist() == list(range(1, 11))


def test_batch_values_that_are_not_numbers_come_back_too(fit):
    batches = [{"a": None, "b": "x", "c": [1, 2]}, {"a": 4.0, "b": "y", "c": [3, 4]}]

    class Mixed(NoOpController):
        def train_for_step(self, step_id, num_batches):
            return util.wrap_metrics(util.make_metrics(None, batches), False)

    trial = client.get_trial(fit(Mixed, max_length=Batch(2)))
    (report,) = trial.iter_metrics("training")
    assert report.batch_metrics == batches
    assert report.metrics == {"a": 4.0, "b": None, "c": [2.0, 3.0], "batches": 2, "epochs": 0}
    assert trial.series("a").step.tolist() == [2]


def test_a_misspelt_search_metric_is_warned_of_once(fit, caplog):
    class Misspelt(NoOpController):
        def compute_validation_metrics(self, step_id):
            return {"metrics": {"validation_metrics": {"validation_eror": 1}}}

    fit(Misspelt, max_length=Batch(2), validation_period=Batch(1))
    assert caplog.text.count("Did you mean 'validation_eror'?") == 1


class Odd:
    def __contains__(self, number):
        return number % 2 == 1


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(-1, 9)
    | st.lists(st.integers(0, 40))
    | st.sampled_from(
        [range(3, 30, 4), Odd(), Schedule([Range(0, 9, 3, True), Range(9, 10**15, 7)])]
    ),
    st.sampled_from([(Batch, 1), (Epoch, 3)]),
    st.integers(0, 40),
)
def test_a_cadence_agrees_with_counting(value, unit, step):
    kind, size = unit
    is_point = (lambda n: n % max(value, 1) == 0) if isinstance(value, int) else value.__contains__
    due = [s for s in range(step + 1, 41) if s % size == 0 and is_point(s // size)]
    cadence = Cadence(kind(value), 3, 40)
    assert [each for run in cadence.between(step, 40) for each in run] == due
    assert cadence.next_after(step, 40) == [*due, 40][0]
    assert [s for s in range(step + 1, 41) if s in cadence] == due


def test_records_become_batches_and_zero_means_only_at_the_end():
    config = {
        "searcher": {"max_length": {"records": 100}},
        "min_validation_period": {"records": 3},
        "min_checkpoint_period": {"batches": 0},
        "scheduling_unit": 100,
        "checkpoint_policy": "best",
        "perform_initial_validation": False,
    }
    plan = Plan.from_config(config, {"global_batch_size": 8})
    assert (plan.max_length.value, plan.validation_period.value) == (12, 1)
    assert plan.checkpoint_period is None
    with pytest.raises(InvalidExperimentException, match="global_batch_size"):
        Plan.from_config(config, {})


@pytest.mark.parametrize("length", [Batch(0), Batch([3]), 5])
def test_a_length_must_be_one_positive_amount(length):
    with pytest.raises((TypeError, ValueError), match="max_length"):
        Plan(max_length=length)

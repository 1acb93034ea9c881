import math

import pytest

from undeterred.errors import InvalidExperimentException
from undeterred.search import Stop, TrialExit, Validated, preview
from undeterred.search._plan import brackets_of


@pytest.fixture
def halving(start):
    """Rungs at 100, 300 and 900."""

    def halving(**settings):
        usual = {"max_time": 900, "divisor": 3, "num_rungs": 3, "max_trials": 10}
        return start("async_halving", **usual | settings)

    return halving


@pytest.fixture
def brackets(configure):
    def brackets(**settings):
        found = brackets_of(configure("adaptive_asha", **settings).searcher)
        return [(len(each.rungs), each.trials, each.concurrency) for each in found]

    return brackets


def test_determineds_worked_brackets(brackets):
    assert brackets(max_time=100, max_trials=10, max_concurrent_trials=2) == [(2, 7, 1), (1, 3, 1)]
    assert brackets(
        mode="conservative", max_time=1000, divisor=3, max_trials=10, max_concurrent_trials=5
    ) == [(3, 7, 2), (2, 2, 2), (1, 1, 1)]
    assert brackets(max_time=900, divisor=3, max_trials=10) == [(3, 7, 8), (2, 3, 8)]
    assert brackets(
        max_time=1000, max_trials=100, bracket_rungs=[2, 4, 3], max_concurrent_trials=0
    ) == [(4, 70, 8), (3, 22, 8), (2, 8, 8)]


def test_determineds_worked_preview(configure):
    config = configure("adaptive_asha", max_time=900, divisor=3, max_trials=10)
    assert [each.rungs for each in brackets_of(config.searcher)] == [(100, 300, 900), (300, 900)]
    plan = preview(config)
    assert (plan.trials, plan.unit, plan.warnings) == (10, "batches", [])
    assert plan.rows == [(5, 100), (3, 300), (2, 900)]


@pytest.mark.parametrize("sign", [1, -1])
def test_when_each_trial_is_worse_than_the_last_only_the_first_finishes(halving, sign):
    driver = halving(smaller_is_better=sign == 1)
    assert driver.run(lambda trial: sign * trial, range(100, 2000, 100)) == [900] + [100] * 9
    assert (driver.search.stops_trials, driver.search.milestones) == (True, [100, 300, 900])


def test_when_each_trial_is_better_than_the_last_all_finish(halving):
    assert halving().run(lambda trial: -trial, range(100, 2000, 100)) == [900] * 10


def test_second_best_passes_once_the_rung_holds_two_divisors(halving):
    losses = [0, 9, 8, 7, 6, 5]
    ends = halving(max_trials=6).run(losses.__getitem__, (100, 300, 900))
    assert ends == [900, 100, 100, 100, 100, 300]


def test_one_late_validation_enters_every_rung_that_it_has_reached(halving):
    driver = halving()
    assert driver.validate(0, 99, 9.0) == []
    assert driver.validate(0, 350, 1.0) == []
    assert driver.validate(1, 100, 0.0) == []
    assert driver.validate(1, 300, 2.0) == [Stop(1)]


def test_a_successor_comes_at_the_exit_and_not_at_the_stop(halving):
    driver = halving(max_concurrent_trials=1)
    assert driver.validate(0, 900, 1.0) == [Stop(0)]
    assert [action.trial for action in driver.exit(0)] == [1]


@pytest.mark.parametrize(("trials", "concurrency"), [(100, 9), (4, 4)])
def test_automatic_concurrency(halving, trials, concurrency):
    assert halving(max_trials=trials, max_concurrent_trials=0).peak == concurrency


@pytest.mark.parametrize(
    ("how", "passes"), [(TrialExit.FAILED, True), (TrialExit.COMPLETED, False)]
)
def test_a_crashed_trial_enters_its_next_rung_as_the_worst(halving, how, passes):
    driver = halving()
    driver.validate(0, 100, 1.0)
    for trial in range(1, 5):
        driver.exit(trial, how)
    assert (driver.validate(5, 100, 2.0) == []) == passes


def test_time_is_the_truncated_metric_and_a_validation_without_it_decides_nothing(halving):
    driver = halving(time_metric="epochs")
    for step, time in enumerate([{}, {"epochs": math.nan}, {"epochs": 899.9}], start=1000):
        assert driver.tell(Validated(0, step, {"loss": 1, **time})) == []
    assert driver.tell(Validated(0, 5, {"loss": 1, "epochs": 900.0})) == [Stop(0)]


def test_a_reported_batches_metric_outranks_the_step(halving):
    assert halving().tell(Validated(0, 900, {"loss": 1, "batches": 10})) == []


@pytest.mark.parametrize("smaller_is_better", [True, False])
@pytest.mark.parametrize("value", ["absent", None, "0.1", math.nan, math.inf, -math.inf, 10**400])
def test_a_trial_without_a_finite_metric_loses_even_if_first(halving, value, smaller_is_better):
    driver = halving(smaller_is_better=smaller_is_better)
    assert driver.tell(Validated(0, 100, {} if value == "absent" else {"loss": value})) == [Stop(0)]
    assert driver.validate(1, 100, 1e9 if smaller_is_better else -1e9) == []


def test_a_trial_that_ends_below_max_time_gets_a_successor(halving):
    assert halving(max_concurrent_trials=1).run(lambda trial: 0, steps=(50,)) == [50] * 10


def test_a_validation_after_a_stop_is_not_counted(halving):
    driver = halving()
    driver.validate(0, 100, 1.0)
    assert driver.validate(1, 100, 2.0) == [Stop(1)]
    assert driver.validate(1, 300, -5.0) == []
    assert driver.validate(0, 300, 1.0) == []


def test_a_flat_metric_stops_early(halving):
    assert halving().run(lambda trial: 0.5, (100, 300, 900)) == [900] + [100] * 9


def test_an_invalid_trial_leaves_its_rungs_and_is_replaced_for_free(halving):
    driver = halving(max_trials=2)
    driver.validate(0, 100, 0.0)
    assert [action.trial for action in driver.exit(0, TrialExit.INVALID_HP)] == [2]
    assert driver.validate(1, 100, 5.0) == []


def test_a_search_of_nothing_but_invalid_trials_ends(halving):
    driver = halving(max_trials=3)
    for _ in range(33):
        driver.exit(driver.unfinished[0], TrialExit.INVALID_HP)
    assert driver.unfinished == []


def test_depth_and_rungs_are_exact(start):
    driver = start("adaptive_asha", mode="aggressive", max_time=1000, divisor=10, max_trials=1000)
    assert driver.search.milestones == [1, 10, 100, 1000]
    driver = start("async_halving", num_rungs=3, max_time=121, divisor=1.1, max_trials=1)
    assert driver.search.milestones == [100, 110, 121]


def test_one_trial_minimums_stay_within_max_trials(brackets):
    found = brackets(max_time=999, max_trials=4, bracket_rungs=[5, 2, 1])
    assert [trials for _, trials, _ in found] == [2, 1, 1]


def test_with_less_concurrency_than_brackets_every_bracket_still_runs(start):
    settings = {"max_time": 900, "divisor": 3, "max_trials": 10, "max_concurrent_trials": 1}
    driver = start("adaptive_asha", mode="conservative", **settings)
    assert driver.run(lambda trial: trial, (100, 300, 900)) == [900, *[100] * 6, 900, 300, 900]
    assert driver.peak == 1


def test_a_small_bracket_lends_its_spare_concurrency(start):
    driver = start("adaptive_asha", max_time=999, max_trials=100, bracket_rungs=[5, 1])
    assert driver.peak == 16


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"max_trials": 2, "bracket_rungs": [3, 2, 1]}, "only 2 of the 3 brackets run"),
        ({"max_trials": 3}, "no trial is stopped early"),
        ({"bracket_rungs": [5]}, "some coincide: 1, 1, 4, 16, 64"),
        ({"max_length": {"batches": 9}}, "(9) ends trials before max_time (64)"),
        ({"sampler": "tpe"}, "raise max_trials or lower max_concurrent_trials"),
    ],
)
def test_the_preview_warns_of_settings_that_defeat_the_search(configure, settings, warning):
    config = configure("adaptive_asha", **{"max_time": 64, "max_trials": 16} | settings)
    (found,) = preview(config).warnings
    assert found.endswith(warning)


def test_an_absurd_depth_is_refused(configure):
    with pytest.raises(InvalidExperimentException, match="at most 100 rungs"):
        preview(configure("async_halving", num_rungs=10**12, max_time=9, max_trials=9))

import itertools
import math

import pytest

from undeterred.errors import InvalidExperimentException
from undeterred.search import Create, Search, TrialExit, preview, sample


def span(kind, low, high, count=None, **more):
    return {"type": kind, "minval": low, "maxval": high, "count": count, **more}


def choice(*values):
    return {"type": "categorical", "vals": list(values)}


def test_single_samples_once_and_is_never_replaced(start):
    driver = start("single", seed=3)
    assert driver.actions == [[Create(0, sample(driver.config.hyperparameters, 3, 0))]]
    assert driver.exit(0, TrialExit.INVALID_HP) == []
    assert (driver.search.stops_trials, driver.search.milestones) == (False, [])


def test_a_grid_sorts_names_varies_the_last_fastest_and_starts_from_the_end(start):
    space = {"b": {"z": choice(1, 2), "y": choice("p", "q"), "k": 7}, "a": choice(0, 5), "e": {}}
    points = [
        {"a": a, "b": {"y": y, "z": z, "k": 7}, "e": {}}
        for a, y, z in itertools.product((0, 5), "pq", (1, 2))
    ]
    assert list(start("grid", space).hparams.values()) == points[::-1]


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        (span("int", 0, 5, 3), [0, 3, 5]),
        (span("int", -5, 0, 3), [-5, -3, 0]),
        (span("int", 0, 1, 1), [1]),
        (span("int", -1, 0, 1), [-1]),
        (span("int", 0, 2, 100), [0, 1, 2]),
        (span("double", 0.1, 0.5, 3), [0.1, 0.3, 0.5]),
        (span("double", 0, 4, 1), [2.0]),
        (span("log", -5, -3, 3, base=10), [1e-5, 1e-4, 1e-3]),
        (span("log", 0, 4, 1, base=2), [4.0]),
        (choice({"a": 1}, [2], None), [{"a": 1}, [2], None]),
    ],
)
def test_grid_values(start, axis, values):
    found = [hparams["v"] for hparams in start("grid", {"v": axis}).hparams.values()]
    assert repr(found[::-1]) == repr(values)


def test_a_grid_is_indexed_up_to_its_limit_and_refused_beyond(configure):
    space = {name: span("int", 1, 1000, 1000) for name in "ab"}
    search = Search(configure("grid", space, max_concurrent_trials=1), 0)
    assert (search.planned_trials, search.start()) == (10**6, [Create(0, {"a": 1000, "b": 1000})])
    with pytest.raises(InvalidExperimentException, match="more than 1,000,000 points"):
        preview(configure("grid", {"c": span("double", 0, 1, 10**15)}))


@pytest.mark.parametrize("how", TrialExit)
def test_each_point_of_a_parallel_grid_runs_once(start, how):
    driver = start("grid", {"a": choice(1, 2, 3), "b": choice(4, 5)}, max_concurrent_trials=4)
    while driver.unfinished:
        driver.exit(driver.unfinished[-1], how)
    points = sorted((hparams["a"], hparams["b"]) for hparams in driver.hparams.values())
    assert points == list(itertools.product((1, 2, 3), (4, 5)))
    assert driver.peak == 4


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_a_search_resumed_after_30_trials_goes_on_to_new_configurations(start, sampler):
    driver = start("random", max_trials=40, max_concurrent_trials=2, sampler=sampler)
    driver.run(lambda trial: driver.hparams[trial]["x"], trials=30)
    resumed = driver.replayed(dict(driver.hparams))
    for each in (driver, resumed):
        each.run(lambda trial, each=each: each.hparams[trial]["x"])
    assert len({hparams["x"] for hparams in resumed.hparams.values()}) == 40
    assert resumed.hparams == driver.hparams


def test_recorded_hyperparameters_are_used_in_place_of_sampling(start):
    assert start("single").replayed({0: {"x": 7}}).hparams == {0: {"x": 7}}


def test_a_random_search_goes_on_after_nan(start):
    driver = start("random", max_trials=3, max_concurrent_trials=1)
    assert len(driver.run(lambda trial: math.nan)) == 3


@pytest.mark.parametrize(("cap", "effective"), [(0, 40), (None, 16), (3, 3), (99, 40)])
def test_concurrency(start, cap, effective):
    driver = start("random", max_trials=40, max_concurrent_trials=cap)
    assert driver.peak == driver.search.max_concurrent == effective


def test_random_replaces_an_invalid_trial_but_not_a_failed_one(start):
    driver = start("random", max_trials=1)
    assert [action.trial for action in driver.exit(0, TrialExit.INVALID_HP)] == [1]
    assert driver.exit(1, TrialExit.FAILED) == []


def test_the_order_of_nested_names_does_not_change_the_draws(start):
    x = span("double", 0, 1)
    first, second, reseeded = (
        start("random", space, seed, max_trials=3).hparams
        for space, seed in (
            ({"g": {"a": x, "b": x}, "c": x}, 1),
            ({"c": x, "g": {"b": x, "a": x}}, 1),
            ({"c": x, "g": {"b": x, "a": x}}, 2),
        )
    )
    assert first == second != reseeded


def test_a_grid_with_no_hyperparameters_has_one_trial(start):
    assert start("grid", {}).actions == [[Create(0, {})]]

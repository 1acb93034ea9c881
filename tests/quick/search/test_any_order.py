"""Whatever trials do, and in whatever order, a search ends within its limits and replays."""

import math
import random
from collections import Counter

import pytest

from undeterred.search import Exited, TrialExit, Validated, preview

SPACE = {
    "x": {"type": "log", "base": 3, "minval": -2, "maxval": 1, "count": 4},
    "g": {"n": {"type": "int", "minval": 0, "maxval": 9, "count": 3}},
}
READINGS = [{}, {"loss": math.nan}, {"loss": -math.inf}, {"loss": 0.5}]


def any_settings(name, rng):
    if name == "single":
        return {}
    settings = {"max_concurrent_trials": rng.choice([0, 1, 2, 3, 16])}
    if name == "grid":
        return settings
    settings["max_trials"] = rng.randint(1, 30)
    settings["sampler"] = "tpe" if rng.random() < 0.15 else "random"
    if name == "random":
        return settings
    settings |= {"max_time": rng.randint(1, 30), "divisor": rng.choice([1.5, 2, 3, 4])}
    if name == "async_halving":
        return settings | {"num_rungs": rng.randint(1, 5)}
    return settings | {
        "mode": rng.choice(["aggressive", "standard", "conservative"]),
        "bracket_rungs": rng.choice([[], [], [5, 1, 1, 2]]),
    }


def play(driver, rng):
    steps = Counter()
    endings = rng.choices(list(TrialExit), k=3)
    while driver.unfinished:
        assert len(driver.events) < 50_000
        trial = rng.choice(driver.unfinished)
        if rng.random() < (0.7 if trial in driver.stopped else 0.15):
            driver.exit(trial, rng.choice([TrialExit.COMPLETED, *endings]))
        else:
            steps[trial] += rng.randint(1, 6)
            metrics = rng.choice(READINGS) if rng.random() < 0.3 else {"loss": rng.random()}
            driver.tell(Validated(trial, steps[trial], metrics))


@pytest.mark.parametrize("name", ["single", "random", "grid", "async_halving", "adaptive_asha"])
def test_every_search_ends_within_its_limits_and_replays(start, name):
    for seed in range(60):
        rng = random.Random(seed)
        settings = any_settings(name, rng)
        driver = start(name, SPACE, seed, **settings)
        play(driver, rng)

        planned = {"single": 1, "grid": 12}.get(name) or settings["max_trials"]
        exits = Counter(event.how for event in driver.events if isinstance(event, Exited))
        free = min(exits[TrialExit.INVALID_HP], 10 * settings.get("max_trials", 0))
        assert len(driver.hparams) == planned + free, seed
        assert driver.peak == driver.search.max_concurrent, seed
        assert driver.peak <= (settings.get("max_concurrent_trials") or planned), seed

        plan = preview(driver.config)
        assert plan.trials == driver.search.planned_trials == planned, seed
        assert sum(count for count, _ in plan.rows) == planned * driver.search.stops_trials, seed

        recorded = rng.randint(0, len(driver.hparams))
        known = {trial: driver.hparams[trial] for trial in range(recorded)}
        assert driver.replayed(known).actions == driver.actions, seed

import math
import re
from pathlib import Path

import pytest

from undeterred.config import load_config
from undeterred.errors import InvalidExperimentException
from undeterred.search import Create, Searcher, Stop, preview, sample

ROOT = Path(__file__).parents[3]


@pytest.fixture
def custom(start):
    return lambda cls, **more: start("custom", custom_class=cls, **{"class": "mine:Mine"}, **more)


def starting_with(actions):
    return type("Mine", (Searcher,), {"start": lambda self: actions})


def test_partial_hyperparameters_are_completed_from_the_space(custom):
    x = {"type": "double", "minval": 0, "maxval": 1}
    space = {"g": {"a": x, "b": x}, "c": {"type": "const", "val": {"old": 1}}, "d": x}
    chosen = {"g": {"a": 5}, "c": {"new": 2}, "extra": (1, 2)}
    driver = custom(starting_with([Create(0, chosen)]), space=space, seed=4)
    drawn = sample(driver.config.hyperparameters, 4, 0)
    assert driver.hparams == {
        0: {"g": {"a": 5, "b": drawn["g"]["b"]}, "c": {"new": 2}, "d": drawn["d"], "extra": [1, 2]}
    }
    assert (driver.search.planned_trials, driver.search.stops_trials) == (None, True)


@pytest.mark.parametrize(
    ("actions", "fault"),
    [
        ([], "created no trial"),
        (Create(0), "not a list of actions"),
        ([{"x": 1}], "neither a Create nor a Stop"),
        ([Create(1)], "created trial 1 when 0 was next"),
        ([Create(0), Create(0)], "created trial 0 when 1 was next"),
        ([Create(0), Stop(1)], "stopped trial 1, which it has not created"),
        ([Create(0, [1])], "not a dict"),
        ([Create(0, {"x": {1}})], "cannot be stored as JSON"),
        ([Create(0, {"x": math.nan})], "cannot be stored as JSON"),
    ],
)
def test_a_faulty_action_is_named(custom, actions, fault):
    with pytest.raises(InvalidExperimentException, match=f"^the searcher Mine .*{fault}"):
        custom(starting_with(actions))


@pytest.mark.parametrize(
    ("cls", "fault"),
    [(dict, "be a subclass"), (len, "be a subclass"), (type("X", (Searcher,), {}), "define start")],
)
def test_a_class_that_is_no_searcher_is_refused(custom, cls, fault):
    with pytest.raises(InvalidExperimentException, match=f"mine:Mine must {fault}"):
        custom(cls)


def test_stopping_a_stopped_or_finished_trial_does_nothing(custom):
    class Eager(starting_with([Create(0), Create(1)])):
        def on_exit(self, event):
            return [Stop(0), Stop(1), Stop(1)]

    assert custom(Eager).exit(0) == [Stop(1)]


def test_the_manuals_searcher_climbs_and_replays(custom):
    (source,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guide/search.md").read_text(), re.S
    )
    namespace = {}
    exec(source, namespace)
    space = {"rate": {"type": "log", "base": 10, "minval": -2, "maxval": -1}}
    driver = custom(namespace["HillClimb"], space=space, args={"trials": 30})
    driver.run(lambda trial: driver.hparams[trial]["rate"])
    assert len(driver.hparams) == 30
    assert driver.hparams[29]["rate"] < 0.01
    assert driver.replayed(driver.hparams).actions == driver.actions


def test_the_manuals_preview_is_that_of_the_example():
    plan = preview(load_config(ROOT / "examples/mnist/adaptive.yaml").config)
    rows = "".join(f"| {count} | {time} |\n" for count, time in plan.rows)
    assert f"|---|---|\n{rows}\n" in (ROOT / "docs/guide/search.md").read_text()
    assert plan.warnings == []

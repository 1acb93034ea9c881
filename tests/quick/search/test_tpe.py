import math
import statistics
import subprocess
import sys
from collections import Counter

import optuna
import pytest
from optuna.trial import TrialState

from undeterred.errors import InvalidExperimentException
from undeterred.search import Search, TrialExit, preview

CHOICES = [{"kind": "adam"}, [1, 2], None, 1, True]
SPACE = {
    "optimizer": {"rate": {"type": "log", "base": 10, "minval": -6, "maxval": 0}, "eps": 1e-8},
    "optimizer.rate": {"type": "double", "minval": -1, "maxval": 1},
    "depth": {"type": "int", "minval": 1, "maxval": 9},
    "pick": {"type": "categorical", "vals": CHOICES},
    "only": {"type": "categorical", "vals": ["one"]},
}
SERIAL = {"sampler": "tpe", "max_concurrent_trials": 1}
HALVING = {"max_time": 9, "divisor": 3, "num_rungs": 3}


def bowl(hparams):
    return (math.log10(hparams["optimizer"]["rate"]) + 3) ** 2 + (hparams["depth"] - 7) ** 2 / 4


@pytest.mark.parametrize(
    ("name", "settings", "sign"), [("random", {}, 1), ("async_halving", HALVING, -1)]
)
def test_tpe_beats_random(start, name, settings, sign):
    def late_loss(sampler, seed):
        more = {"sampler": sampler, "smaller_is_better": sign == 1, "max_concurrent_trials": 2}
        driver = start(name, SPACE, seed, max_trials=50, **settings, **more)
        driver.run(lambda trial: sign * bowl(driver.hparams[trial]), (1, 3, 9))
        return statistics.median(bowl(driver.hparams[trial]) for trial in range(30, 50))

    tpe, random = (sum(late_loss(name, seed) for seed in range(3)) for name in ("tpe", "random"))
    assert tpe < random / 2


def test_suggestions_keep_the_shape_of_the_space_and_tell_true_from_1(start):
    space = {key: SPACE[key] for key in ("optimizer", "pick", "only")}
    driver = start("random", space, max_trials=60, **SERIAL)
    driver.run(lambda trial: float(driver.hparams[trial]["pick"] is not True))
    for hparams in driver.hparams.values():
        assert hparams["pick"] in CHOICES
        assert (hparams["only"], hparams["optimizer"]["eps"]) == ("one", 1e-8)
        assert 1e-6 <= hparams["optimizer"]["rate"] <= 1
    picks = Counter(repr(driver.hparams[trial]["pick"]) for trial in range(30, 60))
    assert picks["True"] > 2 * picks["1"]


def test_tpe_learns_to_avoid_invalid_values(start):
    driver = start("random", max_trials=40, **SERIAL)
    while driver.unfinished:
        (trial,) = driver.unfinished
        if driver.hparams[trial]["x"] > 0.3:
            driver.exit(trial, TrialExit.INVALID_HP)
        else:
            driver.run(lambda trial: 0.0, trials=1)
    assert len(driver.hparams) < 80  # Drawn at random, it would take 133.


def test_what_optuna_is_told_of_each_ending(start):
    driver = start("async_halving", max_trials=6, sampler="tpe", **HALVING)
    driver.validate(0, 1, 2.0)
    driver.validate(0, 9, 3.0)
    driver.validate(1, 1, 1.0)
    driver.validate(1, 3, 4.0)
    driver.validate(1, 4, 0.0)
    driver.validate(2, 1, math.nan)
    for trial, how in enumerate([TrialExit.COMPLETED] * 3 + [TrialExit.FAILED, TrialExit.CANCELED]):
        driver.exit(trial, how)
    tpe = driver.search._tpe
    told = tpe._storage.get_all_trials(tpe._study_id)
    assert [(each.state, each.value, each.intermediate_values) for each in told] == [
        (TrialState.COMPLETE, 2.0, {}),
        (TrialState.PRUNED, None, {1: 1.0, 3: 4.0}),
        (TrialState.PRUNED, None, {}),
        (TrialState.PRUNED, None, {}),
        (TrialState.FAIL, None, {}),
        (TrialState.RUNNING, None, {}),
    ]
    assert told[5].params


def test_replay_learns_from_recorded_values_without_sampling(start, monkeypatch):
    driver = start("random", max_trials=31, **SERIAL)
    driver.run(lambda trial: abs(trial - 25), trials=29)
    with monkeypatch.context() as patch:
        patch.setattr(optuna.samplers, "TPESampler", None)
        resumed = driver.replayed({trial: {"x": trial / 30} for trial in range(30)})
    (created,) = resumed.exit(29)
    assert created.hparams["x"] == pytest.approx(25 / 30, abs=0.15)


def test_recorded_values_from_another_space_do_not_break_it(start):
    driver = start("random", SPACE, max_trials=14, **SERIAL)
    driver.run(float, trials=11)
    foreign = [{}, {"optimizer": {"rate": 0}, "depth": "deep", "pick": 9, "optimizer.rate": 5}]
    resumed = driver.replayed({trial: foreign[trial % 2] for trial in range(12)})
    resumed.run(float)
    assert resumed.hparams[13].keys() == SPACE.keys()


def test_a_missing_optuna_gets_an_install_line(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    config = configure("random", max_trials=1, sampler="tpe")
    for use in (preview, lambda config: Search(config, 0)):
        with pytest.raises(InvalidExperimentException, match=r'pip install "\.\[optuna\]"'):
            use(config)


def test_optuna_is_imported_only_for_tpe_and_prints_nothing():
    script = """
import sys
from undeterred.config import load_config
from undeterred.search import *
for sampler in ("random", "tpe"):
    assert "optuna" not in sys.modules
    search = Search(load_config({
        "searcher": {"name": "random", "metric": "m", "max_trials": 40, "sampler": sampler},
        "hyperparameters": {"x": {"type": "int", "minval": 0, "maxval": 9}},
    }).config, 0)
    search.start()
    for trial in range(40):
        search.tell(Validated(trial, 1, {"m": trial}))
        search.tell(Exited(trial, TrialExit.COMPLETED))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

"""A callback's state loads even if its pickle names the modules of commit efebe41."""

import sys
import types

import pytest
from torch_support import Classifier, fit

import undeterred
from undeterred import Range, Schedule


class Keeper(undeterred.Callback):
    def __init__(self, schedule=None):
        self.schedule = schedule

    def state_dict(self):
        return {"schedule": self.schedule}

    def load_state_dict(self, state_dict):
        self.schedule = state_dict["schedule"]


def trial_with(callback):
    class Keeping(Classifier):
        def build_callbacks(self):
            return [callback]

    return Keeping


def test_a_schedule_that_was_pickled_under_its_old_module_is_restored():
    schedule = Schedule([Range(1, 5)])
    old = types.ModuleType("undeterred.harness._schedule")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, old.__name__, old)
        for kind in (Range, Schedule):
            setattr(old, kind.__name__, kind)
            patch.setattr(kind, "__module__", old.__name__)
        saved = fit(trial_with(Keeper(schedule)), 2).checkpoints[2]

    resumed = Keeper()
    fit(trial_with(resumed), 3, latest_checkpoint=saved.uuid)
    assert resumed.schedule == schedule

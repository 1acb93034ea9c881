"""Trials made of random habits are killed at random, and compared with their unbroken twins.

`HABITS=300 pytest tests/e2e/pytorch/test_habits.py` runs that many, and `HABITS=300:600` others.
"""

import os
import shutil
from pathlib import Path

import pytest
from torch_support import same, stored_state

from undeterred import client
from undeterred.system.importing import import_from_path, load_qualified

CASES = range(*map(int, os.environ.get("HABITS", "12").split(":")))
# Ranks, batches in an optimizer step, and the period of checkpoints. Each gets every fourth case.
SETTINGS = [
    (1, 1, {"batches": 4}),
    (1, 3, {"batches": 1}),
    (2, 1, {"epochs": 1}),
    (2, 2, {"batches": 3}),
]


def results(trial):
    curves = {key: trial.series(key[1], key[0]) for key in trial.series_names()}
    curves = {k: (c.step.tolist(), c.value.tolist()) for k, c in curves.items() if k[0] != "system"}
    return curves, stored_state(trial.select_checkpoint(latest=True))["models_state_dict"][0]


@pytest.mark.timeout(120 + 30 * len(CASES))
@pytest.mark.parametrize(("ranks", "accumulation", "period"), SETTINGS)
def test_a_killed_trial_ends_like_its_unbroken_twin(project, tmp_path, ranks, accumulation, period):
    shutil.copy(Path(__file__).with_name("habitual_trial.py"), project.folder)
    place = SETTINGS.index((ranks, accumulation, period))
    cases = [case for case in CASES if case % len(SETTINGS) == place]
    for data in ({}, {"notes": str(tmp_path)}):
        config = project.config(
            entrypoint="habitual_trial:Habitual",
            data=data,
            hyperparameters={
                "global_batch_size": 6,
                "case": {"type": "categorical", "vals": cases},
            },
            searcher={"name": "grid", "metric": "loss", "max_length": {"epochs": 5}},
            resources={"slots_per_trial": ranks},
            optimizations={"aggregation_frequency": accumulation},
            min_validation_period={"batches": 7},
            min_checkpoint_period=period,
            checkpoint_policy="none",
            checkpoint_storage={"save_trial_latest": 1},
            scheduling_unit=2,
            max_restarts=2,
        )
        run = project.start_command("run", config, project.folder)
        output = run.communicate()[0]
        assert run.returncode == 0, output[-4000:]

    with import_from_path(project.folder):
        plan = load_qualified("habitual_trial:Plan")
    twins = ({t.hparams["case"]: t for t in client.get_experiment(n).list_trials()} for n in (1, 2))
    unbroken, broken = twins
    faults = []
    for case in cases:
        twin, trial = unbroken[case], broken[case]
        if errors := [each.error for each in (twin, trial) if each.state.name != "COMPLETED"]:
            faults.append(f"{case} ({plan(case)}): {errors[0]}")
            continue
        assert (twin.restarts, trial.restarts) == (0, len(plan(case).kills)), case
        (curves, weights), (expected_curves, expected_weights) = results(trial), results(twin)
        verdicts = {resume.verdict for resume in trial.resumes}
        if (
            curves != expected_curves
            or not same(weights, expected_weights)
            or "differs" in verdicts
        ):
            series = [key for key in curves if curves[key] != expected_curves.get(key)]
            faults.append(f"{case} ({plan(case)}): {series} {[*map(str, trial.resumes)]}")
    assert not faults, "\n".join(faults)

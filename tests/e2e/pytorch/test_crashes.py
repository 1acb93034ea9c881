"""Real experiments whose processes are killed. An epoch is 8 batches, and a trial is 20."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch_support
from torch_support import by_step, flat, same, stored_state

from undeterred import client

LENGTH = 20


@dataclass
class Outcome:
    output: str
    trial: client.Trial
    folder: Path

    def notes(self, kind, rank=0):
        lines = (self.folder / f"{rank}.jsonl").read_text().splitlines()
        return [rest for noted, *rest in map(json.loads, lines) if noted == kind]

    def curves(self):
        results = [key for key in self.trial.series_names() if key[0] != "system"]
        found = {key: self.trial.series(key[1], key[0]) for key in results}
        return {key: (each.step.tolist(), each.value.tolist()) for key, each in found.items()}

    def weights(self):
        saved = by_step(self.trial).items()
        return {step: stored_state(each)["models_state_dict"][0] for step, each in saved}

    def best_step(self):
        return self.trial.top_checkpoint().metadata["steps_completed"]


@pytest.fixture
def run(project, tmp_path):
    shutil.copy(torch_support.__file__, project.folder)
    shutil.copy(Path(__file__).with_name("crashing_trial.py"), project.folder)
    outcomes = []

    def run_experiment(crashes=(), *, ranks=1, data=None, check=True, **settings):
        notes = tmp_path / f"notes-{len(outcomes)}"
        notes.mkdir()
        defaults = {
            "entrypoint": "crashing_trial:Crashing",
            "data": {"notes": str(notes), "crashes": crashes, **(data or {})},
            "hyperparameters": {"global_batch_size": 8},
            "searcher": {"metric": "validation_loss", "max_length": {"batches": LENGTH}},
            "resources": {"slots_per_trial": ranks},
            "min_validation_period": {"batches": 10},
            "min_checkpoint_period": {"batches": 5},
            "scheduling_unit": 3,
            "max_restarts": len(crashes),
        }
        result = project.run(check=check, **{**defaults, **settings})
        trial = client.get_trial(len(outcomes) + 1)
        outcomes.append(Outcome(result.stdout + result.stderr, trial, notes))
        return outcomes[-1]

    return run_experiment


@dataclass
class Twin:
    """An unbroken run's results, which outlive the store of the test that trained it."""

    curves: dict
    weights: dict
    best_step: int


@pytest.fixture(scope="session")
def twins():
    return {}


@pytest.fixture
def unbroken(run, twins):
    """The twin with these settings, which is trained for the first test that asks."""

    def twin(**settings):
        key = json.dumps(settings, sort_keys=True)
        if key not in twins:
            outcome = run(**settings)
            twins[key] = Twin(outcome.curves(), outcome.weights(), outcome.best_step())
        return twins[key]

    return twin


def assert_alike(broken, twin):
    assert broken.curves() == twin.curves
    assert broken.curves()["training", "loss"][0] == list(range(1, LENGTH + 1))
    listed = sorted(c.metadata["steps_completed"] for c in broken.trial.list_checkpoints())
    assert listed == [5, 10, 15, 20]
    for step, weights in broken.weights().items():
        assert same(weights, twin.weights[step]), step
    assert broken.best_step() == twin.best_step


def steps_trained(outcome):
    return [step for step, _ in outcome.notes("train")]


@pytest.mark.parametrize("workers", [0, 2])
def test_killed_early_mid_epoch_and_mid_checkpoint_it_ends_bit_for_bit(run, unbroken, workers):
    data = {"workers": workers}
    broken = run([("train", 4, 0), ("train", 7, 0), ("write", 15, 0)], data=data)
    assert_alike(broken, unbroken(data=data))
    assert steps_trained(broken) == [*range(4), *range(7), *range(5, 15), *range(10, LENGTH)]


def test_killed_during_a_background_write_it_ends_bit_for_bit(run, unbroken):
    settings = {"data": {"large": True}, "optimizations": {"aggregation_frequency": 2}}
    broken = run([("background", 10, 0)], **settings)
    assert_alike(broken, unbroken(**settings))
    assert steps_trained(broken) == [*range(12), *range(5, LENGTH)]


@pytest.mark.parametrize("ranks", [2, 4])
def test_killing_any_rank_resumes_bit_for_bit(run, unbroken, ranks):
    broken = run([("train", 7, 0), ("train", 13, ranks - 1)], ranks=ranks)
    assert_alike(broken, unbroken(ranks=ranks))
    assert broken.notes("start") == [[0], [5], [10]]
    for rank in range(ranks):
        lines = list(broken.trial.iter_logs(rank_ids=[rank], search_text="hello"))
        assert lines
        assert all(f"[rank={rank}] || hello from {rank}" in line for line in lines)


def test_a_split_from_fresh_entropy_leaks_to_no_attempt_and_no_rank(run):
    outcome = run([("train", 3, 1), ("train", 12, 0)], ranks=2, data={"entropy": True})
    splits = outcome.trial.splits()
    assert sorted(splits["train"] + splits["validation"]) == list(range(80))
    for kind, name in (("train", "train"), ("validate", "validation")):
        seen = flat(ids for rank in (0, 1) for _, ids in outcome.notes(kind, rank))
        assert set(seen) == set(splits[name])
    assert any("may be stale" in line for line in outcome.trial.iter_logs())


def test_an_error_on_rank_1_during_validation_ends_all_and_is_the_one_shown(run):
    outcome = run([("raise", 10, 1)], ranks=2, check=False, max_restarts=0)
    assert outcome.trial.state.name == "ERROR"
    for text in (outcome.output, outcome.trial.error):
        assert "KeyError: 'the real cause'" in text
        assert "Another rank exited" not in text


SCRIPT = """
import determined as det
from crashing_trial import Crashing
from determined import pytorch

with pytorch.init(distributed=det.core.DistributedContext.from_torch_distributed()) as context:
    pytorch.Trainer(Crashing(context), context).fit(
        checkpoint_period=pytorch.Batch(5),
        validation_period=pytorch.Batch(10),
        reporting_period=pytorch.Batch(3),
        latest_checkpoint=det.get_cluster_info().latest_checkpoint,
    )
"""


def test_a_killed_trainer_script_ends_like_an_unbroken_trial_class(run, unbroken, project):
    project.write("train.py", SCRIPT)
    entrypoint = "python3 -m determined.launch.torch_distributed python3 train.py"
    assert_alike(run([("train", 7, 1)], ranks=2, entrypoint=entrypoint), unbroken(ranks=2))

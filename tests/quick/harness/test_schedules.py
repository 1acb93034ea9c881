import dataclasses

import pytest

from undeterred import Range, Schedule, client
from undeterred.config import load_config
from undeterred.harness import Plan


def test_a_schedule_agrees_with_the_list_of_its_numbers():
    ranges = [Range(3, 10, 4, True), Range(10, 13, 2, True), Range(20, 30, 6)]
    for subject, numbers in [(Schedule(ranges), [3, 7, 9, 10, 12, 20, 26]), (ranges[0], [3, 7, 9])]:
        assert (list(subject), len(subject)) == (numbers, len(numbers))
        assert (subject.start, subject.final_step) == (numbers[0], numbers[-1])
        for index in range(-1, 32):
            assert subject.match(index) == (index in subject) == (index in numbers)
            later = [number for number in numbers if number > index]
            assert subject.next_immediate_step(index) == min(later, default=None)
    assert dataclasses.asdict(Schedule(ranges[:1])) == {
        "intervals": [{"start": 3, "end": 10, "step": 4, "include_last": True}]
    }


def test_a_malformed_schedule_is_refused():
    with pytest.raises(ValueError, match="must start after"):
        Schedule([Range(0, 5), Range(4, 6)])
    with pytest.raises(ValueError, match="0 <= start < end"):
        Range(5, 5)
    with pytest.raises(TypeError, match="whole numbers"):
        Range(0, 1e4)
    with pytest.raises(TypeError, match="list of Range objects"):
        Schedule([range(5)])


def test_a_config_gives_uneven_periods_that_a_resume_keeps(fit):
    config = {
        "searcher": {"name": "single", "metric": "validation_error", "max_length": {"batches": 42}},
        "checkpoint_policy": "none",
        "min_validation_period": {"epochs": [{"start": 0, "step": 1}, {"start": 3, "step": 4}]},
        "min_checkpoint_period": {
            "batches": [1, {"start": 4, "end": 13, "step": 3, "include_last": True}, 20, 99]
        },
    }
    plan = vars(Plan.from_config(load_config(config).config.resolved(), {}))

    def steps(trial):
        saved = sorted(c.metadata["steps_completed"] for c in trial.list_checkpoints())
        return saved, trial.series("validation_error").step.tolist()

    trial = client.get_trial(fit(**plan))  # An epoch is five batches.
    assert steps(trial) == ([1, 4, 7, 10, 12, 20, 42], [5, 10, 15, 35, 42])
    (middle,) = (c for c in trial.list_checkpoints() if c.metadata["steps_completed"] == 7)
    resumed = client.get_trial(fit(**plan, start=middle.uuid))
    assert steps(resumed) == ([10, 12, 20, 42], [10, 15, 35, 42])

import datetime

import pytest
from recording import open_trial

from undeterred import client
from undeterred.journal.records import LogLines


def texts(lines):
    return [line.partition(" || ")[2].removesuffix("\n") for line in lines]


@pytest.fixture
def trial():
    with open_trial() as context:
        context._attempt.link.append(LogLines(100.0, 0, "stdout", ["a", "DEBUG: b"]))
        context._attempt.link.append(LogLines(200.0, 1, "stderr", ["WARNING: c 5%"]))
        context._attempt.link.append(LogLines(300.0, 0, "stderr", ["ERROR: d", "e"]))
    return client.get_trial(1)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, "abcde"),
        ({"head": 2}, "ab"),
        ({"tail": 2}, "de"),
        ({"tail": 0}, ""),
        ({"rank_ids": [1]}, "c"),
        ({"stdtypes": ["stderr"]}, "cde"),
        ({"min_level": "INFO"}, "acde"),
        ({"min_level": "warning", "tail": 1}, "d"),
        ({"timestamp_after": 150, "timestamp_before": "1970-01-01T00:04:00Z"}, "c"),
        ({"timestamp_after": datetime.datetime.fromtimestamp(250)}, "de"),
        ({"search_text": "%"}, "c"),
    ],
)
def test_filters(trial, filters, expected):
    assert "".join(t.split(": ")[-1][0] for t in texts(trial.iter_logs(**filters))) == expected


@pytest.mark.parametrize(
    "filters",
    [
        {"head": 1, "tail": 1},
        {"tail": -1},
        {"min_level": "LOUD"},
        {"stdtypes": ["stdin"]},
        {"timestamp_after": "noon"},
    ],
)
def test_bad_filters_are_refused_at_the_call(trial, filters):
    with pytest.raises(ValueError):
        trial.iter_logs(**filters)


def test_a_line_has_its_time_and_rank(trial, caplog):
    first = next(trial.logs(container_ids=["x"]))
    assert first == "[1970-01-01T00:01:40.000000Z] [rank=0] || a\n"
    assert "container_ids has no effect" in caplog.text


def test_a_log_of_several_pages_is_whole_from_either_end():
    lines = [str(number) for number in range(10_050)]
    with open_trial() as context:
        context.run.log_text("\n".join(lines))
    trial = client.get_trial(1)
    assert texts(trial.iter_logs()) == lines
    assert texts(trial.iter_logs(tail=10_020)) == lines[30:]


def test_following_gives_each_line_once_and_ends_with_the_trial():
    with open_trial() as context:
        context.run.log_text("old\nrecent")
        followed = client.get_trial(1).iter_logs(follow=True, tail=1)
        assert texts([next(followed)]) == ["recent"]
        context.run.log_text("new")
        assert texts([next(followed)]) == ["new"]
        context.run.log_text("last")
    assert texts(followed) == ["last"]

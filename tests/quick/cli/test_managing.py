import json
import os
import pty
import shutil
import sys

import pytest
from recording import open_trial, record_scores, save, saved_steps, uuid_at
from support import undeterred

from undeterred import client


@pytest.fixture
def answer(monkeypatch):
    """Put a terminal on standard input, and return a way to type into it."""
    keyboard, terminal = pty.openpty()
    with os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda text: os.write(keyboard, f"{text}\n".encode())
    os.close(keyboard)


def test_editing_and_archiving(run):
    record_scores([], labels=["old"])
    run("e set name 1 'new name'")
    run("e set description 1 why")
    run("e set notes 1 '[bold]\x1b[2J'")
    run("e label add 1 new")
    run("e label remove 1 old")
    run("e archive 1")
    assert json.loads(run("e ls --json")) == []
    (found,) = json.loads(run("e ls -a --json"))
    assert (found["name"], found["description"], found["labels"]) == ("new name", "why", ["new"])
    assert r"Notes of experiment 1: [bold]\x1b[2J" in run("e describe 1")
    run("e unarchive 1")
    assert "new name" in run("e ls")


@pytest.mark.parametrize(
    "line",
    [
        "e delete 1",
        "e set gc-policy 1 --save-trial-latest 0",
        "c delete {uuid}",
        "c rm {uuid} --glob weights",
    ],
)
def test_without_a_terminal_only_yes_deletes(run, line):
    record_scores([1, 2])
    line = line.format(uuid=uuid_at(1, 2))
    assert "--yes" in run(line, status=1)
    assert saved_steps(1) == [1, 2]
    run(f"{line} --yes")
    assert 2 not in saved_steps(1)


def test_a_terminal_is_asked(run, answer):
    record_scores([1])
    answer("n")
    assert "Delete experiment 1 (test)" in run("e delete 1", status=1)
    assert saved_steps(1) == [1]
    answer("y")
    run("e delete 1")
    assert client.list_experiments() == []


def test_the_warning_is_printed(home):
    record_scores([1])
    shutil.rmtree(home / "checkpoints" / uuid_at(1, 1))
    result = undeterred("e", "delete", 1, "--yes")
    assert result.stderr.startswith("Warning: Checkpoint ")
    assert result.stdout == "Deleted experiment 1\n"


def test_dry_runs_name_what_would_go(run):
    record_scores([1, 2, 3], checkpoint_storage={"save_trial_latest": 1})
    best, middle, latest = (uuid_at(1, step) for step in (1, 2, 3))
    printed = run("e set gc-policy 1 --save-trial-best 0 --dry-run")
    assert best in printed and latest not in printed and "Would delete 2 checkpoints" in printed
    printed = run("e gc 1 --dry-run")
    assert middle in printed and best not in printed
    assert saved_steps(1) == [1, 2, 3]
    assert "Deleted 1 checkpoint " in run("e gc 1")
    assert saved_steps(1) == [1, 3]
    run(f"c delete {best},{latest} --yes")
    assert saved_steps(1) == []


def test_tensorboard_files(run):
    with open_trial() as context:
        folder = context.train.get_tensorboard_path()
        save(context, 1)
    run("e delete-tb-files 1")
    assert not folder.exists()


def test_workspaces_and_projects(run):
    record_scores([], name="moved")
    run("w create lab")
    run("p create lab draft --description images")
    run("p edit lab draft --new_name vision --key VIS")
    run("p archive lab vision")
    assert "archived" in run("e move 1 lab vision", status=1)
    run("p unarchive lab vision")
    run("e move 1 lab vision")
    assert "moved" in run("p list-experiments lab vision")
    (listed,) = json.loads(run("w list-projects lab --json"))
    assert listed == json.loads(run("p describe lab vision --json"))
    assert (listed["key"], listed["description"], listed["experiment_count"]) == (
        "VIS",
        "images",
        1,
    )
    assert "vision" in run("w describe lab") and "vision" in run("p ls lab")
    run("e move 1 Uncategorized Uncategorized")
    run("p delete lab vision --yes")
    assert json.loads(run("w ls --json"))[1]["projects"] == []
    run("w delete lab --yes")
    assert "lab" not in run("w list")


def test_models(run):
    record_scores([2, 1])
    run("w create lab")
    run("m create net --description digits -w lab")
    assert json.loads(run("m describe net --json"))["version"] is None
    run(f"m register-version net {uuid_at(1, 1)} --comment first")
    run("m archive net")
    assert "archived" in run(f"m register-version net {uuid_at(1, 2)}", status=1)
    run("m unarchive net")
    run(f"m register-version net {uuid_at(1, 2)}")
    assert uuid_at(1, 2) in run("m describe net")
    assert "first" in run("m describe net --version 1")
    run("m delete net --version 1 --yes")
    assert [one["version"] for one in json.loads(run("m list-versions net --json"))] == [2]
    assert "lab" in run("m list")
    run("m move net Uncategorized")
    assert json.loads(run("m ls --json"))[0]["workspace"] == "Uncategorized"
    run("m delete net --yes")
    assert client.list_models() == [] and saved_steps(1) == [1, 2]


def test_the_shell_completes_commands(run, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__package__", None)
    monkeypatch.setenv("_UNDETERRED_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "undeterred experiment set gc")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert run("") == "gc-policy\n"

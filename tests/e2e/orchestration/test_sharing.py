"""Slots across users and stores, and the commands that hold and list them."""

import contextlib
import dataclasses
import json
import os
import signal
import tempfile
from pathlib import Path

import pytest
from support import COMMAND, undeterred, wait_until

from undeterred import client
from undeterred.orchestration.host import slots
from undeterred.orchestration.host.machine import Machine
from undeterred.orchestration.host.slots import SlotQueue, Terms
from undeterred.system import gpus

ONE_OF_TWO = Terms(["a", "b"], 1, 2)


@contextlib.contextmanager
def another_user(uid):
    """A process of that user's, which takes a slot if it can. Yields its id and what it got."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.umask(0o077)
            os.environ["LOGNAME"] = f"user{uid}"
            os.setgid(uid)
            os.setuid(uid)
            queue = SlotQueue("a test", ONE_OF_TWO)
            os.write(writing, json.dumps(queue.try_to_take()).encode())
            queue.stop_waiting()
            signal.pause()
        finally:
            os._exit(1)
    os.close(writing)
    try:
        yield pid, json.loads(os.read(reading, 100))
    finally:
        os.close(reading)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become two users")
@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_two_users_never_hold_the_same_slot_and_a_kill_frees_it(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        Path(shared).chmod(0o1777)
        monkeypatch.setenv("UNDETERRED_SLOTS", f"{shared}/slots")
        with another_user(61001) as (_, first):
            with another_user(61002) as (_, second), another_user(61003) as (_, third):
                assert (first, second, third) == (["a"], ["b"], None)
            with another_user(61003) as (_, third):
                assert third == ["b"]
                assert {c.user for c in slots.claims()} == {"user61001", "user61003"}


def test_a_users_cap_counts_all_their_experiments_and_holds_nobody_else_up(monkeypatch):
    capped = dataclasses.replace(ONE_OF_TWO, most_for_user=1, priority=1)
    first, second = SlotQueue("one", capped), SlotQueue("two", capped)
    assert (first.try_to_take(), second.try_to_take()) == (["a"], None)
    monkeypatch.setenv("LOGNAME", "someone else")
    assert SlotQueue("three", ONE_OF_TWO).try_to_take() == ["b"]
    first.release(["a"])
    assert second.try_to_take() == ["a"]


def test_a_gpu_that_an_outside_process_uses_is_skipped(monkeypatch):
    monkeypatch.setattr(gpus, "in_use", lambda asked: [slot for slot in asked if slot == "a"])
    queue = SlotQueue("a test", ONE_OF_TWO)
    assert (queue.try_to_take(), queue.try_to_take()) == (["b"], None)
    assert queue.waiting_for == ["a process outside the queue, on a"]
    monkeypatch.setenv("UNDETERRED_SHARE_GPUS", "1")
    assert queue.try_to_take() == ["a"]


def test_exec_holds_slots_against_another_store_until_it_is_killed(project, monkeypatch, tmp_path):
    def listing():
        return json.loads(undeterred("slot", "list", "--json").stdout)

    count = Machine.detect().slots
    watching_its_parent = "while kill -0 $PPID; do sleep 0.05; done"
    holder = project.start_command("exec", "--slots", count, "--", "sh", "-c", watching_its_parent)
    wait_until(slots.claims)
    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "another store"))
    waiter = project.start(entrypoint="true")
    wait_until(lambda: "Waiting for slots held by `sh`" in waiter.stdout.readline())
    assert [(row["state"], row["pid"], row["for"]) for row in listing()] == [
        *[("held", holder.pid, "`sh`")] * count,
        ("waiting", waiter.pid, "experiment 1"),
    ]
    holder.kill()
    holder.wait()
    assert waiter.wait() == 0
    assert [row["state"] for row in listing()] == ["free"] * count


def test_a_command_keeps_its_arguments_and_its_status_and_can_run_experiments(project):
    assert (
        undeterred("cmd", "run", "--config", "resources.slots=1", "exit 7", check=False).returncode
        == 7
    )
    assert undeterred("exec", "echo", "--slots", "x").stdout == "--slots x\n"
    assert "Cannot run absent" in undeterred("exec", "absent", check=False).stderr
    inner = [*COMMAND, "run", project.config(entrypoint="true"), project.folder]
    undeterred("exec", "--slots", Machine.detect().slots, "--", *inner, "--detach")
    assert client.get_experiment(1).state is client.ExperimentState.COMPLETED


def test_the_sites_cap_refuses_what_could_never_start(project, tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("slots_per_user: 1")
    monkeypatch.setenv("UNDETERRED_SITE", str(tmp_path / "site.yaml"))
    assert "a user may hold 1" in project.run(resources={"slots_per_trial": 2}, check=False).stderr
    assert "only 1 can be had" in undeterred("exec", "--slots", 2, "true", check=False).stderr

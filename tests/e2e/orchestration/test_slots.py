import dataclasses
import os
import signal
import subprocess
import sys
import types

import msgspec
import pytest
from support import printed, wait_until

from undeterred import client
from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.orchestration.host import slots
from undeterred.orchestration.host.launch_config import LaunchConfig
from undeterred.orchestration.host.machine import Machine
from undeterred.orchestration.host.slots import SlotQueue, Terms
from undeterred.orchestration.supervising.spec_builder import SpecBuilder
from undeterred.search import Search
from undeterred.service.submitting import submit
from undeterred.system.secrets import Secrets


@pytest.fixture
def queue():
    def join(each=1, candidates="ab", most=99, **standing):
        return SlotQueue("a test", Terms(list(candidates), each, most, **standing))

    return join


def take_all(queue):
    return list(iter(queue.try_to_take, None))


def test_quarters_pack_one_gpu_before_the_next(queue):
    quarters, whole = queue(0.25), queue()
    assert [quarters.try_to_take() for _ in range(3)] == [["a"]] * 3
    assert whole.try_to_take() == ["b"]
    assert take_all(quarters) == [["a"]]


def test_an_experiment_keeps_to_its_cap_and_to_the_gpus_it_can_see(queue):
    assert take_all(queue(candidates="abcd", most=2)) == [["a"], ["b"]]
    assert take_all(queue(candidates="bd")) == [["d"]]


def test_the_waiting_are_served_by_priority_and_then_in_turn(queue):
    holder, early, late, urgent = (queue(candidates="a", priority=p) for p in (42, 42, 42, 10))
    holder.try_to_take()
    assert [waiter.try_to_take() for waiter in (early, late, urgent)] == [None] * 3
    served = []
    waiting = {"late": late, "early": early, "urgent": urgent}
    while waiting:
        holder.release(["a"])
        (name,) = [name for name, waiter in waiting.items() if waiter.try_to_take()]
        served.append(name)
        holder = waiting.pop(name)
    assert served == ["urgent", "early", "late"]


def test_weights_divide_a_busy_machine(queue):
    first = queue(candidates="abcd")
    heavy, light = queue(candidates="abcd", weight=3), queue(candidates="abcd")
    held = take_all(first)
    first.stop_waiting()
    counts = {heavy: 0, light: 0}
    for slot in held:
        assert (heavy.try_to_take(), light.try_to_take()) == (None, None)
        first.release(slot)
        counts[heavy if heavy.try_to_take() else light if light.try_to_take() else None] += 1
    assert list(counts.values()) == [3, 1]


def test_small_trials_do_not_starve_a_large_one(queue):
    small, large = queue(), queue(2)
    held = small.try_to_take()
    assert (large.try_to_take(), small.try_to_take()) == (None, None)
    small.release(held)
    assert (small.try_to_take(), large.try_to_take()) == (None, ["a", "b"])


def test_one_that_stops_asking_loses_its_place(queue, monkeypatch):
    holder, asleep = queue(candidates="a"), queue(candidates="a", priority=1)
    holder.try_to_take()
    asleep.try_to_take()
    holder.release(["a"])
    assert holder.try_to_take() is None
    monkeypatch.setattr(slots, "_STALE_SECONDS", 0)
    assert holder.try_to_take() == ["a"]


def test_a_dead_holder_frees_its_slot(queue):
    code = (
        "from undeterred.orchestration.host.slots import *\n"
        "queue = SlotQueue('a script', Terms(['a'], 1, 1))\n"
        "print(queue.try_to_take(), flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
        assert holder.stdout.readline() == b"['a']\n"
        waiter = queue(candidates="a")
        assert (waiter.try_to_take(), waiter.waiting_for) == (None, ["a script"])
        holder.kill()
    assert waiter.try_to_take() == ["a"]


def test_experiments_from_different_terminals_take_turns_by_priority(project):
    whole_machine = {"slots_per_trial": Machine.detect().slots}
    blocker = project.start(entrypoint="sleep 600", resources=whole_machine)
    wait_until(
        lambda: [
            e
            for e in client.list_experiments()
            if e.list_trials() and e.list_trials()[0].state.name == "RUNNING"
        ]
    )
    waiting = []
    for priority in (50, 20):
        waiting.append(
            project.start(entrypoint="true", resources={**whole_machine, "priority": priority})
        )
        wait_until(
            lambda: "Waiting for slots held by experiment 1" in waiting[-1].stdout.readline()
        )
    assert client.get_trial(2).state is client.TrialState.QUEUED
    blocker.send_signal(signal.SIGKILL)
    assert [process.wait() for process in waiting] == [0, 0]
    (ordinary,), (urgent,) = (Store().attempts.of_trial(trial_id) for trial_id in (2, 3))
    assert urgent.started < ordinary.started


@pytest.mark.parametrize("each, cap, together", [(1, 2, 2), (0.25, 1, 4)])
def test_a_search_runs_as_many_trials_as_its_slots_allow(project, tmp_path, each, cap, together):
    project.write(
        "meet.py",
        f"""
        import os, pathlib, time, undeterred
        undeterred.core.init().train.report_validation_metrics(1, {{"validation_error": 1}})
        room = pathlib.Path({str(tmp_path / "room")!r})
        room.mkdir(exist_ok=True)
        (room / str(os.getpid())).touch()
        while len(os.listdir(room)) < {together}:
            time.sleep(0.01)
        """,
    )
    searcher, resources = (
        {"name": "random", "max_trials": 7},
        {"slots_per_trial": each, "max_slots": cap},
    )
    project.run("--slots", 3, entrypoint="python3 meet.py", searcher=searcher, resources=resources)
    attempts = [Store().attempts.of_trial(trial_id)[0] for trial_id in range(1, 8)]
    assert (
        max(sum(b.started <= a.started < b.ended for b in attempts) for a in attempts) == together
    )


def test_a_trial_sees_only_its_own_gpus_and_keeps_its_thread_count(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    store, machine = Store(), Machine(gpus=["GPU-a", "GPU-b", "GPU-c"], cores=12)
    draft = Draft.read(project.config(resources={"slots_per_trial": 2}))
    experiment = store.catalog.experiment(submit(store.home, draft, project.folder))
    config = draft.load().config
    terms = machine.terms(config, None)
    assert machine.threads(terms, 1) == 4
    assert (
        dataclasses.replace(machine, gpus=[]).threads(dataclasses.replace(terms, most=12), 3) == 2
    )

    trial_id = store.catalog.add_trial(experiment.id, 0, {}, 1)
    store.attempts.start(trial_id, threads=4)
    spec_builder = SpecBuilder(store.home, experiment, config, Search(config, 0), "")
    reservation = types.SimpleNamespace(slots=2, on_gpus=True, threads=1)
    later = store.attempts.start(trial_id, threads=spec_builder.threads(reservation))
    command = spec_builder.command(store.catalog.trial(trial_id), later, reservation)
    spec = msgspec.structs.replace(command.spec, gpu_uuids=["GPU-c", "GPU-a"])
    ranks = LaunchConfig(store.home, experiment, Secrets(), True, 1).environments(
        spec, command.trial_uuid
    )
    seen = [(r["CUDA_VISIBLE_DEVICES"], r["LOCAL_RANK"], r["OMP_NUM_THREADS"]) for r in ranks]
    assert seen == [("GPU-c,GPU-a", "0", "4"), ("GPU-c,GPU-a", "1", "4")]


def test_a_trial_that_holds_no_gpu_sees_none_whatever_it_inherits(project):
    result = project.run(
        entrypoint='echo "[$CUDA_VISIBLE_DEVICES]"',
        resources={"slots_per_trial": 0},
        environment={"environment_variables": ["CUDA_VISIBLE_DEVICES=1"]},
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "0"},
    )
    assert printed(1) == ["[]"]
    assert "CUDA_VISIBLE_DEVICES is ignored" in result.stderr

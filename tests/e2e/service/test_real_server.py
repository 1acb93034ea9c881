"""A client and a server in processes of their own, which share no folder."""

import filecmp
import json
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
from server_support import Server
from support import is_gone, local_store, wait_until

from undeterred import client
from undeterred.catalog.entities.users import Role

SLOW = {
    "searcher": {"max_length": {"batches": 10**6}},
    "scheduling_unit": 1,
    "hyperparameters": {"training_batch_seconds": 0.05},
}


@pytest.fixture
def server(home, tmp_path, monkeypatch):
    """It has a template that the client lacks. The client is a member called mia."""
    store = local_store()
    (tmp_path / "site.yaml").write_text("templates: {lab: {description: from-the-server}}")
    monkeypatch.setenv("UNDETERRED_SITE", str(tmp_path / "site.yaml"))
    with Server(home) as started:
        started.store = store
        monkeypatch.setenv("UNDETERRED_SITE", os.devnull)
        monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "laptop"))
        monkeypatch.setenv("UNDETERRED_URL", started.url)
        monkeypatch.setenv("UNDETERRED_TOKEN", store.users.create("mia", Role.MEMBER))
        yield started
        for experiment in client.list_experiments(states=[client.ExperimentState.ACTIVE]):
            experiment.kill()


def wait_for_training(experiment):
    trial = experiment.await_first_trial()
    wait_until(lambda: any(group != "system" for group, _ in trial.series_names()))
    return trial


def test_run_follows_to_the_end_and_ctrl_c_pauses(server, project, tmp_path):
    project.write("talk.py", "from undeterred.harness.noop import NoOpTrial\nprint('imported')")
    shown = project.run("--template", "lab", entrypoint="talk:NoOpTrial").stdout
    for line in ("imported", "Validated at step 100", "Experiment 1 completed.", "Best checkpoint"):
        assert line in shown
    row = server.store.catalog.experiment(1)
    assert (row.username, row.description) == ("mia", "from-the-server")

    running = project.start(**SLOW)
    wait_until(lambda: len(client.list_experiments()) == 2)
    wait_until(lambda: client.get_experiment(2).state.name == "RUNNING")
    trial = wait_for_training(client.get_experiment(2))
    running.send_signal(signal.SIGINT)
    shown = running.communicate()[0]
    assert running.returncode == 1 and "Experiment 2 is paused" in shown and "Pausing at" in shown
    assert trial.list_checkpoints() and server.store.catalog.interrupted_while_served() == []

    failed = project.run(check=False, hyperparameters={"fail_at_step": 1})
    assert failed.returncode == 1 and "Experiment 3 failed." in failed.stdout
    assert "Trial 3 failed: " in failed.stdout and "Traceback" in failed.stderr
    assert not (tmp_path / "laptop").exists()


def test_a_server_resumes_what_it_was_supervising_and_not_what_was_paused(server, project):
    config = project.config(**SLOW, resources={"slots_per_trial": 0})
    paused, interrupted = client.create_experiment(config), client.create_experiment(config)
    trial = wait_for_training(interrupted)
    paused.pause()
    wait_until(lambda: client.get_experiment(1).state.name == "PAUSED")
    supervisor = server.store.catalog.experiment(2).supervisor.pid
    server.stop()
    os.kill(supervisor, signal.SIGKILL)
    wait_until(lambda: is_gone(supervisor))

    server.start()
    assert [line for line in server.said if "Resumed" in line] == ["Resumed experiment 2."]
    assert [one.state.name for one in client.list_experiments()] == ["PAUSED", "RUNNING"]
    wait_until(lambda: len(server.store.attempts.of_trial(trial.id)) == 2)


class MemoryWatch(threading.Thread):
    """How far each process's memory has grown, in MB."""

    def __init__(self, *pids):
        super().__init__(daemon=True)
        self._processes = [psutil.Process(pid) for pid in pids]
        self._before = [process.memory_info().rss for process in self._processes]
        self.growth, self.done = [0] * len(pids), threading.Event()
        self.start()

    def run(self):
        while not self.done.wait(0.01):
            for index, process in enumerate(self._processes):
                grown = (process.memory_info().rss - self._before[index]) / 1e6
                self.growth[index] = max(self.growth[index], grown)


def test_a_200_mb_checkpoint_moves_each_way_in_flat_memory(server, tmp_path):
    source = tmp_path / "old" / "3f2b8c1e-5d4a-4b6f-9e7d-0a1b2c3d4e5f"
    source.mkdir(parents=True)
    (source / "metadata.json").write_text(json.dumps({"steps_completed": 5}))
    with (source / "weights").open("wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(200))
    client.list_experiments()
    watch = MemoryWatch(os.getpid(), server.process.pid)

    client.import_checkpoints(source)
    client.export_experiments(1, tmp_path / "archive")
    client.get_experiment(1).delete()
    client.import_experiments(tmp_path / "archive")
    copy = client.get_checkpoint(source.name).download(tmp_path / "copy")

    watch.done.set()
    watch.join()
    print(watch.growth)
    assert max(watch.growth) < 80, watch.growth
    assert filecmp.cmp(source / "weights", Path(copy, "weights"), shallow=False)


def test_run_outlasts_a_restart_and_a_second_ctrl_c_does_not_wait(server, project):
    project.write("deaf.py", "import time\nprint('started', flush=True)\ntime.sleep(1000)")
    running = project.start(entrypoint="python deaf.py")

    def shows(text):
        return any(text in line for line in running.stdout)

    assert shows("started")
    server.stop()
    assert shows("goes on without it")
    server.start()
    running.send_signal(signal.SIGINT)
    assert shows("Press Ctrl-C again")
    running.send_signal(signal.SIGINT)
    assert shows("Experiment 1 is paused") and running.wait() == 1

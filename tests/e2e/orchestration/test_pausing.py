import os
import signal

import psutil
import pytest
from support import is_gone, undeterred, wait_until

from undeterred import client
from undeterred.catalog.store import Store

# Trains until step 3, then waits for the test to open a gate or for a request to pause.
GATED = """
import os, pathlib, time
from undeterred.harness import noop

class Controller(noop.NoOpController):
    def train_for_step(self, step_id, num_batches):
        gate = pathlib.Path(self.env.hparams["gate"])
        if self.steps == 3:
            gate.with_name("pid").write_text(f"{os.getpid()}\\n")
            heeds = not self.env.hparams.get("deaf")
            is_asked = self.context._core._attempt.link.preemption_requested
            while not gate.exists() and not (heeds and is_asked()):
                time.sleep(0.01)
        return super().train_for_step(step_id, num_batches)

class Trial(noop.NoOpTrial):
    trial_controller_class = Controller
"""


class Gated:
    def __init__(self, project):
        self.project = project
        self.gate = project.folder.with_name("gate")
        project.write("gated.py", GATED)

    def start(self, *arguments, deaf=False, **settings):
        self.supervisor = self.project.start(
            *arguments,
            entrypoint="gated:Trial",
            hyperparameters={"gate": str(self.gate), "deaf": deaf},
            scheduling_unit=10,
            min_checkpoint_period={"batches": 20},
            **settings,
        )
        pid = self.gate.with_name("pid")
        self.pid = int(wait_until(lambda: pid.exists() and pid.read_text()))

    def finish(self):
        """Resume, and return the attempt that reported each workload."""
        assert client.get_experiment(1).state is client.ExperimentState.PAUSED
        assert client.get_trial(1).state is client.TrialState.PAUSED
        self.gate.touch()
        undeterred("resume", 1)
        trial = client.get_trial(1)
        assert (trial.state, trial.restarts) == (client.TrialState.COMPLETED, 0)
        assert trial.series("loss").value.tolist() == [0.9 ** (1 + b // 10) for b in range(100)]
        return [report.trial_run_id for report in trial.iter_metrics("training")]


@pytest.fixture
def gated(project):
    made = Gated(project)
    yield made
    made.gate.touch()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_checkpoints_and_pauses(gated, number):
    gated.start()
    os.killpg(gated.supervisor.pid, number)  # As a terminal does.
    output = gated.supervisor.communicate()[0]
    assert gated.supervisor.returncode == 1
    assert "undeterred resume 1" in output
    assert "Traceback" not in output
    assert gated.finish() == [1] * 4 + [2] * 6


def test_a_second_ctrl_c_does_not_wait(gated):
    gated.start(deaf=True)
    gated.supervisor.send_signal(signal.SIGINT)
    wait_until(lambda: "Pausing" in gated.supervisor.stdout.readline())
    gated.supervisor.send_signal(signal.SIGINT)
    assert gated.supervisor.wait() == 1
    assert gated.finish() == [1] * 2 + [2] * 8


def test_a_trial_that_will_not_stop_is_killed_after_the_timeout(gated):
    gated.start(deaf=True, preemption_timeout=0)
    gated.supervisor.send_signal(signal.SIGINT)
    assert gated.supervisor.wait() == 1
    assert "preemption_timeout" in "".join(client.get_trial(1).iter_logs())
    assert gated.finish() == [1] * 2 + [2] * 8


def test_trials_die_with_their_supervisor_and_resume_carries_on(gated):
    gated.start()
    assert "already running" in undeterred("resume", 1, check=False).stderr
    family = psutil.Process(gated.supervisor.pid).children(recursive=True)
    assert gated.pid in [process.pid for process in family]
    gated.supervisor.kill()
    wait_until(lambda: all(is_gone(process.pid) for process in family))
    assert gated.finish() == [1] * 2 + [2] * 8


@pytest.mark.parametrize("command", [["resume"], ["experiment", "kill"]])
def test_a_trial_that_outlived_everything_above_it_is_ended(gated, command):
    gated.start()
    wait_until(lambda: Store().attempts.of_trial(1)[0].processes)
    server = psutil.Process(gated.pid).parent()
    server.suspend()
    gated.supervisor.kill()
    gated.supervisor.wait()
    server.kill()
    psutil.Process(gated.pid).suspend()
    gated.gate.touch()
    undeterred(*command, 1)
    wait_until(lambda: is_gone(gated.pid))
    assert client.get_trial(1).state.name == ("COMPLETED" if command == ["resume"] else "CANCELED")


def test_losing_the_fork_server_pauses_the_experiment(gated):
    gated.start()
    wait_until(lambda: Store().attempts.of_trial(1)[0].processes)
    psutil.Process(gated.pid).parent().kill()
    output = gated.supervisor.communicate()[0]
    assert "has died" in output
    assert "Traceback" not in output
    wait_until(lambda: is_gone(gated.pid))
    assert gated.finish() == [1] * 2 + [2] * 8


def test_a_detached_experiment_outlives_the_command(gated):
    gated.start("--detach")
    assert gated.supervisor.communicate()[0] == "Created experiment 1\n"
    assert client.get_trial(1).state is client.TrialState.RUNNING
    gated.gate.touch()
    assert client.get_experiment(1).wait(0.05) is client.ExperimentState.COMPLETED


def test_a_closed_output_does_not_stop_training(gated):
    gated.start(min_validation_period={"batches": 10})
    gated.supervisor.stdout.close()
    gated.gate.touch()
    gated.supervisor.wait()
    assert client.get_experiment(1).state is client.ExperimentState.COMPLETED


def test_output_that_nobody_reads_does_not_hold_the_experiment_up(project):
    project.write("loud.py", "import time\nfor _ in range(20):\n print('x' * 9999)\ntime.sleep(1)")
    project.start(entrypoint="python3 loud.py")
    assert wait_until(client.list_experiments)
    wait_until(lambda: client.get_experiment(1).state is client.ExperimentState.COMPLETED)

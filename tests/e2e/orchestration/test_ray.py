"""What is particular to Ray. `test_contract.py` has what every executor promises."""

import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from services.ray import NODE_VARIABLE, can_hide_folders
from support import is_gone, printed, wait_until

from undeterred import client
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig
from undeterred.errors import UndeterredError
from undeterred.journal.records import Outcome
from undeterred.launch import orphans
from undeterred.orchestration.executors import messages
from undeterred.orchestration.executors.provider import AllocationLost, ResourceRequest
from undeterred.orchestration.executors.ray.provider import RayProvider
from undeterred.orchestration.executors.ray.shape import Shape

ON_RAY = ("--executor", "ray")
SAYS_WHERE = f"""
    import os
    from undeterred.harness.noop import NoOpTrial
    print(os.environ.get("{NODE_VARIABLE}"), os.getppid(), os.environ["HOME"])
"""


def provider_for(**resources):
    searcher = {"name": "single", "metric": "loss"}
    config = ExperimentConfig.model_validate({"searcher": searcher, "resources": resources})
    return contextlib.closing(
        RayProvider(ResourceRequest(None, SimpleNamespace(id=1, slots=None), config))
    )


def first_words(allocation):
    return messages.decode_report(wait_until(allocation.receive)[0][1])


def fresh_store():
    store = Store()
    store.refresh()
    return store


def attempts():
    store = fresh_store()
    return [row for trial in store.catalog.trials(1) for row in store.attempts.of_trial(trial.id)]


def running_on(node):
    """The attempt that is under way there, once it has a checkpoint to go back to."""
    store = fresh_store()
    for attempt in attempts():
        is_under_way = not attempt.ended and store.checkpoints.of_trial(attempt.trial_id)
        if is_under_way and any(node.name in line for line in printed(attempt.trial_id)[-1:]):
            return attempt
    return None


@pytest.mark.cluster
def test_two_ranks_span_two_nodes_and_end_on_the_weights_of_a_local_trial(project, ray_cluster):
    from torch_support import same, stored_state

    project.write(
        "model.py",
        f"""
        import os
        import torch
        from undeterred import pytorch

        print(os.environ.get("{NODE_VARIABLE}"), os.path.exists({str(project.folder)!r}))

        class Trial(pytorch.PyTorchTrial):
            def __init__(self, context):
                self.context = context
                layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
                self.model = context.wrap_model(torch.nn.Sequential(*layers))
                self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters()))

            def build_training_data_loader(self):
                rows = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
                return pytorch.DataLoader(rows, batch_size=4, shuffle=True)

            build_validation_data_loader = build_training_data_loader

            def evaluate_batch(self, batch):
                return {{"validation_error": (self.model(batch) - batch[:, :1]).square().mean()}}

            def train_batch(self, batch, epoch_idx, batch_idx):
                loss = self.evaluate_batch(batch)["validation_error"]
                self.context.backward(loss)
                self.context.step_optimizer(self.optimizer)
                return {{"loss": loss}}
        """,
    )
    settings = {
        "entrypoint": "model:Trial",
        "resources": {"slots_per_trial": 2},
        "searcher": {"max_length": {"batches": 12}},
    }
    project.run(*ON_RAY, **settings)
    project.run(env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, **settings)

    sees_the_code = not can_hide_folders()
    assert set(printed(1)) == {f"{node.name} {sees_the_code}" for node in ray_cluster.nodes}
    there, here = client.get_trial(1), client.get_trial(2)
    assert there.series("loss").value.tolist() == here.series("loss").value.tolist()
    weights = [stored_state(t.top_checkpoint())["models_state_dict"][0] for t in (there, here)]
    assert same(*weights)


@pytest.mark.cluster
def test_a_search_starts_warm_and_outlives_a_node_without_counting_a_restart(project, ray_cluster):
    project.write(
        "model.py",
        f"""
        import os, time
        from undeterred.harness import noop

        NODE = os.environ["{NODE_VARIABLE}"]
        print(NODE, os.getppid())

        class Controller(noop.NoOpController):
            def train_for_step(self, *arguments):
                while self.steps and os.environ.get("DOOMED"):
                    time.sleep(1)
                return super().train_for_step(*arguments)

        class Trial(noop.NoOpTrial):
            trial_controller_class = Controller
        """,
    )
    with ray_cluster.extra_node(DOOMED="1") as node:
        supervisor = project.start(
            *ON_RAY,
            entrypoint="model:Trial",
            hyperparameters={
                "metrics_base": {"type": "double", "minval": 0.1, "maxval": 0.9},
                "training_batch_seconds": 0.1,
            },
            searcher={
                "name": "async_halving",
                "max_trials": 12,
                "num_rungs": 2,
                "divisor": 2,
                "max_length": {"batches": 8},
                "max_concurrent_trials": 3,
            },
            scheduling_unit=2,
            min_checkpoint_period={"batches": 2},
        )
        wait_until(lambda: fresh_store().catalog.experiments())
        doomed = wait_until(lambda: running_on(node), 120)
        wait_until(lambda: sum(bool(attempt.ended) for attempt in attempts()) >= 6, 120)
    output = supervisor.communicate(timeout=120)[0]

    assert supervisor.returncode == 0, output
    trials = fresh_store().catalog.trials(1)
    assert [(trial.state.value, trial.restarts) for trial in trials] == [("COMPLETED", 0)] * 12
    lost, moved = fresh_store().attempts.of_trial(doomed.trial_id)
    assert (lost.outcome, moved.resumed_step) == (Outcome.LOST, 2)
    for trial in client.get_experiment(1).list_trials():
        steps = trial.series("loss").step.tolist()
        assert steps == list(range(1, max(len(steps), 4) + 1))
    # Thirteen attempts had a parent for each node, and at most one more for the trial that moved.
    assert len({line for trial in trials for line in printed(trial.id)}) <= 4


@pytest.mark.cluster
def test_a_trial_moves_off_a_draining_node_and_dies_with_a_raylet(project, ray_cluster):
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    project.write("model.py", SAYS_WHERE)
    with ray_cluster.extra_node(gpus=1) as draining:
        supervisor = project.start(
            *ON_RAY,
            entrypoint="model:NoOpTrial",
            hyperparameters={"training_batch_seconds": 0.05},
            searcher={"max_length": {"batches": 10**6}},
            scheduling_unit=10,
            min_checkpoint_period={"batches": 10},
        )
        wait_until(lambda: fresh_store().catalog.experiments())
        wait_until(lambda: running_on(draining), 120)
        node_id, deadline = ray_cluster.alive()[draining.name], int(time.time() + 600) * 1000
        ray_cluster.control.drain_node(node_id.hex(), DRAIN_NODE_REASON_PREEMPTION, "", deadline)
        wait_until(lambda: attempts()[0].ended)
    stopped_at = client.get_trial(1).series("loss").step[-1]
    with ray_cluster.extra_node(gpus=1) as failing:
        (process,) = wait_until(lambda: running_on(failing), 120).processes
        failing.raylet.kill()
        wait_until(lambda: is_gone(process.pid))
        wait_until(lambda: attempts()[1].ended)
    supervisor.send_signal(signal.SIGTERM)
    supervisor.wait(60)

    assert [attempt.outcome for attempt in attempts()] == [Outcome.PREEMPTED, Outcome.LOST]
    assert attempts()[1].resumed_step == stopped_at
    assert fresh_store().catalog.trial(1).restarts == 0
    assert client.get_experiment(1).state is client.ExperimentState.PAUSED


@pytest.mark.cluster
def test_trials_see_exactly_their_own_gpus(project, ray_cluster):
    project.write(
        "train.py",
        """
        import os, pathlib, sys, time, undeterred

        context = undeterred.core.init(distributed=undeterred.core.DummyDistributedContext())
        context.train.report_validation_metrics(1, {"validation_error": 1})
        print(repr(os.environ["CUDA_VISIBLE_DEVICES"]), os.environ["OMP_NUM_THREADS"])
        (pathlib.Path.home() / f"{os.getpid()}.here").touch()
        while len(list(pathlib.Path.home().glob("*.here"))) < int(sys.argv[1]):
            time.sleep(0.05)
        """,
    )

    def run(slots, trials):
        project.run(
            *ON_RAY,
            entrypoint=f"python3 train.py {trials}",
            resources={"slots_per_trial": slots},
            searcher={"name": "random", "max_trials": trials},
            env={name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"},
        )

    with ray_cluster.extra_node(cpus=8, gpus=2, CUDA_VISIBLE_DEVICES="5,7", OMP_NUM_THREADS=None):
        run(0.5, trials=4)
        run(2, trials=1)
        with provider_for(slots_per_trial=0) as provider:
            ready = first_words(provider.allocate())

    assert sorted(printed(number)[0] for number in range(1, 5)) == ["'5' 2"] * 2 + ["'7' 2"] * 2
    assert printed(5) in (["'5,7' 4"], ["'7,5' 4"])
    assert ready.gpus == []


@pytest.mark.cluster
def test_a_request_waits_for_a_node_that_fits_and_the_node_needs_this_version(ray_cluster):
    other = Path(ray_cluster.nodes[0].folder, "other/undeterred")
    other.mkdir(parents=True)
    (other / "__init__.py").touch()
    (other / "_version.py").write_text("__version__ = '0.0.1'")
    with provider_for(slots_per_trial=2, is_single_node=True) as provider:
        allocation = provider.allocate()
        assert (provider.capacity(), allocation.nodes) == (1, None)
        assert allocation.waiting_for == "2 CPUs on one node, as Ray's largest has only 1"
        with ray_cluster.extra_node(cpus=4, PYTHONPATH=str(other.parent)):
            with pytest.raises(UndeterredError, match=r"127.0.0.1 has Undeterred 0.0.1. Install"):
                wait_until(allocation.receive)
            wait_until(lambda: provider.capacity() == 4)  # Two that fit, and two for an autoscaler.
        wait_until(lambda: provider.capacity() == 1)


@pytest.mark.cluster
def test_a_killed_actor_loses_its_allocation(ray_cluster):
    with provider_for() as provider:
        allocation = provider.allocate()
        assert first_words(allocation).slots == 1
        for node in ray_cluster.nodes:
            for process in node.processes():
                if "".join(process.cmdline()).startswith("ray::AgentActor"):
                    process.kill()
        with pytest.raises(AllocationLost, match="Ray lost a worker"):
            wait_until(allocation.receive)


@pytest.mark.cluster
def test_a_local_ray_keeps_to_itself_and_leaves_nothing_behind(project, monkeypatch, tmp_path):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("TEST_MARK", str(tmp_path))
    project.write("model.py", SAYS_WHERE)

    descendants = set()  # Some of Ray's processes overwrite their variables with a title.

    def processes():
        found = {*orphans.marked("TEST_MARK", str(tmp_path)), *descendants}
        return [process for process in found if not is_gone(process.pid)]

    def wait_for_training(count):
        wait_until(lambda: fresh_store().catalog.experiments() and len(attempts()) == count, 120)
        wait_until(lambda: len(printed(1)) == count, 120)
        descendants.update(psutil.Process(supervisor.pid).children(recursive=True))
        return Path(next(p for p in processes() if p.name() == "raylet").environ()["HOME"])

    supervisor = project.start(
        *ON_RAY,
        entrypoint="model:NoOpTrial",
        hyperparameters={"training_batch_seconds": 0.05},
        searcher={"max_length": {"batches": 10**6}},
        scheduling_unit=5,
    )
    folder = wait_for_training(1)
    pids = {process.pid for process in processes()}
    listening = [c for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
    assert json.loads((folder / "ray_bootstrap_config.yaml").read_text()) == {}
    assert printed(1)[0].endswith(f" {Path.home()}")
    os.killpg(supervisor.pid, signal.SIGINT)  # As a terminal does.
    output = supervisor.communicate(timeout=60)[0]
    assert attempts()[0].outcome is Outcome.PREEMPTED, output
    assert not any(noise in output for noise in ("INFO", "Warning", "raylet", "Traceback"))
    wait_until(lambda: not processes())
    assert not folder.exists()

    supervisor = project.start_command("resume", 1)
    folder = wait_for_training(2)
    supervisor.kill()
    wait_until(lambda: not processes())
    assert not folder.exists()


def test_an_address_that_cannot_work_is_refused_at_once(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{deaf.getsockname()[1]}"
        for address, cause in [
            (closed, f"No Ray answers at RAY_ADDRESS, {closed}: Connection refused"),
            (f"ray://{closed}", "Run this on one of its nodes"),
            ("127.0.0.1", "must be HOST:PORT or auto"),
            ("127.0.0.1:port", "must be HOST:PORT or auto"),
        ]:
            monkeypatch.setenv("RAY_ADDRESS", address)
            with pytest.raises(UndeterredError, match=cause):
                provider_for()


@pytest.mark.parametrize(
    "slots, is_single_node, fits",
    [
        (0, False, 5),
        (1 / 3, False, 15),
        (0.4, False, 10),
        (5, False, 1),
        (2, True, 2),
        (4, True, 0),
    ],
)
def test_how_many_trials_fit_on_nodes_of_two_and_three_gpus(slots, is_single_node, fits):
    assert Shape("GPU", slots, is_single_node).capacity_of([2, 3, 0]).fits == fits

"""A real Ray cluster on loopback, whose nodes share no folder with the tests or with each other."""

import contextlib
import functools
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import is_gone, wait_until

from undeterred.launch import orphans

# Every process of a node inherits it, trials included.
NODE_VARIABLE = "TEST_RAY_NODE"
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system this stops Ray from swapping 127.0.0.1 for an outer address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
}
_SYSTEM_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
}
# `ray start` takes that variable to mean that no node may join, so this keeps it on loopback.
_RAY_COMMAND = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""
_HIDING = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
_HIDING += ['mount -t tmpfs hidden "$0" && exec "$@"']


@functools.cache
def can_hide_folders():
    with contextlib.suppress(FileNotFoundError), tempfile.TemporaryDirectory() as folder:
        return not subprocess.run([*_HIDING, folder, "true"], capture_output=True).returncode
    return False


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Node:
    def __init__(self, folder, hidden, options, variables):
        self.folder = folder
        self.name = str(folder)
        self._agents = []
        (folder / "tmp").mkdir(parents=True)
        # Without this file Ray asks cloud metadata addresses, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("UNDETERRED_")}
        own = {
            NODE_VARIABLE: self.name,
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "UNDETERRED_HOME": str(folder / "store"),
            "UNDETERRED_SITE": os.devnull,
        }
        environment = {**inherited, **_QUIET, **own, "PYTHONUNBUFFERED": "1", **variables}
        command = [*_HIDING, hidden] if can_hide_folders() else []
        command += [sys.executable, "-c", _RAY_COMMAND, "start", "--block", *options]
        command += ["--node-ip-address=127.0.0.1", f"--temp-dir={folder}"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        command += [f"--object-store-memory={80 * 2**20}", "--include-log-monitor=false"]
        with (folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env={name: value for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until_started(self):
        def has_started():
            output = (self.folder / "output").read_text()
            assert self._process.poll() is None, output
            return "Ray runtime started" in output

        wait_until(has_started, 120)
        self._agents = self.raylet.children()

    def processes(self):
        """Ray's agents overwrite their variables with a title, so only their parent tells."""
        found = {*orphans.marked(NODE_VARIABLE, self.name), *self._agents}
        return [p for p in found if p.is_running() and not is_gone(p.pid)]

    @property
    def raylet(self):
        return next(p for p in psutil.Process(self._process.pid).children() if p.name() == "raylet")

    def kill(self):
        """As a power cut does: no process sees another go first."""
        while processes := self.processes():
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        act(process)
        self._process.wait()


class Cluster:
    """A head and one more node, with a CPU each."""

    def __init__(self, folder, hidden):
        self._folder, self._hidden = folder, hidden
        self._port = _free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.nodes = []

    def start(self):
        head = ["--head", f"--port={self._port}", "--include-dashboard=false", "--no-monitor"]
        head += [f"--ray-client-server-port={_free_port()}", "--disable-usage-stats"]
        self._start_node([*head, f"--system-config={json.dumps(_SYSTEM_CONFIG)}", "--num-cpus=1"])
        self._start_node([f"--address={self.address}", "--num-cpus=1"])

    @contextlib.contextmanager
    def extra_node(self, cpus=1, gpus=0, **variables):
        """The GPUs are only numbers. A variable that is None is unset."""
        options = [f"--address={self.address}", f"--num-cpus={cpus}"]
        node = self._start_node(options, gpus, variables)
        try:
            yield node
        finally:
            node.kill()
            self.nodes.remove(node)
            wait_until(lambda: len(self.alive()) == len(self.nodes))

    @functools.cached_property
    def control(self):
        """A client of the head that, unlike a driver, leaves this process as it is."""
        from ray._raylet import GcsClient

        return GcsClient(address=self.address)

    def alive(self):
        """The ids of the nodes that the head believes in, by their folders."""
        nodes = self.control.get_all_node_info().values()
        return {node.node_name: node.node_id for node in nodes if node.state == node.ALIVE}

    def stop(self):
        for node in self.nodes:
            node.kill()

    def _start_node(self, options, gpus=0, variables=None):
        folder = Path(tempfile.mkdtemp(prefix="", dir=self._folder))
        options = [*options, f"--num-gpus={gpus}", f"--node-name={folder}"]
        self.nodes.append(node := Node(folder, self._hidden, options, variables or {}))
        node.wait_until_started()
        return node


@pytest.fixture(scope="session")
def _ray_nodes(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed.")
    # Not under pytest's folder, which the nodes must not see, and is too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        cluster = Cluster(Path(folder), hidden=tmp_path_factory.getbasetemp())
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def ray_cluster(_ray_nodes, monkeypatch):
    for name, value in {**_QUIET, "RAY_ADDRESS": _ray_nodes.address}.items():
        monkeypatch.setenv(name, value)
    return _ray_nodes

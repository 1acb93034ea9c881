"""The Ray driver of one supervisor: a process that joins or starts a cluster for it."""

import contextlib
import os
import queue
import secrets
import signal
import site
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from undeterred.errors import UndeterredError
from undeterred.orchestration.executors.ray.messages import Command, Join, Joined, LocalRay, Update

_SHUTDOWN_SECONDS = 20
# Only messages pass through it. Ray allows no less than 75 MiB.
_OBJECT_STORE_BYTES = 128 * 2**20
# Ray makes sockets some 65 bytes below its folder, and a socket's path holds about 100.
_LONGEST_TEMPORARY_PATH = 12
# A dying worker would kill the fork server outright, before that could kill the trial.
_WORKERS_VARIABLES = {"RAY_kill_child_processes_on_worker_exit": "0"}


def main(descriptor: str) -> None:
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    join: Join = connection.recv()
    commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()

    def emit(update: Joined | Update | UndeterredError) -> None:
        with contextlib.suppress(ConnectionError):
            connection.send(update)

    try:
        with joined(join.cluster) as earlier_variables:
            from undeterred.orchestration.executors.ray.groups import serve

            serve(join, earlier_variables, commands.get, emit)
    except UndeterredError as error:
        emit(error)


def _listen(connection: Connection, commands: "queue.SimpleQueue[Command | None]") -> None:
    """Receive commands in a thread, so that the supervisor's exit is seen while Ray blocks."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            commands.put(connection.recv())
    commands.put(None)
    time.sleep(_SHUTDOWN_SECONDS)
    os.killpg(0, signal.SIGKILL)


@contextlib.contextmanager
def joined(cluster: str | LocalRay) -> Iterator[dict[str, str | None]]:
    """Join or start a cluster. Yield the earlier values of the variables set for a local Ray."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if isinstance(cluster, str):
        advice = "Run this on a machine where `ray start` has made it a node of that cluster"
        with _session(f"Ray at {cluster} cannot be joined. {advice}", address=cluster):
            yield {}
        return
    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH
    with tempfile.TemporaryDirectory(
        prefix="undeterred-", dir=None if is_short else "/tmp", ignore_cleanup_errors=True
    ) as folder:
        variables = _private_to(Path(folder))
        earlier = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        with _session(
            "A local Ray did not start",
            address="local",
            num_cpus=cluster.cpus,
            num_gpus=cluster.gpus,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        ):
            yield earlier


def _private_to(folder: Path) -> dict[str, str]:
    """The variables of a Ray that talks to nobody else. It reads some as it is imported."""
    # Without this file at home, it asks cloud metadata addresses, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        # Despite its name, this keeps Ray from swapping 127.0.0.1 for an outer address anywhere.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Or the machine's other users could run code as this one.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Workers that are started ahead of time lack our variables, and would never be used.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


@contextlib.contextmanager
def _session(failure: str, **options: Any) -> Iterator[None]:
    import ray

    try:
        ray.init(log_to_driver=False, runtime_env={"env_vars": _WORKERS_VARIABLES}, **options)
    except Exception as error:
        raise UndeterredError(f"{failure}. Ray says: {' '.join(str(error).split())}") from None
    try:
        yield
    finally:
        ray.shutdown()

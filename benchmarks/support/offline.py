"""Keep peers off the network. As a program: bring loopback up, then run the given command."""

import fcntl
import functools
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

_NO_TELEMETRY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "true",
    # Trackio sends nothing itself, but is built on the Hugging Face Hub's client.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system this stops Ray from swapping 127.0.0.1 for an outer address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}

_NAMESPACE_VARIABLE = "BENCHMARK_NAMESPACE"
_OWN_NAMESPACE = Path("/proc/self/ns/net")
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def without_telemetry(home: Path) -> dict[str, str]:
    """The variables for a peer. It is given an empty home folder."""
    home.mkdir(exist_ok=True)
    # Without this file Ray asks cloud metadata addresses where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {**_NO_TELEMETRY, "HOME": str(home)}


def is_in_namespace() -> bool:
    """Whether this process, or an ancestor, was started with `command_prefix`."""
    made = os.environ.get(_NAMESPACE_VARIABLE)
    return made is not None and made == str(_OWN_NAMESPACE.readlink())


@functools.cache
def command_prefix() -> list[str]:
    """Runs a command in a network namespace that has only loopback, where the system allows it."""
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-I", __file__]
    if shutil.which("unshare") and not subprocess.run([*prefix, "true"], check=False).returncode:
        return prefix
    print("No network namespace is available: peers only have telemetry off.", file=sys.stderr)
    return []


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.environ[_NAMESPACE_VARIABLE] = str(_OWN_NAMESPACE.readlink())
    os.execvp(sys.argv[1], sys.argv[1:])

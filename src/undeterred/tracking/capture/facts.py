"""The command, the machine and the packages that a process runs with."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from undeterred.system.masking import Masker
from undeterred.tracking.values import plain


def command(masker: Masker) -> dict[str, Any]:
    """Describe the command: `argv` as the script sees it, and `module` if it ran with `-m`."""
    described = {
        "argv": masker.command(plain(sys.argv)),
        "module": getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None),
        "interpreter": sys.executable,
        "python": sys.version.split()[0],
        "folder": str(Path.cwd()),
    }
    return dict(plain(described))


def machine(gpu_names: Sequence[str]) -> dict[str, Any]:
    system = os.uname()
    return {
        "host": system.nodename,
        "platform": f"{system.sysname} {system.release} {system.machine}",
        "cpu": _cpu_model(),
        "cpus": os.cpu_count(),
        "gpus": list(gpu_names),
    }


@functools.cache
def _cpu_model() -> str:
    """The processor's model, which decides the kernels that run, or else its architecture."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return os.uname().machine


def importable() -> dict[str, str]:
    """The version of each distribution that this process can import."""
    return installed(map(Path, filter(None, sys.path.copy())))


def installed(folders: Iterable[Path]) -> dict[str, str]:
    """Each distribution's version. The earliest folder wins, as it does for an import."""
    versions: dict[str, str] = {}
    for folder in folders:
        # From the names alone, since reading every distribution's metadata is slow.
        for path in (*folder.glob("*-*.dist-info"), *folder.glob("*-*.egg-info")):
            name, version, *_ = path.stem.split("-")
            versions.setdefault(name.replace("_", "-").replace(".", "-").lower(), version)
    return dict(sorted(versions.items()))

"""A throwaway folder with a store of its own, and the processes that were started in it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.support import offline

_REPOSITORY = Path(__file__).parents[2]
_UNDETERRED = (sys.executable, "-m", "undeterred")
# With these, a run would go to the user's own store or cluster, or compile our source each time.
_NOT_INHERITED = (
    "UNDETERRED_",
    "DET_",
    "HF_",
    "MLFLOW_",
    "RAY_",
    "TRACKIO_",
    "WANDB_",
    "PYTHONDONTWRITEBYTECODE",
)


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder / "store"
        self.variables = {
            **{k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)},
            **offline.without_telemetry(folder / "home"),
            "UNDETERRED_HOME": str(self.home),
            # Contenders stay alive between their turns, and must not wait for one another's slots.
            "UNDETERRED_SLOTS": str(self.home.parent / "slots"),
            "PYTHONPATH": str(_REPOSITORY),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        self._logs: dict[subprocess.Popen[bytes], Path] = {}

    def run_experiment(
        self, config: Mapping[str, Any], code: Path | None, slots: int = 1
    ) -> subprocess.Popen[bytes]:
        if code is None:
            code = Path(tempfile.mkdtemp(prefix="code-", dir=self.folder))
        path = self.folder / f"config-{time.monotonic_ns()}.yaml"
        # A failure should end the benchmark, not be timed as part of it.
        path.write_text(json.dumps({"max_restarts": 0, **config}))
        return self._start([*_UNDETERRED, "run", path, code, "--slots", slots])

    def resume_experiment(self, experiment_id: int) -> subprocess.Popen[bytes]:
        return self._start([*_UNDETERRED, "resume", experiment_id])

    def run_module(
        self, module: str, *arguments: object, python: Path | None = None
    ) -> subprocess.Popen[bytes]:
        """With a peer's `python`, the process is also cut off from the network."""
        if python is None or offline.is_in_namespace():
            return self._start([python or sys.executable, "-m", module, *arguments])
        return self._start([*offline.command_prefix(), python, "-m", module, *arguments])

    def wait(self, process: subprocess.Popen[bytes]) -> None:
        if process.wait():
            raise self.failure(process)

    def failure(self, process: subprocess.Popen[bytes]) -> RuntimeError:
        output = self._logs[process].read_text(errors="replace")
        return RuntimeError(f"{process.args!r} ended too soon:\n{output[-4000:]}")

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        """Kill a process and all that it started, as a power cut would."""
        if process.poll() is not None:
            return
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        psutil.wait_procs(descendants, timeout=1)

    def close(self) -> None:
        for process in self._logs:
            self.kill(process)

    def _start(self, command: Sequence[object]) -> subprocess.Popen[bytes]:
        log = self.folder / f"output-{time.monotonic_ns()}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._logs[process] = log
        return process


@contextlib.contextmanager
def workspace() -> Iterator[Workspace]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        contextlib.closing(Workspace(Path(folder))) as made,
    ):
        made.variables["TMPDIR"] = folder  # So that what killed processes leave goes with it.
        yield made

"""How an experiment's trials are started: their command, their folder and their variables."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from undeterred.config import ExperimentConfig
from undeterred.core import _tensorboard
from undeterred.launch import environment
from undeterred.launch.entrypoint import Entrypoint
from undeterred.orchestration.machine import Machine
from undeterred.orchestration.preflight import STARTUP_HOOK
from undeterred.store import snapshot
from undeterred.store.disk import writing_to
from undeterred.store.home import Home
from undeterred.store.link import AttemptSpec

_ALWAYS_PRELOADED = ("undeterred.harness", "undeterred.store.store", *_tensorboard.MODULES)
# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_PRELOADED_FOR_TORCH = ("torch", "torch._dynamo", "undeterred.pytorch")
_USES_TORCH = re.compile(rb"^\s*(from|import)\s.*\b(py)?torch\b", re.MULTILINE)
_SOURCE_THE_HOOK = (
    f'set -e; _undeterred=("$@"); set --; source ./{STARTUP_HOOK}; exec "${{_undeterred[@]}}"'
)


class Recipe:
    def __init__(
        self, home: Home, config: ExperimentConfig, code: str, machine: Machine, threads: int
    ) -> None:
        assert config.entrypoint is not None
        self._home = home
        self._code = code
        self._machine = machine
        self._entrypoint = Entrypoint.parse(config.entrypoint)
        on_gpus = bool(machine.gpus and config.resources.slots_per_trial)
        configured = config.environment.variables("cuda" if on_gpus else "cpu")
        self.environment = environment.for_experiment(home.root, configured)
        asked = self.environment.setdefault("OMP_NUM_THREADS", str(threads))
        self.threads = int(asked) if asked.isdecimal() else threads

        sources = dict(snapshot.read(home, code, lambda n: n.endswith(".py") or n == STARTUP_HOOK))
        self._has_hook = STARTUP_HOOK in sources
        self.runs_a_class = self._entrypoint.trial_class is not None
        # Forking is unsafe on macOS. A relative PYTHONPATH has to be read in the trial's folder.
        self.is_warm = (
            self.runs_a_class
            and sys.platform == "linux"
            and not self._has_hook
            and "PYTHONPATH" not in configured
        )
        uses_torch = any(map(_USES_TORCH.search, sources.values()))
        preload = (*_ALWAYS_PRELOADED, *(_PRELOADED_FOR_TORCH if uses_torch else ()))
        self.preload = preload if self.is_warm else ()

    @property
    def argv(self) -> Sequence[str]:
        trial_class, command = self._entrypoint.trial_class, self._entrypoint.command
        if trial_class and self._has_hook:  # The hook runs once, so the ranks start after it.
            launcher = "undeterred.launch.torch_distributed"
            command = [sys.executable, "-m", launcher, "--trial", trial_class]
        elif trial_class:
            command = [sys.executable, "-m", "undeterred.launch._trial", trial_class]
        return (
            ["bash", "-c", _SOURCE_THE_HOOK, STARTUP_HOOK, *command] if self._has_hook else command
        )

    def environments(self, spec: AttemptSpec) -> list[dict[str, str]]:
        """One for each process to start."""
        variables = {**self.environment, **environment.for_attempt(spec, spec.save())}
        variables.pop("TMPDIR", None)  # The executor gives each attempt its own.
        variables["OMP_NUM_THREADS"] = str(spec.threads)
        if self._machine.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpu_uuids)
        if self.runs_a_class and not self._has_hook and len(spec.slots) > 1:
            return environment.for_ranks(len(spec.slots), variables)
        return [variables]

    def working_folder(self, trial_id: int) -> Path:
        """A copy of the code, which the trial's attempts share and which is kept afterwards."""
        folder = self._home.trial(trial_id) / "work"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            snapshot.extract(self._home, self._code, partial)
            with writing_to(folder):
                partial.rename(folder)
        return folder

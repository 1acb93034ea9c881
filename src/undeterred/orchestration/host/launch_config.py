"""How an experiment's trials are started: their command, their folder and their variables."""

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from undeterred.catalog.rows import ExperimentRow
from undeterred.catalog.runs import seeds
from undeterred.config import ExperimentConfig
from undeterred.errors import InvalidExperimentException
from undeterred.journal.spec import AttemptSpec
from undeterred.launch import environment
from undeterred.launch.entrypoint import Entrypoint
from undeterred.launch.layer import STARTUP_HOOK
from undeterred.orchestration.host.packages import layer_for
from undeterred.orchestration.host.paths import Paths
from undeterred.orchestration.host.working_folders import WorkingFolders
from undeterred.runtime import tensorboard
from undeterred.storage import snapshot
from undeterred.system import gpus
from undeterred.system.home import Home
from undeterred.system.masking import Masker
from undeterred.system.secrets import Secrets
from undeterred.tracking.capture import facts

_ALWAYS_PRELOADED = ("undeterred.harness.runner", "numpy.random", tensorboard.EVENTS_MODULE)
# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_PRELOADED_FOR_TORCH = ("torch", "torch._dynamo", "undeterred.pytorch")
_USES_TORCH = re.compile(rb"^\s*(from|import)\s.*\b(py)?torch\b", re.MULTILINE)
_USES_KERAS = re.compile(rb"^\s*(from|import)\s.*\bkeras\b", re.MULTILINE)
_CONFIGURES_KERAS = re.compile(rb"(environ|putenv).{0,20}[\"']KERAS_")
_SETS_TORCH_BACKEND = re.compile(rb"KERAS_BACKEND.{0,20}[\"']torch[\"']")
# Code that sets one of these before its imports needs those imports still to come.
_SETS_IMPORT_TIME_VARIABLE = re.compile(
    rb"(environ|putenv).{0,20}[\"'](OMP|KMP|MKL|OPENBLAS|NPY|ATEN|TORCH|PYTORCH)[A-Z]*_"
)


class LaunchConfig:
    """The command, folder and variables of one experiment's trials on this machine.

    `is_warm` says whether trials are forked from a server that has imported `preload`.
    """

    def __init__(
        self, home: Home, experiment: ExperimentRow, secrets: Secrets, has_gpus: bool, threads: int
    ) -> None:
        self._secrets = secrets
        config = ExperimentConfig.model_validate(secrets.revealed(experiment.config))
        assert config.entrypoint is not None
        assert experiment.snapshot is not None
        code = experiment.snapshot
        self._has_gpus = has_gpus
        self._entrypoint = Entrypoint.parse(config.entrypoint)
        self._runs_a_class = self._entrypoint.trial_class is not None

        originals = secrets.files
        sources = dict(snapshot.read(home, code, lambda name: name.endswith((".py", STARTUP_HOOK))))
        has_hook = STARTUP_HOOK in sources
        self._has_own_python = config.environment.python is not None
        self.layer = layer_for(home, experiment, config, has_hook, originals)
        self._paths = Paths.of(config, Path(experiment.origin))
        for _, mistake in self._paths.mistakes():
            raise InvalidExperimentException(f"{mistake}.")
        self.folders = WorkingFolders(home, code, secrets, self._paths, has_hook)

        on_gpus = has_gpus and config.resources.slots_per_trial
        self._configured = configured = config.environment.variables("cuda" if on_gpus else "cpu")
        # The fork server starts with these too, and its forks keep its hash seed.
        hash_seed = seeds.of(experiment).hash
        self.environment = environment.for_experiment(home.root, configured, self.layer, hash_seed)
        if "TMPDIR" not in configured:  # The spawner gives each attempt its own.
            self.environment.pop("TMPDIR", None)
        # Where we found no GPU, or a cluster granted none, CUDA may still find some.
        if not on_gpus:
            self.environment["CUDA_VISIBLE_DEVICES"] = ""
        self.environment.setdefault("OMP_NUM_THREADS", str(threads))

        # A masker passes over a password that is a plain word, but a printed config quotes it.
        quoted = [f"{q}{text}{q}" for text in secrets.texts if text.isalpha() for q in "'\""]
        self.masker = Masker(self.environment, known=[*secrets.texts, *quoted])
        self._gpu_name = functools.cache(gpus.name)

        self.is_warm = (
            (self._runs_a_class or bool(self._entrypoint.python_arguments))
            and sys.platform == "linux"  # Forking is unsafe on macOS.
            and not (self.layer or self._paths.mounts)
            and "PYTHONPATH" not in configured  # It may be relative to the trial's folder.
            and not any(map(_SETS_IMPORT_TIME_VARIABLE.search, sources.values()))
        )
        uses_torch = any(map(_USES_TORCH.search, sources.values()))
        preload = (*_ALWAYS_PRELOADED, *(_PRELOADED_FOR_TORCH if uses_torch else ()))
        preload += self._preloaded_for_keras(sources.values())
        is_search = experiment.config["searcher"]["name"] != "single"
        # Then every trial looks up that checkpoint, or the search's split, in the catalog.
        if experiment.source_checkpoint or (is_search and (self._runs_a_class or uses_torch)):
            preload += ("undeterred.catalog.store",)
        self.preload = preload

    def use(self, secrets: Secrets) -> None:
        """Give these to the attempts that start from now on, and mask them in all output."""
        self.masker.add(secrets.texts - self._secrets.texts)
        self._secrets = secrets

    def _preloaded_for_keras(self, sources: Collection[bytes]) -> tuple[str, ...]:
        """Return what to preload for Keras: never TensorFlow, which is not safe to fork."""
        if any(map(_CONFIGURES_KERAS.search, sources)):  # Keras reads its settings on import.
            return ("torch",) if any(map(_SETS_TORCH_BACKEND.search, sources)) else ()
        is_on_torch = self.environment.get("KERAS_BACKEND") == "torch"
        if not is_on_torch or not any(map(_USES_KERAS.search, sources)):
            return ()
        # Importing Keras starts CUDA to pick a device, and may bring in TensorFlow or JAX.
        if self._has_gpus or any(map(importlib.util.find_spec, ("tensorflow", "jax"))):
            return ("torch",)
        return ("torch", "undeterred.keras")

    def argv(self, spec: AttemptSpec) -> Sequence[str]:
        entrypoint = self._entrypoint.for_trial(spec.revealed(self._secrets).hparams)
        trial_class, command, layer = entrypoint.trial_class, entrypoint.command, self.layer
        if trial_class and layer and spec.total_slots > 1:  # The ranks start after the one hook.
            launcher = "undeterred.launch.torch_distributed"
            command = [str(layer.python), "-m", launcher, "--trial", trial_class]
        elif trial_class:
            python = str(layer.python) if layer else sys.executable
            command = [python, "-m", "undeterred.launch.trial", trial_class]
        elif self.is_warm:
            command = [sys.executable, *entrypoint.python_arguments]
        if layer:
            places = map(str, (layer.folder, layer.base.executable, spec.prepared_flag))
            command = [sys.executable, "-m", "undeterred.launch.prepare", *places, *command]
        return [*self._paths.wrapper(), *command]

    @property
    def packages(self) -> dict[str, str]:
        """What a trial can import now. With a layer, ask only once an attempt has prepared it.

        It is never cached, as a package may be upgraded while a search runs.
        """
        first = map(Path, self.environment["PYTHONPATH"].split(os.pathsep))
        # A relative folder lies in the trial's code, which its snapshot records.
        on_the_path = facts.installed(folder for folder in first if folder.is_absolute())
        others = self.layer.packages() if self.layer else facts.importable()
        return dict(sorted((others | on_the_path).items()))

    def machine_facts(self, spec: AttemptSpec) -> dict[str, Any]:
        version = self.layer.base.version if self._has_own_python and self.layer else None
        return {
            **facts.machine([self._gpu_name(uuid) for uuid in spec.gpu_uuids]),
            "python": ".".join(map(str, version or sys.version_info[:3])),
        }

    def starts_each_rank(self, spec: AttemptSpec) -> bool:
        """Whether each rank gets a process. If not, one is started, which may be a launcher."""
        return self._runs_a_class and not self.layer and spec.total_slots > 1

    def environments(self, spec: AttemptSpec, trial_uuid: str) -> list[dict[str, str]]:
        """Return the variables of each process to start."""
        variables = {**self.environment, **environment.for_attempt(spec, self._secrets)}
        variables["OMP_NUM_THREADS"] = str(spec.threads)
        # A trial that logs to Weights & Biases keeps one run there, through all its attempts.
        for name, value in (
            ("WANDB_RUN_ID", trial_uuid.replace("-", "")),
            ("WANDB_RESUME", "allow"),
        ):
            variables[name] = self._configured.get(name, value)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpu_uuids)
        if self.starts_each_rank(spec):
            return environment.for_ranks(variables, spec.placement or len(spec.slots))
        return [variables]

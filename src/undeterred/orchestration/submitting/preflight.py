"""Check whether a valid config and its code can run here."""

import importlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from undeterred import search
from undeterred.config import Length, LoadedConfig
from undeterred.config.callbacks import CallbackEntry
from undeterred.errors import InvalidExperimentException
from undeterred.harness.plan import COUNTS
from undeterred.harness.registration import PYTORCH_STOCK, build, stock_in
from undeterred.launch import deepspeed, horovod
from undeterred.launch.entrypoint import Entrypoint
from undeterred.launch.layer import STARTUP_HOOK, Interpreter
from undeterred.orchestration import executors
from undeterred.orchestration.host.machine import Machine
from undeterred.orchestration.host.paths import CONTAINER_FOLDER, Paths, why_no_bubblewrap
from undeterred.orchestration.submitting import code_scan
from undeterred.storage import locations, private_files, snapshot
from undeterred.system.masking import MASK
from undeterred.tracking.macros import require_hyperparameters

_OUTSIDE_THE_LAYER = re.compile(
    rb"^[^#\n]*\b(apt-get|apt|yum|dnf|conda|mamba)\s.*\binstall\b", re.MULTILINE
)
_NAMES_SHOWN = 5
_LINES_SHOWN = 100

# Keys that are valid but that nothing acts on, and what happens instead.
_NOT_CARRIED_OUT = {
    "retention_policy.log_retention_days": "logs are kept with their trial",
    "integrations": "no webhook or other service is called",
    "profiling.begin_on_batch": "the whole trial is profiled",
    "profiling.end_after_batch": "the whole trial is profiled",
    "profiling.sync_timings": "only the machine is profiled",
}
_FOR_ONE_EXECUTOR = {
    "slurm": "slurm",
    "resources.resource_pool": "slurm",
    "resources.priority": executors.LOCAL,
    "resources.weight": executors.LOCAL,
}
# The loop of a class entrypoint reads these; a script has to read them itself.
_FOR_CLASSES_ONLY = (
    "min_validation_period",
    "min_checkpoint_period",
    "scheduling_unit",
    "perform_initial_validation",
    "checkpoint_policy",
)


@dataclass
class Findings:
    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def enforce(self, warn: Callable[[str], None]) -> None:
        for warning in self.warnings:
            warn(warning)
        if self.refusals:
            raise InvalidExperimentException("\n".join(self.refusals))


def inspect(
    loaded: LoadedConfig,
    origin: Path,
    slots: int | None,
    machine: Machine,
    *,
    executor: str | None = None,
    served: bool = False,
) -> Findings:
    """Return the warnings and refusals for a config.

    Relative paths are read from `origin`, and `served` is for a remote user. A mount that cannot
    be made is raised at once: no trial could find its data on this machine.
    """
    findings = Findings(warnings=[*loaded.warnings])
    for key, instead in _NOT_CARRIED_OUT.items():
        if _is_written(loaded, key):
            findings.warnings.append(f"{loaded.locate(key)}: {key} is ignored: {instead}")
    for key, text, is_refusal in (
        *_searcher(loaded),
        *_storage(loaded),
        *_slots(loaded, slots, None if executor else machine),
        *_scheduling(loaded, executor),
        *_entrypoint(loaded),
        # A node may have what this machine lacks, and checks for itself.
        *(() if executor else (*_interpreter(loaded, origin), *_paths(loaded, origin))),
        *(_on_a_server(loaded, origin) if served else ()),
    ):
        (findings.refusals if is_refusal else findings.warnings).append(
            f"{loaded.locate(key)}: {text}"
        )
    for place, entry in _callbacks(loaded):
        if ":" not in entry.class_path and entry.class_path not in PYTORCH_STOCK:
            findings.refusals += _unbuildable(place, entry)
    return findings


def inspect_code(listing: snapshot.Listing) -> Findings:
    found_in_code = code_scan.scan(listing.sources)
    findings = Findings(warnings=found_in_code[:_LINES_SHOWN])
    if len(found_in_code) > _LINES_SHOWN:
        findings.warnings.append(f"{len(found_in_code) - _LINES_SHOWN} more lines are like those.")
    for reason in sorted(set(listing.left_out.values())):
        names = [name for name, why in listing.left_out.items() if why == reason]
        findings.warnings.append(f"Left out of the code, as {reason}: {some_of(names)}")
    manifest = listing.sources.get(private_files.MANIFEST)  # The code was downloaded from a store.
    if manifest and (names := private_files.masked_in(manifest.parent)):
        findings.refusals.append(
            f"{', '.join(names)} must have the true secrets in place of {MASK}. To run the code "
            f"as it is, delete {manifest}."
        )
    if hook := listing.sources.get(STARTUP_HOOK):
        text = hook.read_bytes()
        if b"\r\n" in text:
            findings.refusals.append(f"{hook} has Windows line endings, which bash cannot run")
        if found := _OUTSIDE_THE_LAYER.search(text):
            findings.warnings.append(
                f"{hook} runs {found[1].decode()}, which changes this machine and not the trial's "
                "own environment; only pip installs are kept apart"
            )
    return findings


def some_of(names: list[str]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def with_code(findings: Findings, code: Path, linked: Collection[str]) -> Findings:
    """Add the findings about a config's code to those about the config."""
    try:
        listing = snapshot.list_code(code, linked=linked)
    except InvalidExperimentException as error:
        if not code.is_dir():
            raise
        return Findings([*findings.refusals, str(error)], findings.warnings)
    of_code = inspect_code(listing)
    return Findings(findings.refusals + of_code.refusals, findings.warnings + of_code.warnings)


_Finding = tuple[str, str, bool]


def _refusal(key: str, text: str) -> _Finding:
    return key, text, True


def _warning(key: str, text: str) -> _Finding:
    return key, text, False


def _is_written(loaded: LoadedConfig, key: str) -> bool:
    section = loaded.written
    for name in key.split("."):
        section = (section or {}).get(name)  # type: ignore[assignment]
    return section not in (None, "", [], {})


def _searcher(loaded: LoadedConfig) -> Iterator[_Finding]:
    try:
        for text in search.preview(loaded.config).warnings:
            yield _warning("searcher", text)
    except InvalidExperimentException as error:
        yield _refusal("searcher", str(error))
    if any(policy.action == "exclude_node" for policy in loaded.config.log_policies):
        yield _warning("log_policies", "exclude_node is ignored: a restart may use any node")


def _storage(loaded: LoadedConfig) -> Iterator[_Finding]:
    try:
        locations.check(loaded.config.resolved()["checkpoint_storage"])
    except InvalidExperimentException as error:
        yield _refusal("checkpoint_storage.type", str(error))


def _on_a_server(loaded: LoadedConfig, origin: Path) -> Iterator[_Finding]:
    """Refuse relative paths: a server has neither the user's folder nor, as a rule, the code's."""
    storage = loaded.config.resolved()["checkpoint_storage"]
    name = {"shared_fs": "host_path", "directory": "container_path"}.get(storage.get("type"))
    if name and not storage[name].startswith(("/", "~")):
        key = f"checkpoint_storage.{name}"
        yield _refusal(key, f"{key} is a folder on the server, so it must be an absolute path")
    for share in Paths.of(loaded.config, origin).shares:
        if share.source.is_relative_to(origin) and not origin.is_dir():
            yield _refusal(
                share.key,
                f"the server has no {origin} to read a relative path from; give the data's "
                "absolute path on the server",
            )
            return


def _slots(loaded: LoadedConfig, slots: int | None, machine: Machine | None) -> Iterator[_Finding]:
    key = "resources.slots_per_trial"
    each = loaded.config.resources.slots_per_trial
    if slots is not None and each > slots:
        yield _refusal(key, f"{key} is {each}, which is more than --slots {slots}")
    if machine is None:
        return
    if machine.slots_per_user is not None and each > machine.slots_per_user:
        yield _refusal(key, f"{key} is {each}, but a user may hold {machine.slots_per_user} here")
    wanted, name = (slots, "--slots") if slots else (each, key)
    if wanted > machine.slots and machine.gpus and each:
        yield _refusal(key, f"{name} is {wanted}, but only {machine.slots} GPUs are visible")
    elif wanted > machine.cores and not machine.gpus:
        yield _warning(key, f"{name} is {wanted}, so the {machine.cores} CPU cores are shared")


def _scheduling(loaded: LoadedConfig, executor: str | None) -> Iterator[_Finding]:
    for key, reader in _FOR_ONE_EXECUTOR.items():
        if reader != (executor or executors.LOCAL) and _is_written(loaded, key):
            yield _warning(key, f"{key} is ignored: it applies only with --executor {reader}")
    if executor == "slurm":
        from undeterred.orchestration.executors.slurm.commands import sbatch_options

        try:
            sbatch_options(loaded.config.slurm.sbatch_args)
        except InvalidExperimentException as error:
            yield _refusal("slurm.sbatch_args", str(error))


def _entrypoint(loaded: LoadedConfig) -> Iterator[_Finding]:
    config, key = loaded.config, "entrypoint"
    if config.entrypoint is None:
        yield _refusal(key, "entrypoint is needed: module:TrialClass, or a command")
        return
    try:
        entrypoint = Entrypoint.parse(config.entrypoint)
        if config.searcher.name != "custom":  # Which may give any hyperparameters.
            require_hyperparameters(config.entrypoint, config.resolved()["hyperparameters"])
    except InvalidExperimentException as error:
        yield _refusal(key, str(error))
        return
    if entrypoint.trial_class is None:
        if unread := [name for name in _FOR_CLASSES_ONLY if _is_written(loaded, name)]:
            yield _warning(unread[0], f"{', '.join(unread)}: applied only if the script reads them")
        if config.callbacks:
            yield _warning("callbacks", "callbacks: run only if the script trains with a Trainer")
        return
    if entrypoint.launcher == "deepspeed":
        yield _refusal(key, deepspeed.REFUSAL)
    if entrypoint.launcher == "horovod":
        yield _warning(key, horovod.NOTICE)
    if entrypoint.ignored_options:
        yield _warning(key, f"the launcher ignores {' '.join(entrypoint.ignored_options)}")
    length = config.searcher.max_length
    counts_time = getattr(config.searcher, "time_metric", None) in COUNTS
    if not isinstance(length, Length) and not (length is None and counts_time):
        yield _refusal(
            "searcher.max_length",
            "a trial class needs searcher.max_length with a unit, such as {batches: 1000} or "
            "{epochs: 3}",
        )


def _callbacks(loaded: LoadedConfig) -> Iterator[tuple[str, CallbackEntry]]:
    for index, entry in enumerate(loaded.config.callbacks):
        yield loaded.tree.locate(("callbacks", index)), entry


def _unbuildable(place: str, entry: CallbackEntry) -> Iterator[str]:
    # The package is loaded by name, as a user's would be, since one of the two needs PyTorch.
    package = "pytorch.callbacks" if entry.class_path in PYTORCH_STOCK else "callbacks"
    stock = stock_in(importlib.import_module(f"undeterred.{package}"))
    try:
        build(entry.class_path, entry.args, stock)
    except InvalidExperimentException as error:
        yield f"{place}: {error}"


def callback_mistakes(loaded: LoadedConfig, code: Path) -> Iterator[str]:
    """Yield the mistakes that take the code or PyTorch to find. A run leaves them to its trials."""
    for place, entry in _callbacks(loaded):
        module, _, name = entry.class_path.rpartition(":")
        if module:
            source = code.joinpath(*module.split(".")).with_suffix(".py")
            # A user's code is never imported here. These are the ways in which it can get a name.
            means = rf"\b{name.partition('.')[0]}\b|import\s*\*|__getattr__|globals\(".encode()
            if source.is_file() and not re.search(means, source.read_bytes()):
                yield f"{place}: the callback {entry.class_path} is not in {source.name}"
        elif name in PYTORCH_STOCK and (not loaded.config.environment.python or find_spec("torch")):
            yield from _unbuildable(place, entry)


def _interpreter(loaded: LoadedConfig, origin: Path) -> Iterator[_Finding]:
    if setting := loaded.config.environment.python:
        try:
            Interpreter.find(setting, origin)
        except InvalidExperimentException as error:
            yield _refusal("environment.python", str(error))


def _paths(loaded: LoadedConfig, origin: Path) -> Iterator[_Finding]:
    key, paths = "bind_mounts", Paths.of(loaded.config, origin)
    if mistakes := list(paths.mistakes()):
        yield from (_refusal(*mistake) for mistake in mistakes)
    elif paths.mounts and (reason := why_no_bubblewrap()):
        mount = paths.mounts[0]
        raise InvalidExperimentException(
            f"{loaded.locate(key)}: {key} cannot show {mount.source} at {mount.target}, as "
            f"{reason}. Install it (`apt install bubblewrap`), or give a relative container_path, "
            f"which becomes a link in the trial's folder, or have the code read {mount.source}."
        )
    for section in ("entrypoint", "hyperparameters", "data"):
        if str(CONTAINER_FOLDER) in repr(loaded.written.get(section)):
            yield _warning(section, f"{section} names {CONTAINER_FOLDER}; use a relative path")
    for share in paths.shares:
        if share.read_only and not share.is_mount:
            yield _warning(key, f"{key}: read_only is not enforced, as {share.target} is no mount")

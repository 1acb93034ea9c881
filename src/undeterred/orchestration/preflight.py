"""What stands between a valid config and running it here."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from undeterred import search
from undeterred.config import Length, LoadedConfig
from undeterred.errors import InvalidExperimentException
from undeterred.harness._plan import COUNTS
from undeterred.launch import deepspeed, horovod
from undeterred.launch.entrypoint import Entrypoint
from undeterred.orchestration.machine import Machine
from undeterred.store import locations

STARTUP_HOOK = "startup-hook.sh"

# Keys that are valid but that nothing acts on, and what happens instead.
_NOT_CARRIED_OUT = {
    "retention_policy.log_retention_days": "logs are kept with their trial",
    "integrations": "no webhook or other service is called",
    "profiling.begin_on_batch": "the whole trial is profiled",
    "profiling.end_after_batch": "the whole trial is profiled",
    "profiling.sync_timings": "only the machine is profiled",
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

    def raise_refusals(self) -> None:
        if self.refusals:
            raise InvalidExperimentException("\n".join(self.refusals))


def inspect(
    loaded: LoadedConfig, code: Path | None, slots: int | None, machine: Machine
) -> Findings:
    findings = Findings(warnings=[*loaded.warnings])
    for key, instead in _NOT_CARRIED_OUT.items():
        if _is_written(loaded, key):
            findings.warnings.append(f"{loaded.locate(key)}: {key} is ignored: {instead}")
    for key, text, is_refusal in (
        *_searcher(loaded),
        *_storage(loaded),
        *_slots(loaded, slots, machine),
        *_entrypoint(loaded, code),
    ):
        (findings.refusals if is_refusal else findings.warnings).append(
            f"{loaded.locate(key)}: {text}"
        )
    return findings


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
        yield _warning("log_policies", "exclude_node is ignored: there is only this machine")


def _storage(loaded: LoadedConfig) -> Iterator[_Finding]:
    try:
        locations.for_checkpoints(loaded.config.resolved()["checkpoint_storage"])
    except InvalidExperimentException as error:
        yield _refusal("checkpoint_storage.type", str(error))


def _slots(loaded: LoadedConfig, slots: int | None, machine: Machine) -> Iterator[_Finding]:
    key = "resources.slots_per_trial"
    each = loaded.config.resources.slots_per_trial
    if slots is not None and each > slots:
        yield _refusal(key, f"{key} is {each}, which is more than --slots {slots}")
    wanted, name = (slots, "--slots") if slots else (each, key)
    if wanted > machine.slots and machine.gpus and each:
        yield _refusal(key, f"{name} is {wanted}, but only {machine.slots} GPUs are visible")
    elif wanted > machine.cores and not machine.gpus:
        yield _warning(key, f"{name} is {wanted}, so the {machine.cores} CPU cores are shared")


def _entrypoint(loaded: LoadedConfig, code: Path | None) -> Iterator[_Finding]:
    config, key = loaded.config, "entrypoint"
    if config.entrypoint is None:
        yield _refusal(key, "entrypoint is needed: module:TrialClass, or a command")
        return
    try:
        entrypoint = Entrypoint.parse(config.entrypoint)
    except InvalidExperimentException as error:
        yield _refusal(key, str(error))
        return
    hook = code / STARTUP_HOOK if code else None
    if hook and hook.is_file() and b"\r\n" in hook.read_bytes():
        yield _refusal(
            key, f"{hook} has Windows line endings, which bash cannot run; save it with LF"
        )
    elif hook and hook.is_file() and b"pip install" in hook.read_bytes().replace(b"pip3", b"pip"):
        yield _warning(key, f"{STARTUP_HOOK} runs pip install, which changes your own environment")

    if entrypoint.trial_class is None:
        if unread := [name for name in _FOR_CLASSES_ONLY if _is_written(loaded, name)]:
            yield _warning(unread[0], f"{', '.join(unread)}: applied only if the script reads them")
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

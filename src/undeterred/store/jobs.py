"""Tell whether a script with `resume=True` is the same job as an earlier run of its name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

# The section of a script's hyperparameters that holds what argparse has parsed.
ARGUMENTS = "args"
# Keys of an attempt's provenance: how its job began, and the first value of each hyperparameter
# that it changed later.
JOB, FIRST_VALUES = "job", "first_hparams"

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SET = re.compile(r"(frozenset\()?\{(.*)\}\)?")


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of the job that a script carries out."""

    # By dotted name, the first value of each hyperparameter so far.
    settings: dict[str, Any] = {}
    # The names of those that it had when it called `init`.
    given: list[str] = []
    argv: list[str] | None = None
    # Slurm's job and array task, and how often Slurm has requeued them.
    slurm: str | None = None
    requeues: int = 0
    # Whether it has begun its work, so that no further setting is waited for.
    is_settled: bool = False


class Namesake(msgspec.Struct, frozen=True, kw_only=True):
    """An earlier run that a script continues or, if anything is `differing`, has passed over."""

    trial_id: int
    job: Job
    has_completed: bool
    differing: list[str] = []
    # Whether Slurm's word decided it, whatever the settings say.
    is_requeued: bool = False


def differences(job: Job, namesake: Namesake) -> list[str]:
    """Name what shows that a job is not the namesake's.

    A setting that only one of them has may be one that the other has yet to give, or was killed
    before giving. It counts where something else rules that out.
    """
    other = namesake.job
    only_own, only_other = (a.settings.keys() - b.settings for a, b in ((job, other), (other, job)))
    if not (namesake.has_completed or has_other_arguments(job, other)):
        only_own &= set(job.given)
    if not (job.is_settled and has_other_arguments(job, other)):
        only_other &= set(other.given if job.given else ())
    names = sorted({*changed(other.settings, job.settings), *only_own, *only_other})
    return ["the Slurm job or task", *names] if job.slurm not in (None, other.slurm) else names


def has_other_arguments(job: Job, other: Job) -> bool:
    return job.argv is not None and other.argv is not None and job.argv[1:] != other.argv[1:]


def changed(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> list[str]:
    """The names that both have, with different values."""
    return [n for n in later if n in earlier and _comparable(earlier[n]) != _comparable(later[n])]


def settings_in(hparams: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name. An empty section, which may be filled later, has none."""
    for key, value in hparams.items():
        if isinstance(value, Mapping):
            yield from settings_in(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _comparable(value: Any) -> Any:
    """The value without what changes between processes: an address, or a set's order."""
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, str):
        text = _ADDRESS.sub("", value)
        return sorted(found[2].split(", ")) if (found := _SET.fullmatch(text)) else text
    return "nan" if value != value else value

"""Tell whether a script with `resume=True` is the same job as an earlier run of its name."""

import enum
import fnmatch
import glob
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from undeterred.system.masking import MASK

# The section of a script's hyperparameters that holds what argparse has parsed.
ARGUMENTS = "args"
# Keys of an attempt's provenance: how its job began, and the hyperparameters that it had at its
# first result, if it added to them or changed them afterwards.
JOB, INITIAL_HPARAMS = "job", "initial_hparams"

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SET = re.compile(r"(frozenset\()?\{(.*)\}\)?")
_RESUME_SWITCH = re.compile(r"(^|[._])(resume|continue)[^.]*$")


class Stage(enum.IntEnum):
    """How far a script has come, and so how many of its settings are known."""

    INIT = 0
    USES_TRIAL = 1  # It has asked for its trial's id or last step, or stored something there.
    WORKING = 2  # It has a result, or has ended.


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of the job that a script carries out. Settings go by dotted names."""

    stage: Stage = Stage.INIT
    # The settings that it had when it called `init`, and those that it has at its stage.
    given: dict[str, Any] | None = None
    settings: dict[str, Any] = {}
    argv: list[str] | None = None
    # Slurm's job and array task, and how often Slurm has requeued them.
    slurm: str | None = None
    requeues: int = 0
    # Whether an earlier release recorded it, and some settings in that release's form and ours.
    is_older: bool = False
    forms: list[tuple[dict[str, Any], dict[str, Any]]] = []


class PriorRun(msgspec.Struct, frozen=True, kw_only=True):
    """An earlier run that a script continues or, if anything is `differing`, has passed over."""

    trial_id: int
    job: Job
    # The names of all its hyperparameters, with those that it gave after its first result.
    names: list[str]
    differing: list[str] = []
    # Whether Slurm's word decided it, whatever the settings say.
    is_requeued: bool = False


def differences(job: Job, prior_run: PriorRun) -> list[str]:
    """Name the settings that show that a job is not the prior run's.

    A setting that only one of them has counts once the other is past giving it. Until then, other
    arguments on the command line are the only sign.
    """
    prior_run = _in_present_form(prior_run, job) if prior_run.job.is_older else prior_run
    other, own = prior_run.job, job.settings
    given = job.given or {}
    if other.given:
        names = {*changed(other.given, given), *(given.keys() ^ other.given if given else ())}
    else:
        names = {*changed(other.settings, given), *(given.keys() - other.settings)}
    if job.stage > Stage.INIT:
        names.update(changed(other.settings, own))
        if other.stage is Stage.WORKING:
            names |= own.keys() - prior_run.names
        if job.stage is Stage.WORKING and own:
            names |= other.settings.keys() - own
        if has_other_arguments(job, other):
            names |= own.keys() ^ prior_run.names
    listed = sorted(names)
    return ["the Slurm job or task", *listed] if job.slurm not in (None, other.slurm) else listed


def has_other_arguments(job: Job, other: Job, *, in_doubt: bool = False) -> bool:
    """Whether two jobs' command lines differ. With `in_doubt`, a masked value may count too.

    There is doubt until a run's first result, as its command may have all its values masked.
    """
    if job.argv is None or other.argv is None:
        return False
    if in_doubt and other.stage is Stage.INIT:
        return job.argv[1:] != other.argv[1:]
    return not _may_be_equal(job.argv[1:], other.argv[1:])


def _in_present_form(prior_run: PriorRun, job: Job) -> PriorRun:
    """Return the prior run with the job's settings, wherever it holds just their older form.

    For a setting that the older form lacked altogether, the command line has to vouch.
    """
    other, names = prior_run.job, set(prior_run.names)
    given, settings = other.given or {}, other.settings

    def renewed(values: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        is_same = old.keys() <= values.keys() and not any(changed(values, old))
        return new | {n: v for n, v in values.items() if n not in old} if is_same else values

    for old, new in job.forms:
        if old or not has_other_arguments(job, other):
            settings = renewed(settings, old, new)
            names = names - old.keys() | new.keys() if old.keys() <= names else names
            if given and new.keys() <= (job.given or {}).keys():
                given = renewed(given, old, new)
    other = msgspec.structs.replace(other, given=given, settings=settings)
    return msgspec.structs.replace(prior_run, job=other, names=list(names))


def changed(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Iterator[str]:
    """The names that both have, with different values. A switch such as `--resume` may differ."""
    for name in earlier.keys() & later:
        before, after = earlier[name], later[name]
        is_switch = type(before) is type(after) is bool and _RESUME_SWITCH.search(name)
        if not is_switch and not _may_be_equal(_comparable(before), _comparable(after)):
            yield name


def settings_in(hparams: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value under its dotted name. An empty section, which may be filled later, has none."""
    settings: dict[str, Any] = {}
    for key, value in hparams.items():
        name = f"{prefix}{key}"
        settings |= settings_in(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return settings


def _may_be_equal(one: Any, other: Any) -> bool:
    """Masked text may be any text, since two processes or releases may not mask the same."""
    if one == other:
        return True
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_may_be_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_may_be_equal(one[k], other[k]) for k in one)
    if not (isinstance(one, str) and isinstance(other, str)):
        return MASK in (one, other) and int in (type(one), type(other))
    return _fits(one, other) or _fits(other, one)


def _fits(masked: str, text: str) -> bool:
    parts = masked.split(MASK)
    return len(parts) > 1 and fnmatch.fnmatchcase(text, "?*".join(map(glob.escape, parts)))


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

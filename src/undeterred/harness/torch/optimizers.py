"""Load PyTorch optimizers' state without undoing the settings that a user has changed since.

Loading an optimizer's or a scheduler's state restores its settings too. So a checkpoint says how
they were built, and a setting that the trial now builds differently is one that has been changed.
"""

import collections
import json
import logging
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException

logger = logging.getLogger("undeterred.harness")

SETTINGS_FILE = "optimizer_settings.json"
# These are no settings, though a trial may build them to suit the step that it starts at.
_PROGRESS = frozenset(
    ("params", "param_names", "last_epoch", "_step_count", "_last_lr", "_is_initial")
)
# A state does not name its optimizer's class, but these settings tell the classes apart.
_OPTIMIZER_MARKS = (
    *("betas", "amsgrad", "momentum", "nesterov", "alpha", "rho", "lr_decay", "momentum_decay"),
    *("etas", "lambd", "history_size", "beta2_decay", "ns_steps"),
)
_MOMENT_SWITCHES = ("amsgrad", "centered", "momentum")

# For each group of each optimizer, its parameters' names. None for one that the model lacks.
GroupNames = list[list[list[str | None]]]
_States = list[dict[str, Any]]


class OptimizerSettings:
    """PyTorch optimizers and schedulers as they were built, before any is loaded or stepped."""

    def __init__(
        self, optimizers: Sequence[Any], schedulers: Sequence[Any], scheduler_states: _States
    ) -> None:
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._scheduler_states = scheduler_states
        # Plain values, for a checkpoint to hold. They come back to the methods below as `then`.
        self.settings: dict[str, Any] = {
            "classes": [type(holder).__name__ for holder in (*optimizers, *schedulers)],
            "optimizers": [_of_groups(optimizer.param_groups) for optimizer in optimizers],
            "lr_schedulers": _plain(scheduler_states),
        }

    def changes(self, optimizers: _States, then: Mapping[str, Any] | None) -> list[str]:
        """The changed settings' names. With no `then`, the saved optimizers tell."""
        if then is None:
            then = {"optimizers": [_of_groups(one.get("param_groups", [])) for one in optimizers]}
        now = self.settings
        kinds = [kind for kind in ("optimizers", "lr_schedulers") if kind in then]
        return sorted({name for kind in kinds for name in _differing(then[kind], now[kind], kind)})

    def has_same_groups(self, optimizers: _States, then: Mapping[str, Any]) -> bool:
        """Return false if training added a group, which has no settings to be compared with."""
        saved = [optimizer["param_groups"] for optimizer in optimizers]
        versions = zip(saved, then["optimizers"], self.settings["optimizers"], strict=False)
        return all(len(set(map(len, groups))) == 1 for groups in versions)

    def retuned(
        self, optimizers: _States, schedulers: _States, then: Mapping[str, Any]
    ) -> tuple[_States, _States]:
        """The saved states, with the changed settings in them.

        A rate whose schedule cannot be run again, such as one that follows a metric, keeps its
        share of the base rate.
        """
        now = self.settings
        if then["classes"] != now["classes"]:
            raise InvalidExperimentException(
                f"The checkpoint holds the state of {', '.join(then['classes'])}, which does not "
                f"fit the trial's {', '.join(now['classes'])}."
            )
        optimizers = list(
            map(
                _retuned_optimizer,
                optimizers,
                self._optimizers,
                then["optimizers"],
                now["optimizers"],
            )
        )
        versions = (self._scheduler_states, then["lr_schedulers"], now["lr_schedulers"])
        schedulers = list(_merged(schedulers, *versions))
        for optimizer, saved in zip(self._optimizers, optimizers, strict=True):
            own = {
                place: scheduler
                for place, scheduler in enumerate(self._schedulers)
                if getattr(scheduler, "optimizer", None) is optimizer
            }
            is_changed = any(then["lr_schedulers"][i] != now["lr_schedulers"][i] for i in own)
            if is_changed and all(map(_follows_only_steps, own.values())):
                for place, scheduler in own.items():
                    schedulers[place] = _caught_up(scheduler, schedulers[place]["last_epoch"])
                for group, new in zip(saved["param_groups"], optimizer.param_groups, strict=False):
                    group["lr"] = new["lr"]
            for state in (schedulers[i] for i in own if "_last_lr" in schedulers[i]):
                state["_last_lr"] = [group["lr"] for group in saved["param_groups"]]
        return optimizers, schedulers


def with_own_settings(optimizer: Any, saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """The state that warm-starts an optimizer: the saved moments, under its own settings.

    None if the moments are of another kind of optimizer, or of other groups of parameters.
    """
    own, theirs = optimizer.state_dict().get("param_groups"), saved.get("param_groups")
    if own is None or theirs is None or len(own) != len(theirs):
        return None
    for new, old in zip(own, theirs, strict=True):
        if len(new["params"]) != len(old["params"]) or _moments(new) != _moments(old):
            return None
    groups = [{**new, "params": old["params"]} for new, old in zip(own, theirs, strict=True)]
    return {**saved, "param_groups": groups}


def write_settings(
    folder: Path, as_built: OptimizerSettings, model: Any, optimizers: Sequence[Any]
) -> None:
    settings = {**as_built.settings, "parameters": group_names(model, optimizers)}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings))


def read_settings(folder: Path) -> dict[str, Any] | None:
    path = folder / SETTINGS_FILE
    return json.loads(path.read_text()) if path.exists() else None


def take_moments(folder: Path, states: _States, model: Any, optimizers: Sequence[Any]) -> None:
    """Warm-start each optimizer that is of the same kind, and has the same parameters."""
    now = group_names(model, optimizers)
    then = (read_settings(folder) or {}).get("parameters", now)
    for optimizer, saved, own, theirs in zip(optimizers, states, now, then, strict=False):
        if own == theirs and (state := with_own_settings(optimizer, saved)) is not None:
            optimizer.load_state_dict(state)


def retuned_states(
    as_built: OptimizerSettings,
    optimizers: _States,
    schedulers: _States,
    folder: Path,
    *,
    can_apply: bool,
    is_chief: bool,
) -> tuple[_States, _States]:
    """A checkpoint's states, with a fork's changes in them. Those that cannot be made are named.

    `can_apply` is false where DeepSpeed or FSDP loads the optimizers.
    """
    then = read_settings(folder)
    if not (changed := ", ".join(as_built.changes(optimizers, then))):
        return optimizers, schedulers
    counts = [len(groups) for groups in then["optimizers"]] if then else []
    built = [
        {**saved, "param_groups": saved["param_groups"][:count]}
        for saved, count in zip(optimizers, counts, strict=False)
    ]
    if not (then and can_apply and as_built.has_same_groups(built, then)):
        if is_chief:
            logger.warning("The checkpoint's %s replaces what the trial was built with.", changed)
        return optimizers, schedulers
    built, schedulers = as_built.retuned(built, schedulers, then)
    added = [saved["param_groups"][count:] for saved, count in zip(optimizers, counts, strict=True)]
    if is_chief:
        logger.info("The trial's new %s replaces the checkpoint's.", changed)
        if any(added):
            logger.warning("Groups that were added in training keep the checkpoint's %s.", changed)
    whole = zip(built, added, strict=True)
    return [{**new, "param_groups": new["param_groups"] + rest} for new, rest in whole], schedulers


def group_names(model: Any, optimizers: Sequence[Any]) -> GroupNames:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
        for optimizer in optimizers
    ]


def regroup(model: Any, optimizers: Sequence[Any], saved: GroupNames) -> None:
    """Give optimizers the groups that they had come to have, so that their state can be loaded."""
    parameters = dict(model.named_parameters())
    for optimizer, now, then in zip(
        optimizers, group_names(model, optimizers), saved, strict=False
    ):
        if now == then:
            continue
        groups = optimizer.param_groups
        del groups[len(then) :]
        groups += [dict(optimizer.defaults) for _ in then[len(groups) :]]
        for group, names in zip(groups, then, strict=True):
            if all(name in parameters for name in names):
                group["params"] = [parameters[name] for name in names]


def _moments(group: Mapping[str, Any]) -> dict[str, bool]:
    """A group's settings that decide which values its optimizer keeps for each parameter."""
    shape = {name: True for name in _OPTIMIZER_MARKS if name in group}
    return shape | {name: True for name in _MOMENT_SWITCHES if group.get(name)}


def _retuned_optimizer(saved: dict[str, Any], built: Any, then: Any, now: Any) -> dict[str, Any]:
    versions = (saved["param_groups"], built.param_groups, then, now)
    if len(set(map(len, versions))) > 1:
        return saved  # Loading it says what is wrong.
    return {**saved, "param_groups": list(map(_retuned_group, *versions))}


def _follows_only_steps(scheduler: Any) -> bool:
    kind = type(scheduler)
    is_stock = kind.__module__ == "torch.optim.lr_scheduler"
    return is_stock and kind.__name__ not in ("ReduceLROnPlateau", "ChainedScheduler")


def _caught_up(scheduler: Any, last_epoch: int) -> dict[str, Any]:
    """Most schedules work from the last rate, so a cosine that had reached 0 would stay there."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the optimizer has not stepped.
        for _ in range(last_epoch - scheduler.last_epoch):
            scheduler.step()
    return dict(scheduler.state_dict())


def _retuned_group(saved: Any, built: Any, then: Any, now: Any) -> dict[str, Any]:
    group: dict[str, Any] = _merged(saved, built, then, now)
    if then["lr"] != now["lr"]:
        share = float(saved["lr"]) / then["lr"] if then["lr"] and now["lr"] is not None else None
        base = built.get("initial_lr", built["lr"])
        group["lr"] = base if share is None else base * share
        if "initial_lr" in built:
            group["initial_lr"] = base
    return group


def _merged(saved: Any, built: Any, then: Any, now: Any) -> Any:
    """What was saved, but for those parts of `built` where `now` differs from `then`."""
    if then == now:
        return saved
    if (parts := _shared_parts(then, now)) is None or type(saved) not in (dict, list):
        return built
    merged = saved.copy()
    for part in set(parts) & set(_shared_parts(saved, built) or ()):
        merged[part] = _merged(saved[part], built[part], then[part], now[part])
    return merged


def _differing(then: Any, now: Any, name: str) -> Iterator[str]:
    if (parts := _shared_parts(then, now)) is not None:
        for part in parts:
            yield from _differing(then[part], now[part], part if isinstance(part, str) else name)
    elif then != now:
        yield name


def _shared_parts(one: Any, other: Any) -> Iterable[Any] | None:
    """Their common keys or places, if they are containers whose parts correspond."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() & other.keys()
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return range(len(one))
    return None


def _of_groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Under `lr` is the rate before any schedule."""
    described: list[dict[str, Any]] = _plain(groups)
    for group in described:
        group["lr"] = group.pop("initial_lr", group.get("lr"))
    return described


def _plain(value: Any) -> Any:
    """Return a setting as plain values, or None if it cannot be compared."""
    if isinstance(value, collections.Counter):  # A scheduler's milestones are one setting.
        return repr(sorted(value.elements()))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key not in _PROGRESS}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_scalar_tensor = hasattr(value, "requires_grad") and getattr(value, "ndim", None) == 0
    if isinstance(value, numbers.Real) or is_scalar_tensor:
        return float(value)
    return str(value) if isinstance(value, str) else None

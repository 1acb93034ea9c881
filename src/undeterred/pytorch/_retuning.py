"""Keep a checkpoint from undoing the optimizer settings that a user has changed since.

Loading an optimizer's or a scheduler's state restores its settings too. So a checkpoint says how
they were built, and a setting that the trial now builds differently is one that has been changed.
"""

import collections
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.pytorch._context import PyTorchTrialContext

# These are no settings, though a trial may build them to suit the step that it starts at.
_PROGRESS = frozenset(
    ("params", "param_names", "last_epoch", "_step_count", "_last_lr", "_is_initial")
)


def settings_of(context: PyTorchTrialContext) -> dict[str, Any]:
    """As plain values. Ask before anything has been loaded or stepped."""
    schedulers = [wrapped._scheduler for wrapped in context.lr_schedulers]
    return {
        "classes": [type(holder).__name__ for holder in (*context.optimizers, *schedulers)],
        "optimizers": [_of_groups(optimizer.param_groups) for optimizer in context.optimizers],
        "lr_schedulers": [_plain(wrapped.state_dict()) for wrapped in context.lr_schedulers],
    }


def changes(state: Mapping[str, Any], then: Mapping[str, Any] | None, now: Any) -> list[str]:
    """The changed settings' names. An older checkpoint has no `then`, but its optimizers tell."""
    if then is None:
        saved = state.get("optimizers_state_dict") or []
        then = {"optimizers": [_of_groups(one.get("param_groups", [])) for one in saved]}
    kinds = [kind for kind in ("optimizers", "lr_schedulers") if kind in then]
    return sorted({name for kind in kinds for name in _differing(then[kind], now[kind], kind)})


def retuned(
    context: PyTorchTrialContext, state: Mapping[str, Any], then: Mapping[str, Any], now: Any
) -> dict[str, Any]:
    """The state with the changed settings in it.

    A rate whose schedule cannot be run again, such as one that follows a metric, keeps its share
    of the base rate.
    """
    if then["classes"] != now["classes"]:
        raise InvalidExperimentException(
            f"The checkpoint holds the state of {', '.join(then['classes'])}, which does not fit "
            f"the trial's {', '.join(now['classes'])}."
        )
    optimizers = []
    for index, saved in enumerate(state["optimizers_state_dict"]):
        built = context.optimizers[index].param_groups
        versions = (built, then["optimizers"][index], now["optimizers"][index])
        if any(len(groups) != len(saved["param_groups"]) for groups in versions):
            optimizers.append(saved)  # Loading it says what is wrong.
        else:
            groups = list(map(_retuned_group, saved["param_groups"], *versions))
            optimizers.append({**saved, "param_groups": groups})
    fresh = [wrapped.state_dict() for wrapped in context.lr_schedulers]
    versions = (fresh, then["lr_schedulers"], now["lr_schedulers"])
    schedulers = list(_merged(state["lr_schedulers_state_dict"], *versions))
    for optimizer, saved in zip(context.optimizers, optimizers, strict=True):
        own = {
            place: wrapped._scheduler
            for place, wrapped in enumerate(context.lr_schedulers)
            if getattr(wrapped._scheduler, "optimizer", None) is optimizer
        }
        is_changed = any(then["lr_schedulers"][i] != now["lr_schedulers"][i] for i in own)
        if is_changed and all(map(_follows_only_steps, own.values())):
            for place, scheduler in own.items():
                schedulers[place] = _caught_up(scheduler, schedulers[place]["last_epoch"])
            for group, new in zip(saved["param_groups"], optimizer.param_groups, strict=False):
                group["lr"] = new["lr"]
        for scheduler in (schedulers[i] for i in own if "_last_lr" in schedulers[i]):
            scheduler["_last_lr"] = [group["lr"] for group in saved["param_groups"]]
    return {**state, "optimizers_state_dict": optimizers, "lr_schedulers_state_dict": schedulers}


def _follows_only_steps(scheduler: Any) -> bool:
    stock = torch.optim.lr_scheduler
    return type(scheduler).__module__ == stock.__name__ and not isinstance(
        scheduler, stock.ReduceLROnPlateau | stock.ChainedScheduler
    )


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
    """None for what cannot be compared."""
    if isinstance(value, collections.Counter):  # A scheduler's milestones are one setting.
        return repr(sorted(value.elements()))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key not in _PROGRESS}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and not value.ndim):
        return float(value)
    return str(value) if isinstance(value, str) else None

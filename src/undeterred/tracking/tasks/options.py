"""The arguments of ClearML's `Task.init`, and what they mean to `undeterred.init`."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

from undeterred.tracking.tasks.messages import warn_unused

Switch = bool | Mapping[str, Any]


class TaskTypes(str, enum.Enum):
    """ClearML's kinds of task, for the `task_type` of `Task.init`."""

    training = "training"
    testing = "testing"
    inference = "inference"
    data_processing = "data_processing"
    application = "application"
    monitor = "monitor"
    controller = "controller"
    optimizer = "optimizer"
    service = "service"
    qc = "qc"
    custom = "custom"

    def __str__(self) -> str:
        return self.value


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `Task.init`."""

    project_name: str | None = None
    task_name: str | None = None
    task_type: str = TaskTypes.training
    tags: Sequence[str] | str | None = None
    reuse_last_task_id: bool | str = True
    continue_last_task: bool | str | int = False
    output_uri: str | bool | None = None
    auto_connect_arg_parser: Switch = True
    auto_connect_frameworks: Switch = True
    auto_resource_monitoring: Switch = True
    auto_connect_streams: Switch = True

    def changes_to(self, earlier: "Options") -> list[str]:
        """The names of the arguments that are given here, and were otherwise before."""
        return [
            field.name
            for field in dataclasses.fields(self)
            if getattr(self, field.name) not in (field.default, getattr(earlier, field.name))
        ]

    def for_init(self) -> dict[str, Any]:
        return {
            "project": self.project_name,
            "name": self.task_name,
            "tags": listed_tags(self.tags),
            "task_type": str(self.task_type),
            "resume": self._resume(),
            # True names ClearML's file server, whose part the store plays.
            "output_uri": None if isinstance(self.output_uri, bool) else self.output_uri,
            "capture": {
                "arguments": self.auto_connect_arg_parser,
                "resources": self._resources(),
                "console": self._console(),
                **self._frameworks(),
            },
        }

    def _resume(self) -> int | bool:
        continued, reused = self.continue_last_task, self.reuse_last_task_id
        if type(continued) is int:
            warn_unused("steps are stored as given", {"continue_last_task's offset": continued})
        for given in (continued, reused):
            if isinstance(given, str) and given:
                return trial_id(given)
        return bool(continued) or type(continued) is int

    def _resources(self) -> bool:
        given = self.auto_resource_monitoring
        if isinstance(given, Mapping | type):
            unused = {"auto_resource_monitoring's detail": given}
            warn_unused("resource use is charted by time, by the one monitor", unused)
            return True
        return bool(given)

    def _console(self) -> bool:
        given = self.auto_connect_streams
        if not isinstance(given, Mapping):
            return bool(given)
        chosen = [bool(given.get(stream)) for stream in ("stdout", "stderr")]
        is_partial = any(given.values()) and not all(chosen)
        unused = {"auto_connect_streams' choice of streams": is_partial}
        warn_unused("stdout and stderr are recorded together", unused)
        return any(given.values())

    def _frameworks(self) -> dict[str, Any]:
        given = self.auto_connect_frameworks
        if not isinstance(given, Mapping):
            return {"tensorboard": bool(given), "torch_save": bool(given)}
        others = dict(given)
        tensorboard = others.pop("tensorboard", True)
        saves = others.pop("pytorch", True)
        repository = bool(others.pop("detect_repository", True))
        if isinstance(tensorboard, Mapping):
            others["tensorboard"], tensorboard = tensorboard, True
        unused = {f"auto_connect_frameworks[{name!r}]": value for name, value in others.items()}
        warn_unused("only TensorBoard as a whole, and torch.save, are captured", unused)
        return {
            "tensorboard": bool(tensorboard),
            "torch_save": [saves] if isinstance(saves, str) else saves,
            "git": repository,
            "packages": repository,
        }


def listed_tags(tags: Sequence[str] | str | None) -> list[str]:
    return tags.split() if isinstance(tags, str) else list(tags or ())


def trial_id(task_id: str | int) -> int:
    if not str(task_id).isdecimal():
        raise ValueError(f"A task's id is its trial's number, such as '12', not {task_id!r}.")
    return int(task_id)

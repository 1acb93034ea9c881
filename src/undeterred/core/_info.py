"""What a process can learn about the trial that it is part of."""

import copy
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from undeterred.journal.spec import AttemptSpec, asked_for_checkpoint, managed_spec
from undeterred.tracking import trial_values

_Value = TypeVar("_Value")


class _Watched(Generic[_Value]):
    """An ordinary attribute, but that `on_read` is called with its owner whenever it is read."""

    def __init__(self, on_read: Callable[[Any], None]) -> None:
        self._on_read = on_read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        self._on_read(instance)
        value: _Value = vars(instance)[self._name]
        return value

    def __set__(self, instance: object, value: _Value) -> None:
        vars(instance)[self._name] = value


def _note_resuming(_: object) -> None:
    asked_for_checkpoint.set()


class TrialInfo:
    """A trial's `trial_id`, `experiment_id`, `trial_seed` and `hparams`. It is `info.trial`."""

    __slots__ = ("__dict__", "_spec")  # Scripts save `vars(info.trial)`, and a spec has secrets.

    def _note_values_read(self) -> None:
        """A script that reads its hyperparameters answers for using them."""
        if self._spec.managed:
            trial_values.of(self._spec).note_read()

    hparams = _Watched[dict[str, Any]](_note_values_read)
    _steps_completed = _Watched[int](_note_resuming)

    def __init__(self, spec: AttemptSpec) -> None:
        self._spec = spec
        self.trial_id = spec.trial_id
        self.experiment_id = spec.experiment_id
        self.trial_seed = spec.seed
        self.hparams = copy.deepcopy(spec.hparams)
        # Private in Determined too, yet widely read.
        self._config = copy.deepcopy(spec.config)
        self._config_as_written = spec.config_as_written
        self._steps_completed = spec.steps_completed
        self._trial_run_id = spec.number


class ClusterInfo:
    """Determined's description of a task. What describes its master is empty here."""

    task_type = "TRIAL"
    master_url = ""
    cluster_id = "local"
    session_token = ""
    master_cert_name: str | None = None
    master_cert_file: str | None = None
    latest_checkpoint = _Watched[str | None](_note_resuming)

    def __init__(self, spec: AttemptSpec) -> None:
        self.trial = TrialInfo(spec)
        self.latest_checkpoint = spec.latest_checkpoint
        self.user_data = copy.deepcopy(spec.config.get("data") or {})
        self.agent_id = socket.gethostname()
        self.task_id = f"{spec.experiment_id}.{spec.trial_id}"
        self.allocation_id = f"{self.task_id}.{spec.number}"
        self.slot_ids = list(spec.slots)
        self.gpu_uuids = list(spec.gpu_uuids)
        placement = spec.placement
        self.container_rank = placement.node if placement else 0
        self.container_addrs = [*placement.addresses] if placement else ["127.0.0.1"]
        self.container_slot_counts = [*placement.slot_counts] if placement else [len(spec.slots)]


def get_cluster_info() -> ClusterInfo | None:
    """Describe the trial that this process was started for; None in a plain script."""
    spec = managed_spec()
    return ClusterInfo(spec) if spec else None

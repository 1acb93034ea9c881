"""What a process can learn about the trial that it is part of."""

import copy
import functools
import socket

from undeterred.store.link import AttemptSpec, managed_spec
from undeterred.store.step_counts import asked_for_checkpoint


class TrialInfo:
    def __init__(self, spec: AttemptSpec) -> None:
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

    def __init__(self, spec: AttemptSpec) -> None:
        self.trial = TrialInfo(spec)
        self._latest_checkpoint = spec.latest_checkpoint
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

    @functools.cached_property
    def latest_checkpoint(self) -> str | None:
        """The UUID of the checkpoint to resume from, if there is one."""
        asked_for_checkpoint.set()
        return self._latest_checkpoint


def get_cluster_info() -> ClusterInfo | None:
    """Describe the trial that this process was started for; None in a plain script."""
    spec = managed_spec()
    return ClusterInfo(spec) if spec else None

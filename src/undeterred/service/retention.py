"""Change an experiment's retention policy, and apply it."""

from collections.abc import Mapping

from undeterred.catalog.rows import CheckpointRow
from undeterred.service.access import connect
from undeterred.system.home import Home


def apply_retention(
    home: Home | None, experiment_id: int, counts: Mapping[str, int | None], *, dry_run: bool
) -> list[CheckpointRow]:
    """Add the counts that are set to the policy, and return the checkpoints that it deletes."""
    policy = {name: count for name, count in counts.items() if count is not None}
    with connect(home) as service:
        experiment = service.catalog.experiment(experiment_id)
        doomed = service.retention.doomed(experiment_id, policy=policy)
        if dry_run:
            return doomed
        if policy and experiment.managed:
            overrides = [f"checkpoint_storage.{name}={count}" for name, count in policy.items()]
            service.control.configure(experiment_id, overrides)
        elif policy:
            service.retention.set_counts(experiment_id, policy)
    with connect(home) as service:  # Its supervisor may have taken a while to answer.
        return service.retention.apply(experiment_id)

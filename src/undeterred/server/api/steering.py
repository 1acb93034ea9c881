"""Pause, resume, end and clone experiments."""

from typing import Annotated

import msgspec
from fastapi import Body

from undeterred.catalog.entities.users import Role
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.orchestration import control
from undeterred.orchestration.submitting import cloning
from undeterred.server.routing import CurrentUnmaskedStore, Routes

routes = Routes("steering")


class Steered(msgspec.Struct):
    """Still `RUNNING` if it takes more than ten seconds to stop, which it then does by itself."""

    state: State


class CloneDraft(msgspec.Struct):
    """A config as YAML, with its secrets hidden."""

    config: str


class Clone(msgspec.Struct):
    """The new experiment, and what its config sets that has no effect."""

    id: int
    warnings: list[str]


@routes.post("/experiments/{experiment_id}/pause")
def pause_experiment(store: CurrentUnmaskedStore, experiment_id: int) -> Steered:
    """Its trials save a checkpoint, and give up their slots."""
    control.pause(store, experiment_id)
    return _steered(store, experiment_id)


@routes.post("/experiments/{experiment_id}/resume")
def resume_experiment(store: CurrentUnmaskedStore, experiment_id: int) -> Steered:
    """Run it on the server's machine. A server that restarts carries on with it."""
    control.activate(store, experiment_id, served=True)
    return _steered(store, experiment_id)


@routes.post("/experiments/{experiment_id}/cancel")
def cancel_experiment(store: CurrentUnmaskedStore, experiment_id: int) -> Steered:
    """End it once its trials have saved a checkpoint."""
    control.cancel(store, experiment_id)
    return _steered(store, experiment_id)


@routes.post("/experiments/{experiment_id}/kill")
def kill_experiment(store: CurrentUnmaskedStore, experiment_id: int) -> Steered:
    """End it at once, with no last checkpoint."""
    control.kill(store, experiment_id)
    return _steered(store, experiment_id)


@routes.post("/trials/{trial_id}/kill")
def kill_trial(store: CurrentUnmaskedStore, trial_id: int) -> Steered:
    """End one trial at once. Its search goes on."""
    control.kill_trial(store, trial_id)
    return Steered(store.catalog.trial(trial_id).state)


@routes.get("/experiments/{experiment_id}/clone", Role.MEMBER)
def draft_clone(store: CurrentUnmaskedStore, experiment_id: int) -> CloneDraft:
    """The config to edit and post back."""
    return CloneDraft(cloning.draft(store, experiment_id))


@routes.post("/experiments/{experiment_id}/clone")
def clone_experiment(
    store: CurrentUnmaskedStore,
    experiment_id: int,
    config: Annotated[str | None, Body(embed=True, min_length=1)] = None,
) -> Clone:
    """Run the same code anew, by default with the same config. Secrets left hidden are kept."""
    warnings: list[str] = []
    clone_id = cloning.clone(store, experiment_id, config, warn=warnings.append)
    control.activate(store, clone_id, served=True)
    return Clone(clone_id, warnings)


def _steered(store: Store, experiment_id: int) -> Steered:
    return Steered(store.catalog.experiment(experiment_id).state)

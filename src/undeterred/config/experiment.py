"""The top level of a config."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from undeterred.config.callbacks import Callbacks
from undeterred.config.environment import BindMount, Environment, Pbs, Slurm
from undeterred.config.hyperparameters import (
    RANGE_TYPES,
    SearchSpace,
    read_search_space,
    written_entries,
)
from undeterred.config.length import Length, Period
from undeterred.config.problems import Problem
from undeterred.config.searchers import Searcher, read_searcher
from undeterred.config.section import Count, Flag, Ignored, PositiveCount, Section, Text, either
from undeterred.config.settings import (
    LogPolicy,
    Optimizations,
    Profiling,
    Reproducibility,
    Resources,
    RetentionPolicy,
)
from undeterred.config.storage import CheckpointStorage, DefaultStorage, read_storage

_Obsolete = Annotated[dict[str, JsonValue] | None, Ignored.OBSOLETE]
# People type these to find an experiment, and text pasted from macOS has its accents apart.
_Composed = Annotated[str, AfterValidator(lambda text: unicodedata.normalize("NFC", text))]
COMPOSED_KEYS = ("name", "description", "labels", "workspace", "project")


class ExperimentConfig(Section):
    """An experiment's settings."""

    name: _Composed | None = Field(None, description="The experiment's name. Generated if absent.")
    description: _Composed | None = Field(None, description="What the experiment is for.")
    labels: list[_Composed] = Field([], description="Words to find the experiment by.")
    workspace: _Composed = Field("", description="The workspace that holds the project.")
    project: _Composed = Field("", description="The project that holds the experiment.")
    entrypoint: Annotated[
        Text | Annotated[list[str], Field(min_length=1)] | None,
        either("module:TrialClass, a command, or a command as a list of text"),
    ] = Field(None, description="A trial class as module:Class, or a command.")
    searcher: Annotated[Searcher, BeforeValidator(read_searcher)] = Field(
        description="How trials are chosen and compared."
    )
    hyperparameters: Annotated[SearchSpace, BeforeValidator(read_search_space)] = Field(
        {}, description="Constants, ranges to search, and nested groups of them."
    )
    data: dict[str, JsonValue] = Field({}, description="Any values, handed to the trial.")
    checkpoint_storage: Annotated[CheckpointStorage, BeforeValidator(read_storage)] = Field(
        default_factory=DefaultStorage, description="Where checkpoints go and how many are kept."
    )
    checkpoint_policy: Literal["best", "all", "none"] = Field(
        "best", description="Which validations are followed by a checkpoint."
    )
    min_validation_period: Period = Field(
        Length("batches", 0), description="Training between validations. 0 is only at the end."
    )
    min_checkpoint_period: Period = Field(
        Length("batches", 0), description="Training between checkpoints. 0 is only at the end."
    )
    callbacks: Callbacks = Field([], description="Callbacks to run after the trial's own.")
    scheduling_unit: PositiveCount = Field(100, description="Batches between training reports.")
    perform_initial_validation: Flag = Field(False, description="Validate before any training.")
    records_per_epoch: Count = Field(
        0, description="An epoch's size, for trials that cannot measure their data."
    )
    max_restarts: Count = Field(5, description="How often a failed trial is tried again.")
    reproducibility: Reproducibility = Field(default_factory=Reproducibility)
    resources: Resources = Field(default_factory=Resources)
    optimizations: Optimizations = Field(default_factory=Optimizations)
    environment: Environment = Field(default_factory=Environment)
    profiling: Profiling = Field(default_factory=Profiling)
    log_policies: list[LogPolicy] = Field([], description="Reactions to lines in a trial's log.")
    retention_policy: RetentionPolicy = Field(default_factory=RetentionPolicy)
    preemption_timeout: Count | None = Field(
        None, description="Seconds that a trial has to stop before it is killed; 3600 if absent."
    )
    debug: Flag = Field(False, description="Log in more detail.")
    integrations: dict[str, JsonValue] | None = Field(
        None, repr=False, description="Settings for webhooks and Pachyderm."
    )
    links: Annotated[
        dict[str, Text] | list[Text], either("a mapping from names to paths, or a list of paths")
    ] = Field({}, description="Data that appears in each trial's folder without being copied.")
    bind_mounts: list[BindMount] = Field([], description="Folders that trials see at other paths.")
    slurm: Slurm = Field(default_factory=Slurm)
    pbs: Annotated[Pbs, Ignored.CONTAINER] = Field(default_factory=Pbs)
    batches_per_step: Annotated[PositiveCount | None, Ignored.OBSOLETE] = None
    data_layer: _Obsolete = Field(None, repr=False)
    internal: _Obsolete = None
    security: _Obsolete = None
    tensorboard_storage: _Obsolete = Field(None, repr=False)

    def resolved(self) -> dict[str, Any]:
        """The config as plain JSON values, with every default filled in."""
        return self.model_dump(mode="json", by_alias=True)

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        searcher = written.get("searcher")
        if not isinstance(searcher, dict) or searcher.get("name") != "grid":
            return
        for path, entry in written_entries(written.get("hyperparameters"), ("hyperparameters",)):
            if entry.get("type") in RANGE_TYPES and entry.get("count") is None:
                yield Problem((*path, "count"), "is required in a grid search")

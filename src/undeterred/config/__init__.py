"""Experiment configs: read from YAML, checked in full, and handed on as frozen models."""

from undeterred.config.experiment import ExperimentConfig
from undeterred.config.hyperparameters import (
    Categorical,
    Const,
    Double,
    Hyperparameter,
    Int,
    Log,
    SearchSpace,
)
from undeterred.config.length import Length
from undeterred.config.loading import LoadedConfig, load_config
from undeterred.config.schema import json_schema
from undeterred.config.searchers import (
    AdaptiveAshaSearcher,
    AsyncHalvingSearcher,
    CustomSearcher,
    GridSearcher,
    RandomSearcher,
    Searcher,
    SingleSearcher,
)
from undeterred.config.secrets import masked, secrets_of
from undeterred.config.site import Site, load_site
from undeterred.config.storage import (
    AzureStorage,
    CheckpointStorage,
    DefaultStorage,
    DirectoryStorage,
    GcsStorage,
    S3Storage,
    SharedFsStorage,
)

__all__ = [
    "AdaptiveAshaSearcher",
    "AsyncHalvingSearcher",
    "AzureStorage",
    "Categorical",
    "CheckpointStorage",
    "Const",
    "CustomSearcher",
    "DefaultStorage",
    "DirectoryStorage",
    "Double",
    "ExperimentConfig",
    "GcsStorage",
    "GridSearcher",
    "Hyperparameter",
    "Int",
    "Length",
    "LoadedConfig",
    "Log",
    "RandomSearcher",
    "S3Storage",
    "SearchSpace",
    "Searcher",
    "SharedFsStorage",
    "SingleSearcher",
    "Site",
    "json_schema",
    "load_config",
    "load_site",
    "masked",
    "secrets_of",
]

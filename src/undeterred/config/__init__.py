"""Experiment configs: read from YAML, checked in full, and handed on as frozen models."""

from undeterred.config._experiment import ExperimentConfig
from undeterred.config._hyperparameters import (
    Categorical,
    Const,
    Double,
    Hyperparameter,
    Int,
    Log,
    SearchSpace,
)
from undeterred.config._length import Length
from undeterred.config._load import LoadedConfig, load_config
from undeterred.config._schema import json_schema
from undeterred.config._searchers import (
    AdaptiveAshaSearcher,
    AsyncHalvingSearcher,
    CustomSearcher,
    GridSearcher,
    RandomSearcher,
    Searcher,
    SingleSearcher,
)
from undeterred.config._secrets import masked, secrets_of
from undeterred.config._site import Site, load_site
from undeterred.config._storage import (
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

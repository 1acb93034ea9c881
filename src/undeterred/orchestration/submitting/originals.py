"""What a clone, a fork or a reproduction takes from the experiment that it comes from."""

from pathlib import Path
from typing import Any

import msgspec

from undeterred.catalog.entities.workspaces import DEFAULT_NAME
from undeterred.catalog.rows import ExperimentRow
from undeterred.catalog.runs import seeds
from undeterred.config import LoadedConfig
from undeterred.orchestration.host.machine import Machine
from undeterred.orchestration.submitting import preflight


def present_config(original: ExperimentRow) -> dict[str, Any]:
    """Return an experiment's config as it was written, with its seed and its present names."""
    config = {"name": original.name, **original.written_config}
    for key in ("name", "description", "labels", "workspace", "project"):
        if (value := getattr(original, key)) and value != DEFAULT_NAME:
            config[key] = value
        else:
            config.pop(key, None)
    return {**config, "reproducibility": original.config["reproducibility"]}


def provenance_of_code(original: ExperimentRow) -> dict[str, Any]:
    """Return the provenance that holds for any experiment with the same snapshot."""
    return {key: value for key, value in (original.provenance or {}).items() if key == "git"}


def provenance_of_run(original: ExperimentRow) -> dict[str, Any]:
    """Return the provenance that holds for a reproduction or a fork of one of its trials."""
    return {**provenance_of_code(original), seeds.KEY: msgspec.to_builtins(seeds.of(original))}


def inspect(loaded: LoadedConfig, original: ExperimentRow, *, served: bool) -> preflight.Findings:
    """Check whether a config can run where the original ran."""
    return preflight.inspect(
        loaded,
        Path(original.origin),
        original.slots,
        Machine.detect(),
        executor=original.executor,
        served=served,
    )

"""`determined.ExperimentConfig`, which projects wrap around a config that they hold as a dict.

Users pickle it into checkpoints, which name this module, so the module cannot be renamed.
"""

import functools
from typing import Any

from undeterred.config.experiment import ExperimentConfig as CheckedConfig


class ExperimentConfig(dict[str, Any]):
    """A config as a dict, with Determined's accessors. It is not checked.

    Where a key is absent or null, its accessor returns the default.
    """

    def debug_enabled(self) -> bool:
        """Return `debug`."""
        return bool(self._setting("debug"))

    def scheduling_unit(self) -> int:
        """Return the number of batches between training reports."""
        return int(self._setting("scheduling_unit"))

    def slots_per_trial(self) -> Any:
        """Return `resources.slots_per_trial`."""
        return self._setting("resources", "slots_per_trial")

    def experiment_seed(self) -> int:
        """Return `reproducibility.experiment_seed`, or 0."""
        return int(self._setting("reproducibility", "experiment_seed") or 0)

    def average_training_metrics_enabled(self) -> bool:
        """Return whether training metrics are averaged over a trial's slots."""
        return bool(self._setting("optimizations", "average_training_metrics"))

    averaging_training_metrics_enabled = average_training_metrics_enabled

    def profiling_enabled(self) -> bool:
        """Return `profiling.enabled`."""
        return bool(self._setting("profiling", "enabled"))

    def get_records_per_epoch(self) -> int | None:
        """Return `records_per_epoch`, or None."""
        return self.get("records_per_epoch")

    def get_min_validation_period(self) -> dict[str, int]:
        """Return `min_validation_period`, such as `{"batches": 100}`, or an empty dict."""
        return self.get("min_validation_period") or {}

    def get_min_checkpoint_period(self) -> dict[str, int]:
        """Return `min_checkpoint_period`, such as `{"epochs": 1}`, or an empty dict."""
        return self.get("min_checkpoint_period") or {}

    def get_searcher_metric(self) -> str:
        """Return `searcher.metric`, which must be set."""
        return str(self["searcher"]["metric"])

    def get_optimizations_config(self) -> dict[str, Any]:
        """Return the `optimizations` section, or an empty dict."""
        return self.get("optimizations") or {}

    def get_checkpoint_storage(self) -> dict[str, Any]:
        """Return the `checkpoint_storage` section, or an empty dict."""
        return self.get("checkpoint_storage") or {}

    def get_entrypoint(self) -> Any:
        """Return `entrypoint`, which must be set."""
        return self["entrypoint"]

    def _setting(self, *path: str) -> Any:
        value: Any = self
        default: Any = _defaults()
        for key in path:
            value, default = (value or {}).get(key), default[key]
        return default if value is None else value


@functools.cache
def _defaults() -> dict[str, Any]:
    return CheckedConfig.model_validate({"searcher": {"name": "single", "metric": "-"}}).resolved()

"""`determined.ExperimentConfig`, which projects wrap around a config that they hold as a dict."""

import functools
from typing import Any

from undeterred.config.experiment import ExperimentConfig as CheckedConfig


class ExperimentConfig(dict[str, Any]):
    """An unchecked config. Where a key is absent or null, its method gives the default."""

    def debug_enabled(self) -> bool:
        return bool(self._setting("debug"))

    def scheduling_unit(self) -> int:
        return int(self._setting("scheduling_unit"))

    def slots_per_trial(self) -> Any:
        return self._setting("resources", "slots_per_trial")

    def experiment_seed(self) -> int:
        return int(self._setting("reproducibility", "experiment_seed") or 0)

    def average_training_metrics_enabled(self) -> bool:
        return bool(self._setting("optimizations", "average_training_metrics"))

    averaging_training_metrics_enabled = average_training_metrics_enabled

    def profiling_enabled(self) -> bool:
        return bool(self._setting("profiling", "enabled"))

    def get_records_per_epoch(self) -> int | None:
        return self.get("records_per_epoch")

    def get_min_validation_period(self) -> dict[str, int]:
        return self.get("min_validation_period") or {}

    def get_min_checkpoint_period(self) -> dict[str, int]:
        return self.get("min_checkpoint_period") or {}

    def get_searcher_metric(self) -> str:
        return str(self["searcher"]["metric"])

    def get_optimizations_config(self) -> dict[str, Any]:
        return self.get("optimizations") or {}

    def get_checkpoint_storage(self) -> dict[str, Any]:
        return self.get("checkpoint_storage") or {}

    def get_entrypoint(self) -> Any:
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

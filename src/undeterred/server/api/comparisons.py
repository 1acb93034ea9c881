"""How trials differ, within an experiment or across several."""

from undeterred.compare import code, settings, splits
from undeterred.server.api.series import TrialIds
from undeterred.server.routing import CurrentStore, Routes

routes = Routes("comparisons")


@routes.get("/comparisons/settings")
def compare_settings(store: CurrentStore, trial: TrialIds) -> settings.SettingsComparison:
    """Their hyperparameters, their experiments' configs, and their packages."""
    return settings.compare_settings(store, trial)


@routes.get("/comparisons/code")
def compare_code(store: CurrentStore, old: int, new: int) -> code.CodeComparison:
    """What changed from one trial's code to another's."""
    return code.compare_code(store, old, new)


@routes.get("/comparisons/splits")
def compare_splits(store: CurrentStore, trial: TrialIds) -> list[splits.ComparedSplit]:
    """Every split of each, with the samples that it shares with the others'."""
    return splits.compare_splits(store, trial)


@routes.get("/comparisons/warnings")
def warn_of_splits(store: CurrentStore, trial: TrialIds) -> list[splits.SplitWarning]:
    """Whether they were scored on different samples, or on some that were trained on."""
    return splits.split_warnings(store, trial)

"""Everything in which two trials differ."""

import msgspec

from undeterred.catalog.results.resumes import Resume
from undeterred.catalog.store import Store
from undeterred.compare.code import CodeComparison, compare_code
from undeterred.compare.curves import CurveComparison, compare_curves
from undeterred.compare.settings import Difference, compare_conditions, compare_settings
from undeterred.compare.splits import (
    ComparedSplit,
    SplitWarning,
    compare_splits,
    split_warnings,
)
from undeterred.compare.weights import WeightComparison, compare_weights


class TrialComparison(msgspec.Struct, frozen=True):
    """Everything in which two trials differ.

    `conditions` are the seed, the Python, the hardware, and the threads and ranks.

    Those and `packages` are what each trial began with. `resumes` lists either trial's resumes that
    changed its environment, or that differ.
    """

    trial_ids: tuple[int, int]
    hparams: list[Difference]
    config: list[Difference]
    conditions: list[Difference]
    packages: list[Difference]
    code: CodeComparison
    splits: list[ComparedSplit]
    curves: CurveComparison
    weights: WeightComparison | None
    warnings: list[SplitWarning]
    resumes: list[Resume]


def compare_trials(store: Store, one_id: int, other_id: int) -> TrialComparison:
    both = one_id, other_id
    settings = compare_settings(store, both)
    config = list(filter(_is_news, settings.config.different))
    if _is_managed(store, one_id) != _is_managed(store, other_id):
        # A script has hardly any config, so each of the other's defaults would be listed.
        config = [setting for setting in config if len(setting.values) == len(both)]
    return TrialComparison(
        both,
        hparams=settings.hparams.different,
        config=config,
        conditions=compare_conditions(store, both),
        packages=settings.packages.different,
        code=compare_code(store, *both),
        splits=compare_splits(store, both),
        curves=compare_curves(store, *both),
        weights=compare_weights(store, *both),
        warnings=split_warnings(store, both),
        resumes=[r for one in both for r in store.results.resumes(one) if _may_be_a_cause(r)],
    )


def _may_be_a_cause(resume: Resume) -> bool:
    """Changed hyperparameters are left out, as a fork or a continuation asked for them."""
    return resume.verdict == "differs" or any(c.kind != "hparam" for c in resume.changes)


def _is_managed(store: Store, trial_id: int) -> bool:
    return store.catalog.experiment(store.catalog.trial(trial_id).experiment_id).managed


def _is_news(setting: Difference) -> bool:
    """The space of the hyperparameters would only repeat them, and null is as good as absent."""
    is_set = any(value is not None for value in setting.values.values())
    return is_set and not setting.name.startswith("hyperparameters")

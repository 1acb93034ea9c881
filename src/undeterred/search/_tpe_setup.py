"""What can be said about TPE without paying for Optuna's import."""

import importlib.util

from undeterred import config
from undeterred.errors import InvalidExperimentException

STARTUP_TRIALS = 10
"""Trials are drawn at random until this many have ended."""


def uses_tpe(settings: config.Searcher) -> bool:
    return getattr(settings, "sampler", None) == "tpe"


def require_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise InvalidExperimentException(
            "searcher.sampler: tpe needs Optuna: pip install 'undeterred[optuna]'"
        )

"""What can be said about TPE without paying for Optuna's import."""

from undeterred import config
from undeterred.system.extras import require

STARTUP_TRIALS = 10
"""Trials are drawn at random until this many have ended."""


def uses_tpe(settings: config.Searcher) -> bool:
    return getattr(settings, "sampler", None) == "tpe"


def require_optuna() -> None:
    require("optuna", "searcher.sampler: tpe")

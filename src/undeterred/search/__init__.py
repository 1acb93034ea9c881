"""Choose trials' hyperparameters. Everything here is a pure function of the experiment's seed."""

from undeterred.search._sampling import sample, trial_seed

__all__ = ["sample", "trial_seed"]

"""The seeds that all of an experiment's trials share, and that their descendants inherit."""

import os
import random

import msgspec

from undeterred.catalog.rows import ExperimentRow
from undeterred.config import ExperimentConfig

KEY = "seeds"  # In its provenance.
HASH_VARIABLE = "PYTHONHASHSEED"


class Seeds(msgspec.Struct, frozen=True, omit_defaults=True):
    """The seeds that an experiment's trials share.

    `hash` is the trials' PYTHONHASHSEED, and `split` decides the splits that they draw.

    An experiment that was stored without a `split` has none, and each of its trials draws from its
    own seed. A warm start from such a trial has that seed as `build`, so as to draw the same.
    """

    hash: int
    split: int | None = None
    build: int | None = None

    @classmethod
    def derived(cls, experiment_seed: int) -> "Seeds":
        draws = random.Random(f"{experiment_seed}/shared")
        return cls(draws.getrandbits(32), draws.getrandbits(31))


def of(experiment: ExperimentRow) -> Seeds:
    """The seeds of an experiment that was started from a config."""
    if stored := (experiment.provenance or {}).get(KEY):
        seeds = msgspec.convert(stored, Seeds)
    else:  # Its trials have had whatever the shell set.
        derived = Seeds.derived(experiment.config["reproducibility"]["experiment_seed"])
        seeds = with_hash(Seeds(derived.hash), os.environ.get(HASH_VARIABLE, ""))
    environment = ExperimentConfig.model_validate(experiment.config).environment
    configured = environment.variables("cpu") | environment.variables("cuda")
    return with_hash(seeds, configured.get(HASH_VARIABLE, ""))


def with_hash(seeds: Seeds, text: str) -> Seeds:
    """Take the user's value of PYTHONHASHSEED, if it is a number that Python accepts."""
    is_fixed = text.isdecimal() and int(text) < 2**32
    return msgspec.structs.replace(seeds, hash=int(text)) if is_fixed else seeds

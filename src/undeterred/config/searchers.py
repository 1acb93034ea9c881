"""The settings of each searcher, and how a validation is read under them."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, Field, JsonValue

from undeterred.config.length import Length, TrainingLength, read_training_length
from undeterred.config.problems import Problem, as_error
from undeterred.config.section import (
    Count,
    Flag,
    Ignored,
    PositiveCount,
    Section,
    Text,
    read_variant,
)

_REFUSED = {
    "sync_halving": "use async_halving, which stops trials without waiting for a full rung",
    "adaptive": "use adaptive_asha, with max_trials in place of budget",
    "adaptive_simple": "use adaptive_asha, which takes the same max_trials",
    "pbt": "use adaptive_asha, or random with source_trial_id to start from a trial's weights",
}
_CLASS_IS_REQUIRED = (
    "is required: name a subclass of undeterred.search.Searcher as module:Class "
    "(Determined's SearchRunner and SearchMethod are not supported)"
)
_CLASS_PATH = r"^[^\s:]+:[^\s:]+$"


class _Searcher(Section):
    retired_keys: ClassVar[Mapping[str, str]] = {
        "max_steps": "write max_length: {batches: n}, where a step was 100 batches by default"
    }

    name: str
    metric: Text = Field(description="The validation metric that ranks trials and checkpoints.")
    smaller_is_better: Flag = Field(True, description="Whether to minimise the metric.")
    max_length: TrainingLength = Field(
        None, description="How long each trial trains. A bare number suits Core API code only."
    )
    source_trial_id: PositiveCount | None = Field(
        None, description="Start each trial from this trial's latest checkpoint."
    )
    source_checkpoint_uuid: str | None = Field(
        None, description="Start each trial from this checkpoint."
    )


class _ManyTrials(_Searcher):
    max_concurrent_trials: Count = Field(
        16, description="The most trials that run at once. 0 is unlimited, or automatic for ASHA."
    )


class _Sampling(_ManyTrials):
    max_trials: PositiveCount = Field(description="How many trials to run.")
    sampler: Literal["random", "tpe"] = Field(
        "random", description="Draw hyperparameters independently, or learn from earlier trials."
    )


class _Halving(_Sampling):
    time_metric: Text = Field(description="The validation metric that measures progress.")
    max_time: PositiveCount = Field(description="The value of time_metric at which a trial ends.")
    divisor: float = Field(4.0, gt=1, description="One trial in this many passes each rung.")
    stop_once: Annotated[Flag | None, Ignored.OBSOLETE] = None

    @classmethod
    def _upgraded(cls, written: dict[str, Any]) -> dict[str, Any]:
        if "max_length" not in written or "time_metric" in written or "max_time" in written:
            return written
        try:
            length = read_training_length(written["max_length"])
        except ValueError:
            length = 1  # The field reports its own mistake, and these two keys need not add to it.
        if isinstance(length, Length):
            return {**written, "time_metric": length.unit, "max_time": length.value}
        return {**written, "time_metric": "batches", "max_time": length}


class SingleSearcher(_Searcher):
    """One trial. Ranges are sampled once."""

    name: Literal["single"] = "single"


class RandomSearcher(_Sampling):
    """Trials with independently sampled hyperparameters."""

    name: Literal["random"] = "random"


class GridSearcher(_ManyTrials):
    """One trial for each combination of hyperparameters."""

    name: Literal["grid"] = "grid"


class AsyncHalvingSearcher(_Halving):
    """Sampled trials, of which the worst are stopped at each rung."""

    name: Literal["async_halving"] = "async_halving"
    num_rungs: PositiveCount = Field(description="How many times trials are compared.")


class AdaptiveAshaSearcher(_Halving):
    """Several halving searches, from eager to patient."""

    name: Literal["adaptive_asha"] = "adaptive_asha"
    mode: Literal["aggressive", "standard", "conservative"] = Field(
        "standard", description="How eagerly trials are stopped."
    )
    max_rungs: PositiveCount = Field(5, description="The most rungs in any bracket.")
    bracket_rungs: list[PositiveCount] = Field(
        [], description="Each bracket's number of rungs, in place of mode and max_rungs."
    )


def _check_class_path(written: str) -> str:
    if not re.fullmatch(_CLASS_PATH, written):
        raise ValueError("must be written as module:Class")
    return written


class CustomSearcher(_ManyTrials):
    """Trials created and stopped by a class of your own."""

    name: Literal["custom"] = "custom"
    class_path: Annotated[str, AfterValidator(_check_class_path)] = Field(
        alias="class",
        description="A subclass of undeterred.search.Searcher, as module:Class.",
        json_schema_extra={"pattern": _CLASS_PATH},
    )
    args: dict[str, JsonValue] = Field({}, description="Any values, handed to the class.")


Searcher = (
    SingleSearcher
    | RandomSearcher
    | GridSearcher
    | AsyncHalvingSearcher
    | AdaptiveAshaSearcher
    | CustomSearcher
)
Halving = AsyncHalvingSearcher | AdaptiveAshaSearcher

# The loss of a validation that lacks the metric.
WORST = math.inf


def read_searcher(written: Any) -> Section:
    if isinstance(written, dict) and written.get("name") == "custom" and not written.get("class"):
        raise as_error([Problem(("class",), _CLASS_IS_REQUIRED)])
    return read_variant(written, "name", get_args(Searcher), _REFUSED)


def loss_of(settings: Searcher, metrics: Mapping[str, Any]) -> float:
    """Return a validation's metric, signed so that smaller is better, or else `WORST`."""
    value = _finite(metrics.get(settings.metric))
    if value is None:
        return WORST
    return value if settings.smaller_is_better else -value


def time_of(settings: Halving, step: int, metrics: Mapping[str, Any]) -> int | None:
    """Return a validation's `time_metric`, or None. Its step can stand for `batches`."""
    time = _finite(metrics.get(settings.time_metric))
    if time is None:
        return step if settings.time_metric == "batches" else None
    return int(time)


def _finite(value: object) -> float | None:
    if not isinstance(value, Real):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None

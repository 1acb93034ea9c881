"""The small sections of a config."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from undeterred.config.problems import Problem
from undeterred.config.section import WHOLE, Count, Flag, Ignored, PositiveCount, Section, either


class Resources(Section):
    """The slots that an experiment uses. A slot is a GPU, or a CPU core where there is none."""

    slots_per_trial: Annotated[
        Count | Annotated[float, Field(gt=0, lt=1)],
        either("a whole number from 0 up, or a fraction between 0 and 1"),
    ] = Field(1, description="Slots that each trial trains on. With 0.25, four trials share one.")
    max_slots: PositiveCount | None = Field(None, description="The most slots in use at once.")
    weight: float = Field(1.0, gt=0, description="This experiment's share beside others.")
    priority: Annotated[int, Field(ge=1, le=99), WHOLE] | None = Field(
        None, description="From 1 (first) to 99 (last)."
    )
    is_single_node: Flag | None = Field(None, description="Keep a trial's slots on one machine.")
    resource_pool: str = Field("", description="The Slurm partition to run in.")
    devices: Annotated[list[JsonValue], Ignored.CONTAINER] = Field([])
    shm_size: Annotated[
        int | str | None, either("a number of bytes, or a size such as 4g"), Ignored.CONTAINER
    ] = None
    agent_label: Annotated[str | None, Ignored.CONTAINER] = None
    native_parallel: Annotated[Flag, Ignored.CONTAINER] = False
    slots: Annotated[Count | None, Ignored.CONTAINER] = None

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        needed, most = written.get("slots_per_trial"), written.get("max_slots")
        if isinstance(needed, int) and isinstance(most, int) and needed > most > 0:
            yield Problem((), f"has max_slots ({most}) below slots_per_trial ({needed})")


class Optimizations(Section):
    """How gradients and training metrics are combined."""

    aggregation_frequency: PositiveCount = Field(
        1, description="Batches whose gradients add up to one optimizer step."
    )
    average_aggregated_gradients: Flag = Field(
        True, description="Divide the added gradients by aggregation_frequency."
    )
    average_training_metrics: Flag = Field(
        True, description="Average training metrics over a trial's slots."
    )
    precision: Literal["fp32", "bf16", "fp16"] = Field(
        "fp32", description="The precision of wrapped models' forward passes."
    )
    compile: Flag = Field(False, description="Apply torch.compile to wrapped models.")
    mixed_precision: Literal["O0", "O1", "O2", "O3"] = Field(
        "O0", description="Apex's optimization level. Any but O0 means precision: fp16."
    )
    gradient_compression: Annotated[Flag, Ignored.HOROVOD] = False
    auto_tune_tensor_fusion: Annotated[Flag, Ignored.HOROVOD] = False
    tensor_fusion_cycle_time: Annotated[Count, Ignored.HOROVOD] = 1
    tensor_fusion_threshold: Annotated[Count, Ignored.HOROVOD] = 64
    grad_updates_size_file: Annotated[str | None, Ignored.HOROVOD] = None

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        if written.get("precision") == "bf16" and written.get("mixed_precision", "O0") != "O0":
            yield Problem(("mixed_precision",), "means fp16, so it cannot go with precision: bf16")


class Reproducibility(Section):
    """What makes a rerun draw the same random numbers."""

    experiment_seed: Annotated[int, Field(ge=0, le=2**32 - 1), WHOLE] | None = Field(
        None, description="Decides the sampled hyperparameters and each trial's seed."
    )


class Profiling(Section):
    """Measurements of the machine and the loop."""

    enabled: Flag = Field(False, description="Whether to profile.")
    begin_on_batch: Count = Field(0, description="The first batch to profile.")
    end_after_batch: Count | None = Field(None, description="The last batch to profile.")
    sync_timings: Flag = Field(True, description="Wait for the GPU before each timing.")

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        first, last = written.get("begin_on_batch"), written.get("end_after_batch")
        if isinstance(first, int) and isinstance(last, int) and first > last:
            yield Problem((), f"has end_after_batch ({last}) before begin_on_batch ({first})")


class RetentionPolicy(Section):
    """How long logs are kept."""

    log_retention_days: Annotated[int, Field(ge=-1), WHOLE] | None = Field(
        None, description="Days to keep a finished trial's logs. -1 is forever."
    )


_Action = Literal["cancel_retries", "exclude_node"]


class OlderAction(Section):
    """The older way to write an action."""

    type: _Action = Field(description="The action.")


def _read_action(written: Any) -> Any:
    return OlderAction.model_validate(written).type if isinstance(written, dict) else written


def _check_pattern(written: str) -> str:
    try:
        re.compile(written)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a valid regular expression: {error}") from None
    return written


class LogPolicy(Section):
    """What to do when a trial's log matches a pattern."""

    name: str | None = Field(None, description="A label for matches.")
    pattern: Annotated[str, AfterValidator(_check_pattern)] | None = Field(
        None, description="A regular expression, sought in each line."
    )
    action: Annotated[
        _Action | None, BeforeValidator(_read_action, json_schema_input_type=_Action | OlderAction)
    ] = Field(None, description="What a match sets off.")

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        if "action" in written and "pattern" not in written:
            yield Problem(("pattern",), "is required with an action")

"""What an experiment would do, and what it came to."""

import sys
from typing import Any

from undeterred import client
from undeterred.cli import _output
from undeterred.config import ExperimentConfig
from undeterred.errors import NotFoundException
from undeterred.store.rows import State, TrialRow
from undeterred.store.store import Store


def print_plan(config: ExperimentConfig) -> None:
    resolved = config.resolved()
    searcher = resolved["searcher"]
    direction = "lowest" if config.searcher.smaller_is_better else "highest"
    _output.print_fields(
        {
            "Entrypoint": config.entrypoint,
            "Searcher": f"{searcher['name']}, for the {direction} {searcher['metric']}",
            "Length": _length(searcher["max_length"]),
            "Validation": _period(resolved["min_validation_period"]),
            "Checkpoints": _period(resolved["min_checkpoint_period"]),
            "Slots a trial": config.resources.slots_per_trial,
        }
    )


def print_results(store: Store, experiment_id: int) -> None:
    experiment = store.catalog.experiment(experiment_id)
    trials = store.catalog.trials(experiment_id)
    failed = [trial for trial in trials if trial.state is State.ERROR]
    for trial in failed[:1]:
        error = store.attempts.of_trial(trial.id)[-1].error or ""
        print(
            f"\nTrial {trial.id} failed:\n{_output.printable(error)}", file=sys.stderr, flush=True
        )
    print()
    if experiment.state is State.PAUSED:
        print(
            f"Experiment {experiment_id} is paused. To carry on: undeterred resume {experiment_id}"
        )
        return
    ending = {State.COMPLETED: "completed", State.CANCELED: "was canceled", State.ERROR: "failed"}
    _output.print_heading(f"Experiment {experiment_id} {ending[experiment.state]}.")
    for trial in trials:
        _print_trial(store, trial)


def _print_trial(store: Store, trial: TrialRow) -> None:
    fields: dict[str, Any] = {"Trial": trial.id, "Steps": trial.steps_completed}
    metrics = trial.latest_validation or {}
    try:
        checkpoint = store.checkpoints.get(client.get_trial(trial.id).top_checkpoint().uuid)
    except NotFoundException:
        pass
    else:
        metrics = checkpoint.validation or metrics
        label = "Best checkpoint" if checkpoint.validation else "Checkpoint"
        fields[label] = f"{store.home.locate(checkpoint.location)} (step {checkpoint.step})"
    if splits := store.results.splits(trial.id):
        sizes = ", ".join(f"{name} {len(split.ids):,}" for name, split in splits.items())
        fields["Splits"] = f"{sizes}: undeterred trial splits {trial.id}"
    fields["Log"] = f"undeterred trial logs {trial.id}"
    _output.print_fields(fields)
    if metrics:
        print()
        _output.print_table(["Validation", "Value"], metrics.items())


def _length(length: Any) -> str | None:
    if not isinstance(length, dict):
        return None if length is None else str(length)
    ((unit, count),) = length.items()
    return f"{count:,} {unit}"


def _period(period: dict[str, int]) -> str:
    return f"every {_length(period)}" if any(period.values()) else "at the end"

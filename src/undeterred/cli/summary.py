"""What an experiment would do, and what it came to."""

import sys
from collections.abc import Sequence
from typing import Any

from undeterred import client, search
from undeterred.catalog.entities.ranking import rank_trials
from undeterred.catalog.hparam_index import leaves
from undeterred.catalog.results.folders import CheckpointFolder
from undeterred.catalog.rows import ExperimentRow, State, TrialRow
from undeterred.catalog.runs.reproductions import reproduction_in
from undeterred.cli import output
from undeterred.cli.resumes import print_resumes
from undeterred.compare.splits import LEADERS_CHECKED
from undeterred.config import ExperimentConfig
from undeterred.errors import InvalidExperimentException, NotFoundException
from undeterred.launch.entrypoint import Entrypoint
from undeterred.service.operations import Service

_RANKED_SHOWN = 20
_SINGULAR = {"batches": "batch", "epochs": "epoch", "records": "record"}
_CHECKPOINTS_BY_POLICY = {
    "best": ", and after each best validation",
    "all": ", and after each validation",
    "none": "",
}


def print_plan(config: ExperimentConfig) -> None:
    resolved, preview = config.resolved(), search.preview(config)
    searcher = resolved["searcher"]
    direction = "lowest" if config.searcher.smaller_is_better else "highest"
    output.print_fields(
        {
            "Entrypoint": config.entrypoint,
            "Searcher": f"{searcher['name']}, for the {direction} {searcher['metric']}",
            "Length": _length(searcher["max_length"]),
            **(_cadences(resolved) if _runs_a_class(config) else {}),
            "Slots a trial": config.resources.slots_per_trial,
            "Trials": "as the searcher decides" if preview.trials is None else preview.trials,
        }
    )
    if preview.rows:
        print()
        output.print_table(["Trials", f"End at ({preview.unit})"], preview.rows)


def print_errors(service: Service, experiment_id: int) -> None:
    for trial in service.catalog.trials(experiment_id, [State.ERROR])[:1]:
        error = service.attempts.of_trial(trial.id)[-1].error or ""
        print(f"\nTrial {trial.id} failed:\n{output.printable(error)}", file=sys.stderr, flush=True)
    if cause := service.catalog.experiment(experiment_id).error:
        print(f"\n{output.printable(cause)}", file=sys.stderr, flush=True)


def print_results(service: Service, experiment_id: int) -> None:
    experiment = service.catalog.experiment(experiment_id)
    trials = service.catalog.trials(experiment_id)
    print_errors(service, experiment_id)
    print()
    if resumes := service.results.resumes_in(experiment_id):
        print_resumes(resumes)
        print()
    if experiment.state is State.PAUSED:
        print(
            f"Experiment {experiment_id} is paused. To carry on: undeterred resume {experiment_id}"
        )
        return
    if not experiment.state.is_final:  # Someone else has resumed it already.
        print(f"Experiment {experiment_id} is running again.")
        return
    ending = {State.COMPLETED: "completed", State.CANCELED: "was canceled", State.ERROR: "failed"}
    output.print_heading(f"Experiment {experiment_id} {ending[experiment.state]}.")
    ranked = rank_trials(trials, smaller_is_better=experiment.smaller_is_better)
    if len(ranked) > 1:
        _print_ranking(experiment, ranked)
    for trial in ranked[:1]:
        _print_trial(service, trial)
    warn_of_splits(service, [trial.id for trial in ranked if trial.best_validation is not None])
    if mark := reproduction_in(experiment):
        print(f"\nTo see if it matched: undeterred trial diff {mark.trial_id} {trials[0].id}")


def warn_of_splits(service: Service, ranked_ids: Sequence[int]) -> None:
    """Warn if the leaders of a ranking were not all scored on the same unseen samples."""
    if len(ranked_ids) > 1:
        sys.stdout.flush()
        for warning in service.comparisons.split_warnings([*ranked_ids[:LEADERS_CHECKED]]):
            output.warn(warning.text)


def state_of(trial: TrialRow) -> str:
    is_stopped = trial.state is State.COMPLETED and trial.stop_step is not None
    state = "stopped" if is_stopped and trial.progress < 1 else trial.state.value.lower()
    return output.cell(f"{state}: {trial.status}" if trial.status else state)


def _print_ranking(experiment: ExperimentRow, ranked: list[TrialRow]) -> None:
    hparams = [dict(leaves(trial.hparams)) for trial in ranked]
    searched = [
        name for name, first in hparams[0].items() if any(h.get(name) != first for h in hparams)
    ]
    rows = (
        [
            trial.id,
            state_of(trial),
            trial.steps_completed,
            trial.best_validation,
            *map(own.get, searched),
        ]
        for trial, own in zip(ranked[:_RANKED_SHOWN], hparams, strict=False)
    )
    output.print_table(["Trial", "State", "Steps", f"Best {experiment.metric}", *searched], rows)
    if len(ranked) > _RANKED_SHOWN:
        print(f"All {len(ranked)} trials: undeterred experiment list-trials {experiment.id}")
    print()


def _print_trial(service: Service, trial: TrialRow) -> None:
    fields: dict[str, Any] = {"Trial": trial.id, "Steps": trial.steps_completed}
    metrics = trial.latest_validation or {}
    try:
        checkpoint = service.checkpoints.get(client.get_trial(trial.id).top_checkpoint().uuid)
    except NotFoundException:
        pass
    else:
        metrics = checkpoint.validation or metrics
        label = "Best checkpoint" if checkpoint.validation else "Checkpoint"
        folder = service.files.locate(CheckpointFolder(checkpoint.uuid))
        fields[label] = f"{folder} (step {checkpoint.step})"
    if splits := service.results.splits(trial.id):
        sizes = ", ".join(f"{name} {len(split.ids):,}" for name, split in splits.items())
        fields["Splits"] = f"{sizes}: undeterred trial splits {trial.id}"
    fields["Log"] = f"undeterred trial logs {trial.id}"
    output.print_fields(fields)
    if metrics:
        print()
        output.print_table(["Validation", "Value"], metrics.items())


def _runs_a_class(config: ExperimentConfig) -> bool:
    """A script validates and saves when it likes."""
    try:
        return bool(config.entrypoint and Entrypoint.parse(config.entrypoint).trial_class)
    except InvalidExperimentException:
        return False


def _cadences(resolved: dict[str, Any]) -> dict[str, str]:
    unasked = "at each rung" if "time_metric" in resolved["searcher"] else "at the end"
    saving = _period(resolved["min_checkpoint_period"]) or "at the end"
    return {
        "Validation": _period(resolved["min_validation_period"]) or unasked,
        "Checkpoints": saving + _CHECKPOINTS_BY_POLICY[resolved["checkpoint_policy"]],
    }


def _length(length: Any) -> str | None:
    if not isinstance(length, dict):
        return None if length is None else str(length)
    ((unit, count),) = length.items()
    return f"1 {_SINGULAR[unit]}" if count == 1 else f"{count:,} {unit}"


def _period(period: dict[str, Any]) -> str | None:
    ((unit, amount),) = period.items()
    if isinstance(amount, list):
        return f"after {unit} {', '.join(map(_points, amount))}"
    return f"every {_length(period)}".replace("every 1 ", "every ") if amount else None


def _points(item: int | dict[str, Any]) -> str:
    if isinstance(item, int):
        return str(item)
    until = "on" if item["end"] is None else f"until {item['end']}"
    return f"every {item['step']} from {item['start']} {until}"

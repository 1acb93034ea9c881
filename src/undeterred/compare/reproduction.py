"""Whether a reproduction matched its original."""

from collections.abc import Iterator

import msgspec

from undeterred.catalog.rows import State, TrialRow
from undeterred.catalog.runs import forking
from undeterred.catalog.runs.reproductions import Reproduction, reproduction_in
from undeterred.catalog.store import Store
from undeterred.compare.curves import CurveComparison, Point, first_of
from undeterred.compare.trials import TrialComparison, compare_trials
from undeterred.errors import UndeterredError


class ReproductionResult(msgspec.Struct, frozen=True):
    """Whether a reproduction matched its original.

    `problems` says why it is no match. `resumed_at` holds the original's restarts and pauses.

    What a fork has up to `forked_at` was copied, and not run again.
    """

    matched: bool
    original_id: int
    trial_id: int
    experiment_id: int
    problems: list[str]
    first_difference: Point | None
    resumed_at: list[int]
    forked_at: int | None
    comparison: TrialComparison


def judge(store: Store, experiment_id: int) -> ReproductionResult:
    experiment = store.catalog.experiment(experiment_id)
    mark = reproduction_in(experiment)
    if mark is None or (original := store.catalog.trial(mark.trial_id)).uuid != mark.trial_uuid:
        raise UndeterredError(f"Experiment {experiment_id} reproduces no trial of this store.")
    (trial,) = store.catalog.trials(experiment_id)
    comparison = compare_trials(store, original.id, trial.id)
    first = first_of(_differences(comparison.curves, original, trial, mark))
    problems = list(_problems(trial, comparison, first))
    if mark.stop_after and not problems and not _has_reported(store, trial, *mark.stop_after):
        problems.append(f"Trial {trial.id} ended before step {mark.stop_after[1]}.")
    forked_at = (experiment.provenance or {}).get(forking.KEY, {}).get("step")
    resumed = {attempt.resumed_step for attempt in store.attempts.of_trial(original.id)}
    return ReproductionResult(
        not problems,
        original.id,
        trial.id,
        experiment_id,
        problems,
        first,
        sorted(step for step in resumed if step and step != forked_at),
        forked_at,
        comparison,
    )


def _differences(
    curves: CurveComparison, original: TrialRow, trial: TrialRow, mark: Reproduction
) -> Iterator[Point]:
    if curves.parting:
        yield curves.parting
    if trial.state is not State.COMPLETED:  # That it lacks points is then no news.
        return
    if mark.stop_after is None or original.state is State.COMPLETED:
        yield from curves.unshared.values()
    else:
        # The original was cut off somewhere past its last report, and this one just at it.
        yield from (point for point in curves.unshared.values() if point.step < mark.stop_after[1])


def _problems(trial: TrialRow, comparison: TrialComparison, first: Point | None) -> Iterator[str]:
    weights = comparison.weights
    if trial.state is not State.COMPLETED:
        yield f"Trial {trial.id} did not complete: its state is {trial.state.value}."
    if first:
        values = (f"{first.values.get(i, 'no value')} in trial {i}" for i in comparison.trial_ids)
        yield (
            f"The first difference is at step {first.step}, in {first.group}.{first.name}: "
            f"{', and '.join(values)}."
        )
    if weights and weights.different:
        yield f"The checkpoints at step {weights.step} differ in {', '.join(weights.different)}."
    if not weights and not comparison.curves.points:
        yield "Nothing could be compared: they have no point or checkpoint in common."


def _has_reported(store: Store, trial: TrialRow, group: str, step: int) -> bool:
    return any(report.step >= step for report in store.results.reports(trial.id, group))

"""The `trial diff`, `trial reproduce` and `trial fork` commands."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from undeterred.cli import output, running
from undeterred.cli.options import Json, TrialId

if TYPE_CHECKING:
    from undeterred.compare.code import CodeComparison
    from undeterred.compare.reproduction import ReproductionResult
    from undeterred.compare.settings import Difference
    from undeterred.compare.trials import TrialComparison

app = typer.Typer()


@app.command()
def diff(
    one: Annotated[int, typer.Argument(metavar="A", help="A trial's id.")],
    other: Annotated[int, typer.Argument(metavar="B", help="Another's.")],
    as_json: Json = False,
) -> None:
    """Show how two trials differ, and the step at which their curves part."""
    from undeterred import client

    comparison = client.get_trial(one).diff(other)
    for warning in comparison.warnings:
        output.warn(warning.text)
    if as_json:
        output.print_json(msgspec.to_builtins(comparison))
        return
    if not _print_causes(comparison):
        print("What was recorded of their settings, code, packages, hardware and splits is alike.")
    if comparison.code.files is None:
        print("Their files cannot be compared, as the code was not stored for both.")
    _print_curves(comparison)
    _print_weights(comparison)
    _print_left_out(comparison)


@app.command()
def reproduce(trial_id: TrialId, as_json: Json = False) -> None:
    """Run a trial again, and say whether it matched bit for bit. Exits 0 only if it did."""
    from undeterred.catalog.rows import State
    from undeterred.cli import summary
    from undeterred.service.access import connect
    from undeterred.system.home import Home

    home = Home.from_environment()
    with connect(home) as service:
        experiment_id = service.control.reproduce(trial_id)
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            print(f"Created experiment {experiment_id}, to reproduce trial {trial_id}", flush=True)
            running.watch(home, service, experiment_id)
            while service.control.advance_reproduction(experiment_id):
                print(f"Continuing, as trial {trial_id} was continued here.", flush=True)
                running.watch(home, service, experiment_id)
            is_paused = service.catalog.experiment(experiment_id).state is State.PAUSED
            (summary.print_results if is_paused else summary.print_errors)(service, experiment_id)
        verdict = service.comparisons.verdict(experiment_id)
    if as_json:
        output.print_json(msgspec.to_builtins(verdict))
    elif not is_paused:
        _print_verdict(verdict)
    if not verdict.matched:
        raise typer.Exit(1)


def _print_verdict(verdict: "ReproductionResult") -> None:
    comparison, original = verdict.comparison, f"trial {verdict.original_id}"
    outcome = f"matches {original} bit for bit" if verdict.matched else f"does not match {original}"
    print()
    output.print_heading(f"Trial {verdict.trial_id} {outcome}.")
    for problem in verdict.problems:
        output.say(problem)
    if verdict.matched:
        print(f"The curves are the same: {_compared(comparison)}.")
    if verdict.forked_at is not None:
        print(f"As it is a fork, only the steps after {verdict.forked_at} were run again.")
    weights_differ = comparison.weights and comparison.weights.different
    if not weights_differ:
        _print_weights(comparison)
    _print_left_out(comparison)
    has_changed = _print_causes(comparison, first_line="\nWhat changed:")
    if has_changed or not (verdict.first_difference or weights_differ):
        return
    print(
        "Nothing changed in the packages, Python, hardware, threads or ranks. Look for data that "
        "has changed, randomness that the trial's seed does not set, or nondeterministic kernels."
    )
    if verdict.resumed_at:
        steps = ", ".join(map(str, verdict.resumed_at))
        print(f"Its checkpoints may lack some state, too: {original} resumed at step {steps}.")


def _print_causes(comparison: "TrialComparison", first_line: str | None = None) -> bool:
    """Print what differs between the trials' set-ups, and return whether anything does."""
    ids, code = comparison.trial_ids, comparison.code
    rows = [
        [prefix + difference.name, *(_shown(difference, trial_id) for trial_id in ids)]
        for prefix, differences in (
            ("hparams.", comparison.hparams),
            ("config.", comparison.config),
            ("", comparison.conditions),
            ("packages.", comparison.packages),
        )
        for difference in differences
    ]
    if code.old.commit != code.new.commit:
        rows.append(["commit", code.old.commit or "-", code.new.commit or "-"])
    rows += _split_rows(comparison)
    changes = [*_code_changes(code), *map(str, comparison.resumes)]
    if first_line and (rows or changes):
        print(first_line)
    if rows:
        output.print_table(["Differs", *(f"Trial {trial_id}" for trial_id in ids)], rows)
        print()
    for change in changes:
        output.say(change)
    return bool(rows or changes)


def _shown(difference: "Difference", trial_id: int) -> str:
    """In full, since two numbers may differ only in their last digit."""
    if trial_id not in difference.values:
        return "-"
    value = difference.values[trial_id]
    return value if isinstance(value, str) else output.to_json(value)


def _split_rows(comparison: "TrialComparison") -> list[list[Any]]:
    rows = []
    for name in dict.fromkeys(split.name for split in comparison.splits):
        own = {split.trial_id: split for split in comparison.splits if split.name == name}
        one, other = (own.get(trial_id) for trial_id in comparison.trial_ids)
        cells = [f"{s.size:,} of {s.dataset or 'its samples'}" if s else "-" for s in (one, other)]
        if one and other:
            if one.size == other.size == other.shared:
                continue
            cells[1] += (
                ", another dataset" if other.shared is None else f", {other.shared:,} shared"
            )
        rows.append([f"splits.{name}", *cells])
    return rows


def _code_changes(code: "CodeComparison") -> list[str]:
    if code.files is None and code.old.uncommitted != code.new.uncommitted:
        return ["Their uncommitted changes differ: see undeterred trial provenance ID --diff\n"]
    return [
        file.diff or f"{file.path} was {file.change}, and cannot be shown.\n"
        for file in code.files or ()
    ]


def _print_curves(comparison: "TrialComparison") -> None:
    curves = comparison.curves
    if point := curves.parting:
        values = (f"{value} in trial {trial_id}" for trial_id, value in point.values.items())
        output.say(
            f"The curves part at step {point.step}, in {point.group}.{point.name}: "
            f"{', and '.join(values)}."
        )
    elif not curves.points:
        print("Their curves have no point in common.")
    else:
        where = " wherever both have a point" if curves.unshared else ""
        print(f"The curves are the same{where}: {_compared(comparison)}.")
        for trial_id, point in curves.unshared.items():
            output.say(
                f"The first point that only trial {trial_id} has is at step {point.step}, "
                f"in {point.group}.{point.name}."
            )


def _compared(comparison: "TrialComparison") -> str:
    curves = comparison.curves
    return f"{output.counted(curves.points, 'point')} of {curves.series:,} series"


def _print_weights(comparison: "TrialComparison") -> None:
    if (weights := comparison.weights) is None:
        print("No weights were compared: that takes a checkpoint of each at the same step.")
    else:
        verb = "differ" if weights.different else "are the same"
        files = ", ".join(weights.different or weights.files)
        output.say(f"The weights at step {weights.step} {verb}: {files}.")


def _print_left_out(comparison: "TrialComparison") -> None:
    if timings := comparison.curves.timings:
        output.say(f"Left out, as timings: {', '.join(timings)}.")
    if comparison.weights and (files := comparison.weights.left_out):
        output.say(f"Left out, as not weights: {', '.join(files)}.")


@app.command()
def fork(
    trial_id: TrialId,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The checkpoint's step. Default: the latest.")
    ] = None,
    overrides: running.Overrides = None,
    detach: running.Detach = False,
) -> None:
    """Branch from a checkpoint with changed settings, keeping the curve up to there."""
    from undeterred import client
    from undeterred.system.home import Home

    forked = client.get_trial(trial_id).fork(step, overrides or (), activate=False)
    print(
        f"Created experiment {forked.experiment_id}, whose trial {forked.id} goes on from "
        f"step {forked.provenance['fork']['step']} of trial {trial_id}",
        flush=True,
    )
    running.start(Home.from_environment(), forked.experiment_id, detach)

"""The `trial` commands."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from undeterred.cli import listings, logs, output, provenance, resumes
from undeterred.cli.checkpoints import report_download
from undeterred.cli.listings import Format, Listing
from undeterred.cli.options import (
    Csv,
    Json,
    Metrics,
    OutputDir,
    Quiet,
    SmallerIsBetter,
    SortBy,
    TrialId,
    connect,
    to_bool,
)
from undeterred.errors import UndeterredError

if TYPE_CHECKING:
    from undeterred.client import Trial

app = typer.Typer(help="Read a trial's results, or kill it. Short form: t.", no_args_is_help=True)

_SERIES_SHOWN = 20
_CopyTo = Annotated[
    Path | None, typer.Option("--output-dir", "-o", help="Copy the files to this folder.")
]
_Globs = Annotated[
    list[str] | None, typer.Option("--glob", help="Copy only these. May be repeated.")
]


def _get(trial_id: int) -> "Trial":
    from undeterred import client

    return client.get_trial(trial_id)


@app.command()
def describe(
    trial_id: TrialId,
    metrics: Metrics = False,
    metrics_summary: Annotated[
        bool, typer.Option("--metrics-summary", help="Include each metric's range and mean.")
    ] = False,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Show a trial's state, hyperparameters, latest results, checkpoints and resumes."""
    form = Format.chosen(as_json, as_csv)
    trial = _get(trial_id)
    fork = trial.provenance.get("fork")
    with connect() as service:
        own = listings.trials([service.catalog.trial(trial_id)])
        latest = listings.latest_values(service, trial_id)
        experiment = service.catalog.experiment(trial.experiment_id)
        ranked = listings.best_first(experiment, service.checkpoints.of_trial(trial_id))
    parts = {"checkpoints": listings.checkpoints(ranked)}
    if metrics:
        parts["metrics"] = listings.reports(trial.iter_metrics())
    if metrics_summary:
        parts["metrics_summary"] = listings.summaries(trial.summary_metrics)

    if form is Format.JSON:
        nested = {name: part.records for name, part in parts.items()}
        nested["series"] = latest.records
        nested["attempts"] = resumes.attempts(trial, form).records
        nested["resumes"] = msgspec.to_builtins(trial.resumes)
        output.print_json({**own.records[0], "error": trial.error, "fork": fork, **nested})
    elif form is Format.CSV:
        listings.show_all([own, *parts.values()], form)
    else:
        listings.show_fields({**own.records[0], "forked_from": provenance.lineage(fork)})
        _show_latest(latest)
        for part in (part for part in parts.values() if part.records):
            print()
            part.show(form)
        if trial.resumes:
            print()
            resumes.attempts(trial, form).show(form)
            print()
            resumes.print_resumes(trial.resumes, in_full=True)
        if trial.error:
            print(f"\n{output.printable(trial.error)}")


def _show_latest(latest: Listing) -> None:
    if latest.records:
        print()
        Listing(latest.columns, latest.records[:_SERIES_SHOWN]).show(Format.TABLE)
    if (more := len(latest.records) - _SERIES_SHOWN) > 0:
        print(f"... and {more:,} more, which --metrics-summary shows.")


@app.command()
def kill(trial_id: TrialId) -> None:
    """End a trial at once. The rest of its search goes on."""
    trial = _get(trial_id)
    trial.kill()
    print(f"Trial {trial_id} is {trial.state.name}.")


app.command(help="Print a trial's log.")(logs.command(_get))


@app.command()
def splits(trial_id: TrialId, as_json: Json = False, as_csv: Csv = False) -> None:
    """Show how a trial's data was split. JSON and CSV give the samples' ids."""
    form = Format.chosen(as_json, as_csv)
    with connect() as service:
        recorded = service.results.splits(service.catalog.trial(trial_id).id)
    if form is Format.JSON:
        print(output.to_json({name: split.ids for name, split in recorded.items()}))
    elif form is Format.CSV:
        samples = [{"split": name, "id": i} for name, split in recorded.items() for i in split.ids]
        Listing(["split", "id"], samples).show(form)
    elif not recorded:
        print(f"Trial {trial_id} has no recorded splits.")
    else:
        sizes = [(name, len(s.ids), s.dataset, s.dataset_length) for name, s in recorded.items()]
        output.print_table(["Split", "Samples", "Dataset", "Dataset Length"], sizes)
        for one, other in itertools.combinations(recorded, 2):
            shared = recorded[one].overlap(recorded[other])
            amount = "unknown, as their datasets differ" if shared is None else shared
            print(output.cell(f"Overlap of {one} and {other}: {amount}"))


@app.command()
def files(
    trial_id: TrialId,
    include_code: Annotated[
        bool, typer.Option("--all", "-a", help="Include the code that it left unchanged.")
    ] = False,
    output_dir: _CopyTo = None,
    globs: _Globs = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List the files that a trial wrote in its working folder, or copy them out."""
    form = Format.chosen(as_json, as_csv)
    _require_target(globs, output_dir)
    trial = _get(trial_id)
    if output_dir is None:
        sizes = trial.list_files(include_code=include_code)
    else:
        sizes = trial.download_files(output_dir, globs or None, include_code=include_code)
    _show_sizes(sizes, form)


@app.command()
def model_dir(
    trial_id: TrialId,
    output_dir: _CopyTo = None,
    globs: _Globs = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List the files in a trial's artifact and summary folders, or copy them out."""
    form = Format.chosen(as_json, as_csv)
    _require_target(globs, output_dir)
    trial = _get(trial_id)
    if output_dir is None:
        sizes = trial.list_model_dir()
    else:
        sizes = trial.download_model_dir(output_dir, globs or None)
    _show_sizes(sizes, form)


def _require_target(globs: list[str] | None, output_dir: Path | None) -> None:
    if globs and output_dir is None:
        raise UndeterredError("--glob goes only with -o.")


def _show_sizes(sizes: dict[str, int], form: Format) -> None:
    Listing(["path", "size"], [{"path": p, "size": size} for p, size in sizes.items()]).show(form)


@app.command()
def attempts(trial_id: TrialId, as_json: Json = False, as_csv: Csv = False) -> None:
    """List each start of a trial, with its outcome, its command and what it had changed."""
    form = Format.chosen(as_json, as_csv)
    resumes.attempts(_get(trial_id), form).show(form)


@app.command()
def packages(
    trial_id: TrialId, attempt: resumes.AttemptNumber = None, as_json: Json = False
) -> None:
    """Print the packages that a trial began with, as pip requirements."""
    trial = _get(trial_id)
    versions = trial.packages if attempt is None else resumes.find_attempt(trial, attempt).packages
    if attempt is None:
        others = [one.number for one in trial.attempts if one.packages not in (None, versions)]
        resumes.warn_of_others(trial, "other packages", others)
    if not versions:
        which = "" if attempt is None else f" for attempt {attempt}"
        raise UndeterredError(f"Trial {trial_id} has no recorded packages{which}.")
    if as_json:
        output.print_json(versions)
    else:
        for name in sorted(versions, key=str.casefold):
            output.say(f"{name}=={versions[name]}")


@app.command()
def download(
    trial_id: TrialId,
    best: Annotated[bool, typer.Option("--best", help="The best checkpoint.")] = False,
    latest: Annotated[bool, typer.Option("--latest", help="The newest checkpoint.")] = False,
    uuid: Annotated[str | None, typer.Option(help="This checkpoint.")] = None,
    output_dir: OutputDir = None,
    sort_by: SortBy = None,
    smaller_is_better: SmallerIsBetter = None,
    quiet: Quiet = False,
) -> None:
    """Copy one of a trial's checkpoints out, by default to checkpoints/UUID."""
    from undeterred.service.arguments import InvalidRequest

    trial = _get(trial_id)
    try:
        chosen = trial.select_checkpoint(latest, best, uuid, sort_by, to_bool(smaller_is_better))
    except InvalidRequest:
        raise UndeterredError(
            "Give exactly one of --best, --latest and --uuid. "
            "--sort-by and --smaller-is-better go only with --best."
        ) from None
    report_download(chosen, chosen.download(output_dir), quiet)

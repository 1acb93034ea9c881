"""The `experiment` commands, and among them those that read one."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import housekeeping, lifecycle, listings, logs, output, provenance
from undeterred.cli.checkpoints import report_download
from undeterred.cli.listings import Format
from undeterred.cli.options import (
    Archived,
    Csv,
    ExperimentId,
    Json,
    Metrics,
    OutputDir,
    Quiet,
    SmallerIsBetter,
    SortBy,
    connect,
    get_experiment,
    to_bool,
)
from undeterred.errors import CheckpointNotFound, UndeterredError

if TYPE_CHECKING:
    from undeterred.catalog.rows import ExperimentRow, TrialRow

app = typer.Typer(help="Start, manage and read experiments. Short form: e.", no_args_is_help=True)
app.add_typer(lifecycle.app)
app.add_typer(housekeeping.app)


@app.command("ls", hidden=True)
@app.command("list")
def list_experiments(
    archived: Archived = False,
    show_project: Annotated[
        bool, typer.Option("--show_project", help="Add the workspace and the project.")
    ] = False,
    limit: Annotated[int | None, typer.Option(min=0, help="List no more than this.")] = None,
    offset: Annotated[int, typer.Option(min=0, help="Skip this many first.")] = 0,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List experiments, oldest first. Short form: ls."""
    form = Format.chosen(as_json, as_csv)
    with connect() as service:
        found = [one for one in service.catalog.experiments() if archived or not one.archived]
    page = found[offset:][:limit]
    listings.experiments(page, with_project=show_project, with_archived=archived).show(form)


@app.command()
def describe(
    ids: Annotated[list[str], typer.Argument(metavar="IDS", help="Such as 1,2,3 or 1 2 3.")],
    metrics: Metrics = False,
    outdir: Annotated[Path | None, typer.Option(help="Save the tables there as CSV.")] = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Show experiments and their trials."""
    from undeterred.service.arguments import as_id

    form = Format.chosen(as_json, as_csv)
    if outdir and as_json:
        raise UndeterredError("--outdir saves CSV, so it cannot go with --json.")
    with connect() as service:
        experiments = [service.catalog.experiment(as_id(one)) for one in ",".join(ids).split(",")]
        trials = [service.catalog.trials(experiment.id) for experiment in experiments]
    if form is Format.JSON:
        pairs = zip(experiments, trials, strict=True)
        output.print_json([_with_trials(experiment, own, metrics) for experiment, own in pairs])
        return
    every = [trial for own in trials for trial in own]
    tables = {"experiments": listings.experiments(experiments), "trials": listings.trials(every)}
    if metrics:
        tables["workloads"] = _reports(every)
    if outdir is None:
        listings.show_all(tables.values(), form)
        if form is Format.TABLE:
            for experiment in experiments:
                _show_texts(experiment)
        return
    for name, table in tables.items():
        table.save(outdir / f"{name}.csv")
        print(output.printable(str(outdir / f"{name}.csv")))


def _show_texts(experiment: "ExperimentRow") -> None:
    """What is too long for a table."""
    texts = {
        "Description": experiment.description,
        "Labels": ", ".join(sorted(set(experiment.labels))),
        "Origin": provenance.lineage((experiment.provenance or {}).get("fork")),
        "Notes": experiment.notes,
        "Error": experiment.error,
    }
    for title, text in texts.items():
        if text:
            output.say(f"\n{title} of experiment {experiment.id}: {text}")


def _with_trials(
    experiment: "ExperimentRow", trials: list["TrialRow"], metrics: bool
) -> listings.Record:
    from undeterred.config import masked

    records = listings.trials(trials).records
    if metrics:
        for trial, record in zip(trials, records, strict=True):
            record["metrics"] = _reports([trial]).records
    (own,) = listings.experiments([experiment]).records
    return {**own, "config": masked(experiment.config), "trials": records}


def _reports(trials: list["TrialRow"]) -> listings.Listing:
    from undeterred import client

    return listings.reports(r for t in trials for r in client.get_trial(t.id).iter_metrics())


@app.command("lt", hidden=True)
@app.command()
def list_trials(experiment_id: ExperimentId, as_json: Json = False, as_csv: Csv = False) -> None:
    """List an experiment's trials. Short form: lt."""
    with connect() as service:
        found = service.catalog.trials(service.catalog.experiment(experiment_id).id)
    listings.trials(found).show(Format.chosen(as_json, as_csv))


@app.command("lc", hidden=True)
@app.command()
def list_checkpoints(
    experiment_id: ExperimentId,
    best: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the best N.")] = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List an experiment's checkpoints, best first. Short form: lc."""
    with connect() as service:
        experiment = service.catalog.experiment(experiment_id)
        found = listings.best_first(experiment, service.checkpoints.of_experiment(experiment_id))
    listings.checkpoints(found[:best]).show(Format.chosen(as_json, as_csv))


@app.command()
def config(experiment_id: ExperimentId, as_json: Json = False) -> None:
    """Print an experiment's config, with its credentials hidden."""
    settings = get_experiment(experiment_id).config
    if as_json:
        output.print_json(settings)
        return
    from ruamel.yaml import YAML

    text = io.StringIO()
    YAML().dump(settings, text)
    print(output.printable(text.getvalue()), end="")


@app.command()
def wait(
    experiment_id: ExperimentId,
    polling_interval: Annotated[float, typer.Option(min=0, help="Seconds between looks.")] = 5,
) -> None:
    """Wait for an experiment to end. The exit status is 0 only if it completed."""
    state = get_experiment(experiment_id).wait(polling_interval)
    print(f"Experiment {experiment_id} ended as {state.name}.")
    if state.name != "COMPLETED":
        raise typer.Exit(1)


app.command(help="Print the log of an experiment's first trial.")(
    logs.command(lambda experiment_id: get_experiment(experiment_id).await_first_trial())
)


@app.command()
def download(
    experiment_id: ExperimentId,
    output_dir: OutputDir = None,
    top_n: Annotated[int, typer.Option(min=1, help="How many trials to take one from.")] = 1,
    sort_by: SortBy = None,
    smaller_is_better: SmallerIsBetter = None,
    quiet: Quiet = False,
) -> None:
    """Copy out the best checkpoint of each of the best trials, to folders named by UUID."""
    top = get_experiment(experiment_id).top_n_checkpoints(
        top_n, sort_by, to_bool(smaller_is_better)
    )
    if not top:
        raise CheckpointNotFound(f"Experiment {experiment_id} has no checkpoints.")
    for checkpoint in top:
        folder = checkpoint.download(Path(output_dir or "checkpoints", checkpoint.uuid))
        report_download(checkpoint, folder, quiet)


@app.command()
def download_model_def(experiment_id: ExperimentId, output_dir: OutputDir = None) -> None:
    """Save an experiment's code as a .tar.gz file, and print its path."""
    print(output.printable(get_experiment(experiment_id).download_code(output_dir)))

"""The verbs of `undeterred trial` that list and download artifacts and media."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from undeterred.cli import output
from undeterred.cli.listings import Format, Listing
from undeterred.cli.options import Csv, Json, OutputDir, Quiet, TrialId

app = typer.Typer()


@app.command()
def artifacts(trial_id: TrialId, as_json: Json = False, as_csv: Csv = False) -> None:
    """List a trial's artifacts."""
    from undeterred import client

    form = Format.chosen(as_json, as_csv)
    columns = ["name", "kind", "size", "time", "target", "metadata"]
    found = client.get_trial(trial_id).list_artifacts()
    Listing(columns, _records(found, [*columns, "files"])).show(form)


@app.command()
def download_artifact(
    trial_id: TrialId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The artifact's name.")],
    output_dir: OutputDir = None,
    quiet: Quiet = False,
) -> None:
    """Copy an artifact's files out, by default to artifacts/NAME."""
    from undeterred import client

    path = client.get_trial(trial_id).artifact(name).download(output_dir)
    output.say(str(path) if quiet else f"Artifact {name!r} of trial {trial_id} is in {path}")


@app.command()
def media(
    trial_id: TrialId,
    title: Annotated[str | None, typer.Option(help="Only those with this title.")] = None,
    series: Annotated[str | None, typer.Option(help="Only those of this series.")] = None,
    step: Annotated[int | None, typer.Option(help="Only those at this step.")] = None,
    output_dir: Annotated[
        Path | None, typer.Option("--output-dir", "-o", help="Copy them to this folder.")
    ] = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List a trial's images, histograms, tables and figures, or copy them out."""
    from undeterred import client

    form = Format.chosen(as_json, as_csv)
    items = client.get_trial(trial_id).list_media(title, series, step)
    columns = ["title", "series", "step", "kind", "size", "time"]
    records = _records(items, ["id", *columns])
    if output_dir is not None:
        columns.append("path")
        for item, record in zip(items, records, strict=True):
            record["path"] = str(item.download(output_dir))
    Listing(columns, records).show(form)


def _records(things: Iterable[object], fields: Sequence[str]) -> list[dict[str, object]]:
    return [{field: getattr(thing, field) for field in fields} for thing in things]

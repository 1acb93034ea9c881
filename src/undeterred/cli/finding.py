"""The `trial` commands that find trials and print their series."""

from typing import Annotated

import typer

from undeterred.cli import listings
from undeterred.cli.listings import Format, Listing
from undeterred.cli.options import Csv, Json, TrialId, connect

app = typer.Typer()

_BRIEF_COLUMNS = ["id", "name", "project", "state", "steps_completed", "created"]


@app.command()
def find(
    filter: Annotated[
        str, typer.Argument(metavar="[FILTER]", help="Such as 'hparams.lr < 0.01'.")
    ] = "",
    sort_by: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELDS", help="Such as validation.loss. A leading - reverses it."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, help="List no more than this.")] = None,
    offset: Annotated[int, typer.Option(min=0, help="Skip this many first.")] = 0,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELDS", help="Such as id,hparams.lr,validation.loss."),
    ] = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List the trials that match a filter. JSON and CSV have every column by default."""
    from undeterred import client
    from undeterred.catalog.queries import filters
    from undeterred.journal.records import VALIDATION
    from undeterred.service.arguments import logger

    form = Format.chosen(as_json, as_csv)
    found = client.find_trials(filter, sort_by=sort_by, limit=limit, offset=offset)
    sorted_by = [key.field for text in sort_by or () for key in filters.parse_sort(text)]
    chosen, is_brief = columns or None, form is Format.TABLE and not columns
    if is_brief:
        named = [*filters.fields_in(filters.parse_filter(filter)), *sorted_by]
        chosen = [*_BRIEF_COLUMNS, *map(str, named)]
    ids = [trial.id for trial in found]
    with connect() as service:
        page = service.finder.table(ids, chosen and [*dict.fromkeys(chosen)])
    if not is_brief:  # Finding the trials has already warned about a brief table's fields.
        for warning in page.warnings:
            logger.warning("%s", warning)
    for name in page.cells.keys() & {"created", "ended"}:
        page.cells[name] = [*map(listings.time, page.cells[name])]
    Listing([*page.cells], listings.records_of(page.cells), titled=False).show(form)
    if any(isinstance(f, filters.Metric) and f.group == VALIDATION for f in sorted_by):
        from undeterred.cli import summary

        with connect() as service:
            summary.warn_of_splits(service, ids)


@app.command()
def series(
    trial_id: TrialId,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="The series to print.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="Such as training or validation.")] = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List a trial's series, or print every point of those named."""
    from undeterred import client

    form = Format.chosen(as_json, as_csv)
    trial = client.get_trial(trial_id)
    if not names:
        known = [{"group": g, "name": n} for g, n in trial.series_names() if group in (None, g)]
        Listing(["group", "name"], known).show(form)
        return
    if len(names) == 1:
        one = trial.series(names[0], group)
        cells = {"step": one.step, "value": one.value, "time": one.time}
    else:
        table = trial.series_table(names, group)
        cells = {name: table[name] for name in table}
    points = [{**p, "time": listings.time(p["time"])} for p in listings.records_of(cells)]
    Listing(list(points[0]), points).show(form)

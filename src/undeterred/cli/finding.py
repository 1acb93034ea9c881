"""The `trial` commands that find trials and print their series."""

from typing import Annotated

import typer

from undeterred.cli import listings
from undeterred.cli.listings import Format, Listing
from undeterred.cli.options import Csv, Json, TrialId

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

    form = Format.chosen(as_json, as_csv)
    found = client.find_trials(filter, sort_by=sort_by, limit=limit, offset=offset)
    sorted_by = [key.field for text in sort_by or () for key in filters.parse_sort(text)]
    if columns or form is not Format.TABLE:
        table = found.table(columns or None)
    else:
        named = [*filters.fields_in(filters.parse_filter(filter)), *sorted_by]
        # Finding the trials has already warned about these.
        table, _ = found._table([*_BRIEF_COLUMNS, *map(str, named)])
    Listing(table.columns, table._records(), titled=False).show(form)
    if any(isinstance(f, filters.Metric) and f.group == VALIDATION for f in sorted_by):
        _warn_of_splits([trial.id for trial in found])


def _warn_of_splits(ranked_ids: list[int]) -> None:
    from undeterred.cli import summary
    from undeterred.service.access import connect

    with connect() as service:
        summary.warn_of_splits(service, ranked_ids)


@app.command()
def series(
    trial_id: TrialId,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...")] = None,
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
    table = trial.series(names[0], group) if len(names) == 1 else trial.series_table(names, group)
    points = [{**point, "time": listings.time(point["time"])} for point in table._records()]
    Listing(list(points[0]), points).show(form)

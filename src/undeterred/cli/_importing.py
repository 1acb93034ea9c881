"""The `import` command."""

from pathlib import Path
from typing import Annotated

import typer

from undeterred.cli import _listings
from undeterred.cli._listings import Format
from undeterred.cli._options import Json


def import_results(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A folder of Determined checkpoints.")
    ],
    as_json: Json = False,
) -> None:
    """Copy results that were made elsewhere into the store."""
    from undeterred import client

    result = client.import_checkpoints(source)
    added = _listings.checkpoints(result.added)
    if as_json:
        added.show(Format.JSON)
        return
    if result.added:
        _listings.Listing(["experiment_id", *added.columns], added.records).show(Format.TABLE)
    print(
        f"Checkpoints: {len(result.added)} imported, {len(result.present)} already there. "
        f"Folders skipped: {len(result.skipped)}."
    )

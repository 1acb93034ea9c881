"""The `checkpoint` commands."""

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import listings, output
from undeterred.cli.options import Json, OutputDir, Quiet, Uuid, Yes, confirm, connect

if TYPE_CHECKING:
    from undeterred.client import Checkpoint

app = typer.Typer(
    help="Describe, download and delete checkpoints. Short form: c.", no_args_is_help=True
)

Uuids = Annotated[list[str], typer.Argument(metavar="UUIDS", help="Apart by commas or spaces.")]


class Mode(str, enum.Enum):
    AUTO = "auto"
    DIRECT = "direct"
    MASTER = "master"


@app.command()
def describe(uuid: Uuid, as_json: Json = False) -> None:
    """Show a checkpoint's origin, validation, metadata and files."""
    with connect() as service:
        (record,) = listings.checkpoints([service.checkpoints.get(uuid)]).records
    if as_json:
        output.print_json(record)
        return
    listings.show_fields(record, leaving_out=["resources"])
    print()
    sizes = record["resources"].items()
    output.print_table(["File", "Size"], [pair for pair in sizes if not pair[0].endswith("/")])


@app.command()
def download(
    uuid: Uuid,
    output_dir: OutputDir = None,
    quiet: Quiet = False,
    mode: Annotated[
        Mode, typer.Option(help="Files come through the server, if there is one.")
    ] = Mode.AUTO,
) -> None:
    """Copy a checkpoint out, by default to checkpoints/UUID."""
    from undeterred import client

    checkpoint = client.get_checkpoint(uuid)
    report_download(checkpoint, checkpoint.download(output_dir, client.DownloadMode(mode)), quiet)


@app.command()
def delete(uuids: Uuids, yes: Yes = False) -> None:
    """Delete checkpoints that no model, warm start or unfinished trial needs."""
    found = _get_all(uuids)
    confirm(f"Delete {_named(found)}?", yes)
    for checkpoint in found:
        checkpoint.delete()
        print(f"Deleted checkpoint {checkpoint.uuid}")


@app.command()
def rm(
    uuids: Uuids,
    glob: Annotated[list[str], typer.Option(help="Such as 'optimizer/**'. May be repeated.")],
    yes: Yes = False,
) -> None:
    """Remove some of the files of checkpoints."""
    found = _get_all(uuids)
    confirm(f"Remove {' and '.join(glob)} from {_named(found)}?", yes)
    for checkpoint in found:
        checkpoint.remove_files(glob)
        print(f"Checkpoint {checkpoint.uuid} is {checkpoint.state.name}.")


def _get_all(uuids: list[str]) -> list["Checkpoint"]:
    from undeterred import client

    return [client.get_checkpoint(uuid) for uuid in dict.fromkeys(",".join(uuids).split(","))]


def _named(found: list["Checkpoint"]) -> str:
    return f"checkpoint {found[0].uuid}" if len(found) == 1 else f"{len(found)} checkpoints"


def report_download(checkpoint: "Checkpoint", folder: str, quiet: bool) -> None:
    with connect() as service:
        row = service.checkpoints.get(checkpoint.uuid)
    origin = f"Checkpoint {row.uuid} (trial {row.trial_id}, step {row.step}) is in "
    print(output.printable(folder if quiet else origin + folder))

"""The `export` and `import` commands."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from undeterred.cli import listings
from undeterred.cli.listings import Format, Listing
from undeterred.cli.options import Json, connect
from undeterred.cli.output import print_json, print_table, say, warn
from undeterred.errors import UndeterredError


def export_experiments(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The archive to create.")
    ],
    ids: Annotated[
        list[int] | None,
        typer.Argument(metavar="EXPERIMENT_ID...", help="The experiments to export."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Export every experiment.")] = False,
) -> None:
    """Write experiments, with all their results and files, to an archive for `import`."""
    from undeterred import client

    if bool(ids) == everything:
        raise UndeterredError("Give either experiment ids or --all.")
    chosen = set(ids or (experiment.id for experiment in client.list_experiments()))
    client.export_experiments(chosen, output)
    say(f"Experiments: {len(chosen)} exported to {output}.")


def import_results(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE",
            help="An archive, a folder of Determined checkpoints, or a TensorBoard log folder.",
        ),
    ],
    tensorboard: Annotated[
        bool,
        typer.Option("--tensorboard", help="Read event files even where there are checkpoints."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Copy results that were made elsewhere into the store."""
    source = source.expanduser()
    if not source.exists():
        raise UndeterredError(f"There is no folder or file {source}.")
    if tensorboard or _holds_only_events(source):
        _import_events(source, as_json)
    elif source.is_dir():
        _import_checkpoints(source, as_json)
    else:
        _import_archive(source, as_json)


def _holds_only_events(folder: Path) -> bool:
    from undeterred.service import event_files, foreign_checkpoints

    if not event_files.find(folder):
        return False
    checkpoints, _ = foreign_checkpoints.find(folder.resolve())
    if checkpoints:
        warn(f"{folder} also holds TensorBoard events, which --tensorboard imports.")
    return not checkpoints


def _import_archive(path: Path, as_json: bool) -> None:
    from undeterred import client

    imported = client.import_experiments(path)
    if as_json:
        print_json([*map(dataclasses.asdict, imported)])
        return
    print_table(
        ["Experiment", "Name", "Trials"],
        ([f"{one.source_id} -> {one.id}", one.name, _ranges(one.trial_ids)] for one in imported),
    )
    added = sum(one.is_new for one in imported)
    print(f"Experiments: {added} imported, {len(imported) - added} already there.")


def _ranges(ids: dict[int, int]) -> str:
    """Such as `1-3 -> 7-9, 5 -> 10`."""
    runs: list[list[int]] = []
    for old, new in sorted(ids.items()):
        if ids.get(old - 1) != new - 1:
            runs.append([])
        runs[-1].append(old)
    return ", ".join(
        f"{first}-{last} -> {ids[first]}-{ids[last]}" if first < last else f"{last} -> {ids[last]}"
        for first, last in ((run[0], run[-1]) for run in runs)
    )


def _import_events(folder: Path, as_json: bool) -> None:
    from undeterred import client

    runs = client.import_tensorboard(folder)
    listing = Listing(
        ["experiment_id", "trial_id", "name", "new_events"], [*map(dataclasses.asdict, runs)]
    )
    listing.show(Format.JSON if as_json else Format.TABLE)
    if not as_json:
        added = sum(run.new_events > 0 for run in runs)
        print(f"Runs: {added} imported, {len(runs) - added} with nothing new.")


def _import_checkpoints(folder: Path, as_json: bool) -> None:
    from undeterred import client

    result = client.import_checkpoints(folder)
    with connect() as service:
        added = listings.checkpoints(service.checkpoints.get(one.uuid) for one in result.added)
    if as_json:
        added.show(Format.JSON)
        return
    if result.added:
        Listing(["experiment_id", *added.columns], added.records).show(Format.TABLE)
    print(
        f"Checkpoints: {len(result.added)} imported, {len(result.present)} already there. "
        f"Folders skipped: {len(result.skipped)}."
    )

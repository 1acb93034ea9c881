"""The `experiment` commands that edit, file away and delete one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import listings, output
from undeterred.cli.listings import Format
from undeterred.cli.options import (
    ExperimentId,
    ProjectName,
    WorkspaceName,
    Yes,
    confirm,
    get_experiment,
)

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow

app = typer.Typer()
labels = typer.Typer(help="Add or remove a label.", no_args_is_help=True)
settings = typer.Typer(help="Change one of an experiment's settings.", no_args_is_help=True)
app.add_typer(labels, name="label")
app.add_typer(settings, name="set")

Text = Annotated[str, typer.Argument(metavar="TEXT", help="The new text.")]
Label = Annotated[str, typer.Argument(metavar="LABEL", help="The label.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")]


@app.command()
def archive(experiment_id: ExperimentId) -> None:
    """Leave an experiment that has ended out of listings."""
    get_experiment(experiment_id).archive()
    print(f"Archived experiment {experiment_id}")


@app.command()
def unarchive(experiment_id: ExperimentId) -> None:
    """List an archived experiment again."""
    get_experiment(experiment_id).unarchive()
    print(f"Unarchived experiment {experiment_id}")


@app.command()
def move(experiment_id: ExperimentId, workspace: WorkspaceName, project: ProjectName) -> None:
    """Move an experiment to another project."""
    get_experiment(experiment_id).move_to_project(workspace, project)
    output.say(f"Moved experiment {experiment_id} to {workspace}/{project}")


@app.command()
def delete(experiment_id: ExperimentId, yes: Yes = False) -> None:
    """Delete an experiment with its results, checkpoints and files."""
    experiment = get_experiment(experiment_id)
    confirm(f"Delete experiment {experiment_id} ({experiment.name}) and all its results?", yes)
    experiment.delete()
    print(f"Deleted experiment {experiment_id}")


@app.command()
def delete_tb_files(experiment_id: ExperimentId) -> None:
    """Delete an experiment's TensorBoard files."""
    get_experiment(experiment_id).delete_tensorboard_files()
    print(f"Deleted the TensorBoard files of experiment {experiment_id}")


@app.command()
def gc(experiment_id: ExperimentId, dry_run: DryRun = False) -> None:
    """Delete the checkpoints that an experiment's policy does not keep."""
    from undeterred.service.retention import apply_retention

    found = apply_retention(None, experiment_id, {}, dry_run=dry_run)
    _show_checkpoints(found)
    print("Would delete" if dry_run else "Deleted", _amount(found))


@labels.command("add")
def add_label(experiment_id: ExperimentId, label: Label) -> None:
    """Add a label."""
    get_experiment(experiment_id).add_label(label)
    output.say(f"Added the label {label!r} to experiment {experiment_id}")


@labels.command("remove")
def remove_label(experiment_id: ExperimentId, label: Label) -> None:
    """Remove a label."""
    get_experiment(experiment_id).remove_label(label)
    output.say(f"Experiment {experiment_id} no longer has the label {label!r}")


@settings.command()
def name(experiment_id: ExperimentId, text: Text) -> None:
    """Rename an experiment."""
    get_experiment(experiment_id).set_name(text)
    _show_set("name", experiment_id)


@settings.command()
def description(experiment_id: ExperimentId, text: Text) -> None:
    """Replace its description."""
    get_experiment(experiment_id).set_description(text)
    _show_set("description", experiment_id)


@settings.command()
def notes(experiment_id: ExperimentId, text: Text) -> None:
    """Replace its notes."""
    get_experiment(experiment_id).set_notes(text)
    _show_set("notes", experiment_id)


@settings.command()
def max_slots(
    experiment_id: ExperimentId,
    count: Annotated[str, typer.Argument(metavar="N", help="A number, or none.")],
) -> None:
    """Limit the slots that its trials hold between them."""
    if not count.isdecimal() and count.lower() != "none":
        raise typer.BadParameter(f"{count!r} is neither a whole number nor none.")
    get_experiment(experiment_id).set_max_slots(int(count) if count.isdecimal() else None)
    _show_set("max_slots", experiment_id)


@settings.command()
def weight(
    experiment_id: ExperimentId,
    value: Annotated[float, typer.Argument(metavar="WEIGHT", help="The new weight.")],
) -> None:
    """Change resources.weight."""
    get_experiment(experiment_id).set_weight(value)
    _show_set("weight", experiment_id)


@settings.command()
def priority(
    experiment_id: ExperimentId,
    value: Annotated[int, typer.Argument(metavar="PRIORITY", help="The new priority.")],
) -> None:
    """Change its place in the queue for slots, from 1 (first) to 99."""
    get_experiment(experiment_id).set_priority(value)
    _show_set("priority", experiment_id)


@settings.command()
def gc_policy(
    experiment_id: ExperimentId,
    save_experiment_best: Annotated[
        int | None, typer.Option(min=0, help="Keep this many of the experiment's best.")
    ] = None,
    save_trial_best: Annotated[
        int | None, typer.Option(min=0, help="Keep this many of each trial's best.")
    ] = None,
    save_trial_latest: Annotated[
        int | None, typer.Option(min=0, help="Keep this many of each trial's latest.")
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
) -> None:
    """Change how many checkpoints are kept, and delete the rest."""
    from undeterred.service.retention import apply_retention

    if (save_experiment_best, save_trial_best, save_trial_latest) == (None, None, None):
        raise typer.BadParameter(
            "Give --save-experiment-best, --save-trial-best or --save-trial-latest."
        )
    counts = {
        "save_experiment_best": save_experiment_best,
        "save_trial_best": save_trial_best,
        "save_trial_latest": save_trial_latest,
    }
    doomed = apply_retention(None, experiment_id, counts, dry_run=True)
    _show_checkpoints(doomed)
    if dry_run:
        print("Would delete", _amount(doomed))
        return
    if doomed:
        confirm(f"Delete {_amount(doomed)}?", yes)
    deleted = apply_retention(None, experiment_id, counts, dry_run=False)
    _show_set("checkpoint policy", experiment_id)
    print("Deleted", _amount(deleted))


def _show_set(setting: str, experiment_id: int) -> None:
    print(f"Set the {setting} of experiment {experiment_id}")


def _show_checkpoints(checkpoints: Sequence["CheckpointRow"]) -> None:
    if checkpoints:
        records = listings.checkpoints(checkpoints).records
        columns = ["uuid", "trial_id", "steps_completed", "size", "validation"]
        listings.Listing(columns, records).show(Format.TABLE)


def _amount(checkpoints: Sequence["CheckpointRow"]) -> str:
    size = sum(file.size for checkpoint in checkpoints for file in checkpoint.files.values())
    return f"{output.counted(len(checkpoints), 'checkpoint')} ({size / 2**20:,.1f} MiB)"

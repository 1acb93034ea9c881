"""The `experiment` commands that start and stop one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import logs, running
from undeterred.cli.options import ExperimentId, get_experiment
from undeterred.cli.running import ConfigFile, Overrides, Template
from undeterred.errors import UndeterredError

if TYPE_CHECKING:
    from undeterred.client import Experiment

app = typer.Typer()

Follow = Annotated[
    bool, typer.Option("--follow-first-trial", "-f", help="Print the first trial's log as it runs.")
]


@app.command()
def create(
    config: ConfigFile,
    code: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The code. Default: none.")
    ] = None,
    overrides: Overrides = None,
    includes: Annotated[
        list[Path] | None,
        typer.Option("--include", "-i", help="Add a file or folder to the code. May be repeated."),
    ] = None,
    project_id: Annotated[
        int | None, typer.Option("--project_id", help="Put it in this project.")
    ] = None,
    follow: Follow = False,
    paused: Annotated[bool, typer.Option("--paused", help="Do not start it yet.")] = False,
    test_mode: Annotated[
        bool,
        typer.Option("--test-mode", "--test", "-t", help="Try one batch, in the foreground."),
    ] = False,
    local: Annotated[
        bool, typer.Option("--local", help="Accepted with --test-mode, where there is no server.")
    ] = False,
    template: Template = None,
    executor: running.Executor = None,
) -> None:
    """Start an experiment in the background."""
    from undeterred.config.loading import Draft
    from undeterred.service.submitting import submit
    from undeterred.system.home import Home

    if follow + paused + test_mode > 1:
        raise UndeterredError("Give only one of --follow-first-trial, --paused and --test-mode.")
    if local and not test_mode:
        raise UndeterredError(
            "--local goes only with --test-mode. To train in the foreground, use: undeterred run"
        )
    if local and executor:
        raise UndeterredError("Give only one of --local and --executor.")
    home = Home.from_environment()
    if local and home.url:
        raise UndeterredError("--local cannot run on a server. Unset UNDETERRED_URL.")
    experiment_id = submit(
        home,
        Draft.read(config, overrides or ()),
        code,
        template=template,
        includes=includes or (),
        project_id=project_id,
        test_mode=test_mode,
        executor="local" if local else executor,
    )
    print(f"Created experiment {experiment_id}", flush=True)
    if test_mode:
        running.run_in_foreground(home, experiment_id)
    elif not paused:
        experiment = get_experiment(experiment_id)
        experiment.activate()
        if follow:
            logs.follow(experiment.await_first_trial())


@app.command("continue")
def continue_training(
    experiment_id: ExperimentId,
    overrides: Overrides = None,
    config_file: Annotated[Path | None, typer.Option(help="A config to replace its own.")] = None,
    follow: Follow = False,
) -> None:
    """Go on from an experiment's checkpoints, with a changed config."""
    experiment = get_experiment(experiment_id)
    experiment.continue_training(overrides or (), config_file=config_file)
    print(f"Continued experiment {experiment_id}", flush=True)
    if follow:
        logs.follow(experiment.await_first_trial())


@app.command("unpause", hidden=True)
@app.command()
def activate(experiment_id: ExperimentId) -> None:
    """Run a paused experiment in the background. Also: unpause."""
    experiment = get_experiment(experiment_id)
    experiment.activate()
    _show_state(experiment)


@app.command()
def pause(experiment_id: ExperimentId) -> None:
    """Have an experiment's trials checkpoint and stop."""
    experiment = get_experiment(experiment_id)
    experiment.pause()
    if experiment.state.name == "RUNNING":
        print(f"Experiment {experiment_id} will pause once its trials have checkpointed.")
    else:
        _show_state(experiment)


@app.command()
def cancel(experiment_id: ExperimentId) -> None:
    """Have an experiment's trials checkpoint, and end it."""
    experiment = get_experiment(experiment_id)
    experiment.cancel()
    _show_state(experiment)


@app.command()
def kill(experiment_id: ExperimentId) -> None:
    """End an experiment at once."""
    experiment = get_experiment(experiment_id)
    experiment.kill()
    _show_state(experiment)


def _show_state(experiment: "Experiment") -> None:
    print(f"Experiment {experiment.id} is {experiment.state.name}.")

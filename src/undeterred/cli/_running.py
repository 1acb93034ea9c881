"""The commands that check, run and resume an experiment."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import _output
from undeterred.errors import StorageError, UndeterredError

if TYPE_CHECKING:
    from undeterred.store.store import Store

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The experiment's YAML file.")]
CodeFolder = Annotated[
    Path | None, typer.Argument(metavar="[DIR]", help="The code. Default: the config's folder.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="a.b=value", help="Change one setting. May be repeated."),
]
Template = Annotated[
    str | None, typer.Option(metavar="NAME", help="Fill in settings from the site's template.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Run in the background and return at once.")]


def run(
    config: ConfigFile,
    code: CodeFolder = None,
    overrides: Overrides = None,
    template: Template = None,
    slots: Annotated[
        int | None, typer.Option(min=1, help="The most GPUs, or CPU cores, to use in all.")
    ] = None,
    executor: Annotated[str, typer.Option(help="Where trials run.")] = "local",
    detach: Detach = False,
) -> None:
    """Run an experiment. Ctrl-C checkpoints and pauses it."""
    from undeterred.config import load_config
    from undeterred.orchestration.submit import submit
    from undeterred.store.store import Store

    if executor != "local":
        raise UndeterredError(f"--executor {executor} is not available: the only one is local.")
    loaded = load_config(config, overrides or (), template)
    store = Store()
    experiment_id = submit(store, loaded, code or config.parent, slots=slots, warn=_output.warn)
    print(f"Created experiment {experiment_id}", flush=True)
    _go_on(store, experiment_id, detach)


def resume(
    experiment_id: Annotated[int, typer.Argument(metavar="EXPERIMENT_ID")], detach: Detach = False
) -> None:
    """Carry on after a pause, a crash or a reboot."""
    from undeterred.cli import _summary
    from undeterred.store.rows import State
    from undeterred.store.store import Store

    store = Store()
    store.refresh()
    # A crash may come just after the end, and whoever resumes cannot know that.
    if store.catalog.experiment(experiment_id).state is State.COMPLETED:
        _summary.print_results(store, experiment_id)
    else:
        _go_on(store, experiment_id, detach)


def check(
    config: ConfigFile,
    code: CodeFolder = None,
    overrides: Overrides = None,
    template: Template = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the resolved config.")] = False,
) -> None:
    """Check a config, and show what it would run."""
    from undeterred.config import load_config, masked
    from undeterred.orchestration import preflight

    loaded = load_config(config, overrides or (), template)
    findings = preflight.check(loaded, code or config.parent)
    for warning in findings.warnings:
        _output.warn(warning)
    for refusal in findings.refusals:
        _output.warn(f"{refusal} (so `run` would refuse it)")
    if as_json:
        _output.print_json(masked(loaded.config.resolved()))
        return
    from undeterred.cli import _summary

    verdict = "valid, but cannot run here as it stands" if findings.refusals else "valid"
    print(f"{_output.printable(str(config))} is {verdict}.")
    _summary.print_plan(loaded.config)


def preview_search(config: ConfigFile) -> None:
    """Show how many trials a search would run, and for how long."""
    from undeterred.cli import _summary
    from undeterred.config import load_config

    _summary.print_plan(load_config(config).config)


def _go_on(store: "Store", experiment_id: int, detach: bool) -> None:
    from undeterred.orchestration import control

    if detach:
        control.activate(store, experiment_id)
    else:
        control.wait_for_pause(store, experiment_id)
        supervise_in_foreground(store, experiment_id)


def supervise_in_foreground(store: "Store", experiment_id: int) -> None:
    from undeterred.cli import _live, _summary
    from undeterred.orchestration.supervisor import supervise
    from undeterred.store.rows import State

    # Unlike other commands this one may run for weeks, so garbage must not be left to pile up.
    gc.freeze()
    gc.set_threshold(700)
    if store.catalog.experiment(experiment_id).state is State.PAUSED:
        store.catalog.set_served(experiment_id, False)  # Ctrl-C must leave it paused.
    try:
        with _live.display(store, experiment_id) as observer:
            state = supervise(store, experiment_id, observer)
    except StorageError as error:
        raise StorageError(f"{error}\nTo carry on: undeterred resume {experiment_id}") from None
    _summary.print_results(store, experiment_id)
    if state is not State.COMPLETED:
        raise typer.Exit(1)

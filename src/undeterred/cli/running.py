"""The commands that check, run and resume an experiment."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import garbage, output
from undeterred.errors import StorageError

if TYPE_CHECKING:
    from undeterred.orchestration.supervising.observer import Observer
    from undeterred.service.operations import Service
    from undeterred.system.home import Home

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
Executor = Annotated[
    str | None,
    typer.Option(
        metavar="local|ray|slurm", help="Where trials run. Default: local, or the site's."
    ),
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
    executor: Executor = None,
    detach: Detach = False,
) -> None:
    """Run an experiment. Ctrl-C checkpoints and pauses it."""
    from undeterred.config.loading import Draft
    from undeterred.service.submitting import submit
    from undeterred.system.home import Home

    home, draft = Home.from_environment(), Draft.read(config, overrides or ())
    experiment_id = submit(
        home, draft, code or config.parent, template=template, slots=slots, executor=executor
    )
    print(f"Created experiment {experiment_id}", flush=True)
    start(home, experiment_id, detach)


def resume(
    experiment_id: Annotated[
        int, typer.Argument(metavar="EXPERIMENT_ID", help="An experiment's id.")
    ],
    detach: Detach = False,
) -> None:
    """Carry on after a pause, a crash or a reboot."""
    from undeterred.catalog.rows import State
    from undeterred.cli import summary
    from undeterred.service.access import connect
    from undeterred.system.home import Home

    home = Home.from_environment()
    with connect(home) as service:
        # A crash may come just after the end, and whoever resumes cannot know that.
        if service.catalog.experiment(experiment_id).state is State.COMPLETED:
            summary.print_results(service, experiment_id)
            return
    start(home, experiment_id, detach)


def check(
    config: ConfigFile,
    code: CodeFolder = None,
    overrides: Overrides = None,
    template: Template = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the resolved config.")] = False,
    executor: Executor = None,
) -> None:
    """Check a config, and show what it would run."""
    from undeterred.config import ExperimentConfig, masked
    from undeterred.config.loading import Draft
    from undeterred.service import submitting
    from undeterred.system.home import Home

    home, draft = Home.from_environment(), Draft.read(config, overrides or ())
    resolved, findings = submitting.check(home, draft, code or config.parent, template, executor)
    for warning in findings.warnings:
        output.warn(warning)
    for refusal in findings.refusals:
        output.warn(f"{refusal} (so `run` would refuse it)")
    if as_json:
        output.print_json(masked(resolved))
        return
    from undeterred.cli import summary

    verdict = "valid, but cannot run here as it stands" if findings.refusals else "valid"
    print(f"{output.printable(str(config))} is {verdict}.")
    summary.print_plan(ExperimentConfig.model_validate(resolved))


def preview_search(config: ConfigFile) -> None:
    """Show how many trials a search would run, and for how long."""
    from undeterred.cli import summary
    from undeterred.config import ExperimentConfig
    from undeterred.config.loading import Draft
    from undeterred.service.access import host
    from undeterred.system.home import Home

    resolved = host(Home.from_environment()).resolve(Draft.read(config))
    summary.print_plan(ExperimentConfig.model_validate(resolved))


def start(home: "Home", experiment_id: int, detach: bool) -> None:
    from undeterred.service.access import connect

    with connect(home) as service:
        if detach:
            service.control.activate(experiment_id)
            return
        service.control.wait_for_pause(experiment_id)
    run_in_foreground(home, experiment_id)


def run_in_foreground(home: "Home", experiment_id: int) -> None:
    from undeterred.catalog.rows import State
    from undeterred.cli import summary
    from undeterred.service.access import connect

    with connect(home) as service:
        watch(home, service, experiment_id)
        state = service.catalog.experiment(experiment_id).state
        summary.print_results(service, experiment_id)
    if state is not State.COMPLETED:
        raise typer.Exit(1)


def watch(home: "Home", service: "Service", experiment_id: int) -> None:
    """Supervise it in this process or, where a server does that, follow it."""
    from undeterred.cli import live

    garbage.collect_as_usual()
    try:
        with live.display(service, experiment_id) as observer:
            if home.url:
                live.follow(service, experiment_id, observer)
            else:
                _supervise(home, experiment_id, observer)
    except StorageError as error:
        raise StorageError(f"{error}\nTo carry on: undeterred resume {experiment_id}") from None


def _supervise(home: "Home", experiment_id: int, observer: "Observer") -> None:
    from undeterred.catalog.rows import State
    from undeterred.catalog.store import Store
    from undeterred.orchestration.supervising.supervisor import supervise

    with Store.for_one_call(home) as store:
        if store.catalog.experiment(experiment_id).state is State.PAUSED:
            store.catalog.set_served(experiment_id, False)  # Ctrl-C must leave it paused.
        supervise(store, experiment_id, observer)

"""Begin a tracked run, and see that it ends with the right state."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from undeterred.store.intake import records
from undeterred.store.link import AttemptSpec, managed_spec, open_link
from undeterred.store.places import locations
from undeterred.store.processes import interrupts
from undeterred.tracking import _hparams, _ranks, exiting, scripts
from undeterred.tracking import capture as capturing
from undeterred.tracking._run import Run, logger
from undeterred.tracking.endings import ending
from undeterred.tracking.values import plain, texts


def init(
    project: str | None = None,
    name: str | None = None,
    *,
    hparams: Any = None,
    tags: str | Iterable[str] | None = None,
    task_type: str = "training",
    description: str | None = None,
    workspace: str | None = None,
    resume: int | str | bool | None = False,
    output_uri: str | os.PathLike[str] | None = None,
    capture: bool | Mapping[str, Any] = True,
) -> Run:
    """Track this script as an experiment with one trial, or join the trial that started it.

    `resume` continues a run, erasing nothing: the one with that id, the latest of that name, or
    with `True` the latest of this project and name if there is one. `output_uri` is a folder for
    artifacts. `capture` switches off automatic capture, or parts of it: `{"git": False}`.

    The run ends with its `with` block, at `close`, or when the process does.
    """
    switches = capturing.switches(capture)
    values = {} if hparams is None else _hparams.as_dict(hparams)
    labels = [] if tags is None else texts("tags", tags)
    artifacts = None if output_uri is None else locations.for_artifacts(output_uri)
    resume = False if resume is None else plain(resume, fallback=lambda other: other)
    if not isinstance(resume, int | str):
        raise TypeError(f"resume takes a trial's id, a run's name or True, not {resume!r}.")
    named = {"project": project, "name": name, "workspace": workspace, "description": description}
    for argument, value in {**named, "task_type": task_type}.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{argument} must be text, not {value!r}.")

    run = Run(0, None)
    run._outlives_failures = True
    run.name, run.project = name, project
    spec = managed_spec()
    if not _ranks.is_chief():
        run.id = spec.trial_id if spec else 0
        return run
    given = {key: value for key, value in named.items() if value is not None}
    with contextlib.ExitStack() as if_interrupted:
        with interrupts.deferred():
            if spec is None:
                config = {**given, "labels": labels, "task_type": task_type}
                with run._guarding():
                    spec = scripts.begin(config, values, resume=resume)
            if spec is None:
                return run
            spec = scripts.with_storage(spec, "output_uri", artifact_storage=artifacts)
            run = if_interrupted.enter_context(_open(spec, switches))
        if_interrupted.pop_all()

    if task_type != "training":
        given["task_type"] = task_type
    if ignored := _ignored(given, resume, spec):
        logger.warning("This is trial %d, so init ignores: %s.", spec.trial_id, ", ".join(ignored))
    if spec.managed or spec.number > 1:
        if values:
            run.log_hparams(values)
        if labels:
            run.add_tags(labels)
    return run


def _ignored(given: Mapping[str, str], resume: object, spec: AttemptSpec) -> list[str]:
    """A trial that is joined or continued has its names already."""
    if spec.managed:
        return [key for key, value in {**given, "resume": resume}.items() if value]
    kept = spec.config if spec.number > 1 else given
    return [key for key, value in given.items() if value and kept.get(key) != value]


def _open(spec: AttemptSpec, switches: capturing.Switches) -> Run:
    link = open_link(spec)
    run = Run(spec.trial_id, link)
    run._outlives_failures = True
    if spec.number > 1:
        with run._guarding():
            run._carry_on_from({group: step + 1 for group, step in link.last_steps().items()})
    undoing = contextlib.ExitStack()

    def end(error: BaseException | None) -> None:
        ended = ending(error)
        with contextlib.ExitStack() as steps:  # Each is tried, whatever became of the one before.
            if not spec.managed:  # A supervisor goes by the exit status.
                steps.callback(scripts.finish, spec, ended.outcome, error)
            steps.callback(link.close)
            # The journal often has room when the catalog has none.
            if not (spec.managed or isinstance(error, exiting.UnknownExit)):
                steps.callback(link.append, ended)
            # Python prints a traceback only after a `with` block has ended the run.
            if ended.error is not None and not (spec.managed or exiting.was_printed(error)):
                lines = records.LogLines(ended.time, 0, "stderr", ended.error.splitlines())
                steps.callback(link.append, lines)
            steps.enter_context(undoing)

    run._end = end
    undoing.enter_context(exiting.watching(spec, run.close))
    undoing.enter_context(capturing.start(run, switches))
    return run

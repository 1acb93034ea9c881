"""Begin a tracked run, and see that it ends with the right state."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.journal import records
from undeterred.journal.jobs import ARGUMENTS, Job, PriorRun, Stage
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.link.base import Link, delete_script, open_link
from undeterred.storage import locations
from undeterred.system import interrupts
from undeterred.tracking import capture as capturing
from undeterred.tracking import (
    continuing,
    exiting,
    older_hparams,
    ranks,
    scripts,
    sequence,
    settings,
    trial_values,
)
from undeterred.tracking.endings import ending
from undeterred.tracking.recorder import Recorder, logger
from undeterred.tracking.run import Run, recorder_of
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

    The run ends with its `with` block, at `close`, or when the process does. Without a block it
    also ends when a later `init` takes its place, as in a loop.

    Args:
        project: The project, which is created as needed.
        name: The experiment's name, by default the script's.
        hparams: A dict, `Namespace`, dataclass or other settings object. In a managed trial, the
            trial's values are written into it.
        tags: The experiment's labels.
        task_type: Free text for the kind of work.
        description: The experiment's description.
        workspace: The project's workspace, which is created as needed.
        resume: The run to continue: the one with this id, the latest of this name, or with `True`
            the one of this project and name that is the same job, if there is one. The run keeps
            its first command and hyperparameters.
        output_uri: A folder or a bucket's URL for artifacts, in place of the store.
        capture: `False` to capture nothing automatically, or switches such as `{"git": False}`.
    """
    switches = capturing.switches(capture)
    spec = managed_spec()
    # A managed trial may have yet to fill in what cannot be read, such as OmegaConf's `???`.
    values = {} if hparams is None or spec else settings.as_dict(hparams)
    labels = [] if tags is None else texts("tags", tags)
    artifacts = None if output_uri is None else locations.for_artifacts(output_uri)
    resume = False if resume is None else plain(resume, fallback=lambda other: other)
    if not isinstance(resume, int | str):
        raise TypeError(f"resume takes a trial's id, a run's name or True, not {resume!r}.")
    named = {"project": project, "name": name, "workspace": workspace, "description": description}
    for argument, value in {**named, "task_type": task_type}.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{argument} must be text, not {value!r}.")

    run = Run(spec.trial_id if spec else 0, None, spec)
    recorder = recorder_of(run)
    recorder.outlives_failures = True
    recorder.name, recorder.project, recorder.given = name, project, values
    given = {key: value for key, value in named.items() if value is not None}
    session = _Session(
        recorder, {**given, "labels": labels, "task_type": task_type}, artifacts, switches
    )
    if spec and hparams is not None:  # Before capture, which must see the values that are used.
        trial_values.of(spec).connect(hparams)
        values = recorder.given = trial_values.of(spec).applied_to(settings.as_dict(hparams))
    if not ranks.is_chief():
        return run
    with contextlib.ExitStack() as if_interrupted:
        with interrupts.deferred():
            if spec is None:
                sequence.end_left_behind(session.origin)
                with recorder.guarding():
                    spec = session.begin(values, resume, hparams)
            if spec is None:
                return run
            session.open(spec)
            if_interrupted.push(run)
        if_interrupted.pop_all()

    if task_type != "training":
        given["task_type"] = task_type
    if ignored := _ignored(given, resume, spec):
        logger.warning("This is trial %d, so init ignores: %s.", spec.trial_id, ", ".join(ignored))
    if spec.managed:
        recorder.watch_hparams()
        recorder.record_hparams(values)
    else:
        sequence.join(run, recorder, session.origin, recorder.close, session.reopen)
    return run


def _ignored(given: Mapping[str, str], resume: object, spec: AttemptSpec) -> list[str]:
    """The arguments that have no effect, as a joined or continued trial has its names already."""
    if spec.managed:
        return [key for key, value in {**given, "resume": resume}.items() if value]
    kept = spec.config if spec.number > 1 else given
    return [key for key, value in given.items() if value and kept.get(key) != value]


class _Session:
    """Opens and ends the attempt that a run from `init` writes to."""

    _spec: AttemptSpec
    _link: Link

    def __init__(
        self,
        recorder: Recorder,
        config: dict[str, Any],
        artifacts: str | None,
        switches: capturing.Switches,
    ) -> None:
        self.origin = sequence.Origin()
        self._recorder = recorder
        self._config = config
        self._artifacts = artifacts
        self._switches = switches
        self._job: Job | None = None
        self._undoing = contextlib.ExitStack()
        self._pid = os.getpid()

    def begin(self, hparams: dict[str, Any], resume: int | str | bool, holder: Any) -> AttemptSpec:
        known = None
        if resume is True:
            masker = self._recorder.masker
            arguments = capturing.parsed_so_far(self._switches.arguments, masker)
            known = records.overlaid(
                masker.value(hparams), {ARGUMENTS: arguments} if arguments else {}
            )
        self._job = older_hparams.added_to(continuing.this_job(known), holder)
        return self._begin(hparams, resume)

    def open(self, spec: AttemptSpec) -> None:
        recorder = self._recorder
        self._spec = spec = scripts.with_storage(
            spec, "output_uri", artifact_storage=self._artifacts
        )
        self._link = link = open_link(spec)
        recorder.attach(link)
        recorder.earlier_steps = None
        with recorder.guarding():
            recorder.earlier_steps = link.earlier_steps()
        recorder.on_close = recorder.on_close or self._end
        self._watch_exit()
        if hparams := recorder.script_hparams:
            hparams.job, hparams.move = self._job, self._move
            hparams.record_given(self._config["labels"])
        elif self._config["labels"]:
            recorder.add_tags(self._config["labels"])
        self._undoing.enter_context(capturing.start(recorder, self._switches))
        if ranks.is_in_doubt() and not spec.managed and spec.number == 1:
            self._undoing.enter_context(ranks.on_joining(self._leave_to_rank_0))

    def reopen(self) -> None:
        """Capture again, but for the arguments and code, which now belong to later runs."""
        self._watch_exit()
        ongoing = self._switches._replace(arguments=None, git=False, packages=False, command=False)
        self._undoing.enter_context(capturing.start(self._recorder, ongoing))

    def _watch_exit(self) -> None:
        def close(cause: BaseException | None) -> None:
            self._recorder.close(cause if self._spec.managed else self.origin.outcome(cause))

        self._undoing.enter_context(exiting.watching(self._spec, close))

    def _leave_to_rank_0(self) -> None:
        """Take back the trial of a task that turns out to be a rank, unless it has results."""
        recorder = self._recorder
        if not (ranks.is_chief() or recorder.is_working or os.getpid() != self._pid):
            sequence.forget(recorder)
            recorder.attach(None)
            recorder.known_id = 0
            self._end_attempt(None)
            delete_script(self._spec)

    def _begin(self, hparams: dict[str, Any], resume: int | str | bool) -> AttemptSpec:
        spec = scripts.begin(self._config, hparams, resume=resume, job=self._job)
        if (other := spec.prior_run) and other.differing:
            logger.warning(
                "This is a new run, trial %d. Trial %d has its name, but differs in: %s. "
                "To continue that one all the same, pass resume=%d.",
                *(spec.trial_id, other.trial_id, continuing.listed(other.differing)),
                other.trial_id,
            )
        return spec

    def _move(self, job: Job, left: PriorRun, is_bound: bool) -> None:
        """Leave a run that the script's later settings have shown to be another job's."""
        recorder, hparams = self._recorder, self._recorder.script_hparams
        assert hparams is not None
        differing = continuing.listed(left.differing)
        cause = f"Trial {left.trial_id} is another job than this script, by its {differing}."
        too_late = InvalidExperimentException(
            f"{cause} That came out only after the script had used the trial. Give the "
            f"hyperparameters first, or pass resume={left.trial_id} to continue it all the same."
        )
        if os.getpid() != self._pid:
            recorder.attach(None)
            raise too_late
        with interrupts.deferred(), contextlib.ExitStack() as if_failed:
            if_failed.callback(recorder.attach, None)
            self._end_attempt(InvalidExperimentException(f"{cause} The script has left it."))
            self._job = job
            self.open(self._begin(hparams.known, True))
            if_failed.pop_all()
        if is_bound and not recorder.closed:  # It may have loaded the other job's weights.
            raise too_late

    def _end(self, error: BaseException | None) -> None:
        sequence.forget(self._recorder)
        self._recorder.reach(Stage.WORKING)
        if self._recorder.own_link:
            self._end_attempt(error)

    def _end_attempt(self, error: BaseException | None) -> None:
        spec, link, ended = self._spec, self._link, ending(error)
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
            steps.enter_context(self._undoing)

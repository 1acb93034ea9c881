"""Keep a plain script's hyperparameters apart from those of the run that it continues."""

import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from undeterred.journal import jobs, records
from undeterred.journal.jobs import Job, PriorRun, Stage
from undeterred.journal.spec import AttemptSpec
from undeterred.system.masking import Masker
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred")

_NAMES_SHOWN = 10
_SAYS_WHERE_IT_RESUMED = re.compile(
    r"(?i)(^|[._/])(resum[^.]*|(start|starting|first|initial|last)_?(epoch|step|iter|iteration))$"
)


def this_job(hparams: Mapping[str, Any] | None) -> Job:
    """Describe this process's job. `hparams` is None unless it looks for an earlier run."""
    settings = None if hparams is None else jobs.settings_in(hparams)
    requeues = os.environ.get("SLURM_RESTART_COUNT", "")
    return Job(
        given=settings,
        settings=settings or {},
        argv=None if hparams is None else Masker().command(plain(sys.argv)),
        slurm=_slurm_task(),
        requeues=int(requeues) if requeues.isdecimal() else 0,
    )


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


class ScriptHparams:
    """Records what one script gives. Only a run's first script sets the trial's hyperparameters.

    With `resume=True`, the match is provisional until the first result, since what shows it to
    be another job may be given only after `init`. `move` then takes the script to its own run.
    """

    def __init__(
        self, spec: AttemptSpec, append: Callable[[records.Record], None], known: dict[str, Any]
    ) -> None:
        self._append = append
        self._is_first = spec.number == 1
        self._prior_run = None if self._is_first else spec.prior_run
        self.known = known
        self.stage = Stage.INIT
        self.job: Job | None = None
        self.move: Callable[[Job, PriorRun, bool], None] | None = None
        # Each is called at the first result, by when a script has given its settings.
        self.when_working: list[Callable[[], None]] = []
        self._has_kept_initial = False
        self._labels: list[str] = []

    def record_given(self, labels: list[str]) -> None:
        """Record what a later script began with. A new trial has been created with it."""
        if not self._is_first:
            self.add({})
            self._labels = labels
            if not self._prior_run:
                self._add_labels()

    def add(self, values: dict[str, Any]) -> None:
        """Record hyperparameters, whose secrets are masked."""
        before, self.known = self.known, records.overlaid(self.known, values)
        if self._is_first:
            self._set(values, before)
            return
        hparams = dict(self.known)
        has_arguments = isinstance(hparams.get(jobs.ARGUMENTS), dict)
        facts = {"arguments": hparams.pop(jobs.ARGUMENTS)} if has_arguments else {}
        if facts := facts | ({"hparams": hparams} if hparams else {}):
            self._append(records.Provenance(facts))
        if self.stage is Stage.WORKING:
            self._fill_in(before)

    def reach(self, stage: Stage) -> None:
        """Check, before the script goes further, that the run is its own."""
        is_bound, self.stage = self.stage > Stage.INIT, stage
        for callback in self.when_working if stage is Stage.WORKING else ():
            callback()
        prior_run = self._prior_run
        if not (prior_run and self.job and self.move):
            return
        job = msgspec.structs.replace(self.job, stage=stage, settings=jobs.settings_in(self.known))
        differing = [] if prior_run.is_requeued else jobs.differences(job, prior_run)
        if is_bound:  # What it adds may follow from being resumed, as the step to start from does.
            differing = [
                name
                for name in differing
                if name in prior_run.job.settings and not _SAYS_WHERE_IT_RESUMED.search(name)
            ]
        if differing:
            self._prior_run = None
            self.move(job, msgspec.structs.replace(prior_run, differing=differing), is_bound)
            return
        self._add_labels()
        if stage is Stage.WORKING:
            self._fill_in(self.known)

    def _add_labels(self) -> None:
        if labels := self._labels:
            self._labels = []
            self._append(records.Labels(labels))

    def _fill_in(self, before: dict[str, Any]) -> None:
        """The same job may give what its earlier attempts were killed before giving."""
        prior_run, job = self._prior_run, self.job
        if not (prior_run and job and jobs.settings_in(self.known).keys() >= set(prior_run.names)):
            return
        is_same_program = (
            not (job.argv and prior_run.job.argv) or job.argv[0] == prior_run.job.argv[0]
        )
        if is_same_program and (new := _without(self.known, set(prior_run.names))):
            self._set(new, before)

    def _set(self, values: dict[str, Any], before: dict[str, Any]) -> None:
        is_late = self.job and self.stage is Stage.WORKING and self.known != before
        if is_late and not self._has_kept_initial:
            self._has_kept_initial = True
            self._append(records.Provenance({jobs.INITIAL_HPARAMS: before}))
        self._append(records.Hparams(values))


def _without(
    section: Mapping[str, Any], names: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    kept = {}
    for key, value in section.items():
        if f"{prefix}{key}" in names:
            continue
        if not isinstance(value, Mapping):
            if not any(name.startswith(f"{prefix}{key}.") for name in names):
                kept[key] = value
        elif inner := _without(value, names, f"{prefix}{key}."):
            kept[key] = inner
    return kept


def _slurm_task() -> str | None:
    """Slurm's name for the job or array task, which a requeue keeps, and the task within it."""
    get = os.environ.get
    if not (job := get("SLURM_ARRAY_JOB_ID") or get("SLURM_JOB_ID") or get("SLURM_JOBID")):
        return None
    cluster, index, task = map(get, ("SLURM_CLUSTER_NAME", "SLURM_ARRAY_TASK_ID", "SLURM_PROCID"))
    name = f"{job}_{index}" if index else job
    name = name if task in (None, "0") else f"{name}, task {task}"
    return f"{name} on {cluster}" if cluster else name

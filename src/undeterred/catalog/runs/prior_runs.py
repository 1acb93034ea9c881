"""Choose, among the runs of a script's name, the one that is the same job."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.rows import State
from undeterred.journal import jobs
from undeterred.journal.jobs import Job, PriorRun, Stage
from undeterred.journal.records import SYSTEM, Outcome

_CUT_OFF = (Outcome.KILLED, Outcome.LOST)
_HAS_RESULTS = sa.exists().where(t.series.c.trial_id == t.trials.c.id, t.series.c.group != SYSTEM)
# The rest of a provenance is dropped as it is read: a git diff may take half a megabyte.
_FACTS = (jobs.JOB, "command", jobs.INITIAL_HPARAMS)
# The version of the form in which settings are stored. Earlier releases recorded none.
_FORM = "form"


class _Run(NamedTuple):
    prior_run: PriorRun
    is_running: bool
    was_cut_off: bool


def choose(connection: sa.Connection, trial_ids: "sa.Select[Any]", job: Job) -> PriorRun | None:
    """Return the run to continue, or else the nearest one, with what is `differing`."""
    runs = _runs(connection, trial_ids.correlate(None), job)
    matching = [run for run in runs if not run.prior_run.differing and not _is_beside(run, job)]
    if matching:
        # Where the settings cannot tell yet, the command line is the best guess.
        return min(
            matching, key=lambda run: jobs.has_other_arguments(job, run.prior_run.job)
        ).prior_run
    match [run for run in runs if job.slurm and run.prior_run.job.slurm == job.slurm]:
        # A requeued job may have a new timestamp or seed. But one job may also make many runs.
        case [run] if run.was_cut_off or job.requeues > run.prior_run.job.requeues:
            return msgspec.structs.replace(run.prior_run, differing=[], is_requeued=True)
    passed_over = [run.prior_run for run in runs if run.prior_run.differing]
    return min(passed_over, key=lambda prior_run: len(prior_run.differing), default=None)


def provenance_of(job: Job) -> dict[str, Any]:
    """What an attempt keeps of its job, for later scripts to compare theirs with."""
    slurm = {"slurm": job.slurm, "requeues": job.requeues} if job.slurm else {}
    return {jobs.JOB: {_FORM: 2} | slurm | ({"given": job.given} if job.given else {})}


def _is_beside(run: _Run, job: Job) -> bool:
    """Whether a run is still going, under another command, with nothing to say that it is ours."""
    other = run.prior_run
    is_shown = bool(job.settings) and job.settings.keys() >= set(other.names)
    is_other_command = jobs.has_other_arguments(job, other.job, in_doubt=True)
    return run.is_running and not is_shown and is_other_command


def _runs(connection: sa.Connection, trial_ids: "sa.Select[Any]", job: Job) -> list[_Run]:
    """The latest first."""
    attempts = defaultdict(list)
    query = sa.select(*t.attempts.c["trial_id", "outcome", "provenance"]).order_by(t.attempts.c.id)
    for row in connection.execute(query.where(t.attempts.c.trial_id.in_(trial_ids))):
        if row.outcome != Outcome.REFUSED or row.trial_id not in attempts:
            known = row.provenance or {}
            facts = {key: known[key] for key in _FACTS if key in known}
            attempts[row.trial_id].append((row.outcome, facts))

    runs = []
    trials = sa.select(*t.trials.c["id", "state", "hparams"], _HAS_RESULTS.label("has_results"))
    trials = trials.where(t.trials.c.id.in_(trial_ids)).order_by(t.trials.c.id.desc())
    for trial in connection.execute(trials):
        outcomes, history = zip(*attempts[trial.id] or [(None, {})], strict=True)
        began = [facts.get(jobs.JOB, {}) for facts in history]
        initial = [f[jobs.INITIAL_HPARAMS] for f in history if jobs.INITIAL_HPARAMS in f]
        # A job that carries on another's, by id or by name, may be requeued in its turn.
        same_job = [facts for facts in began if facts.get("slurm") == job.slurm] or began
        has_worked = trial.has_results or trial.state == State.COMPLETED
        other = Job(
            stage=Stage.WORKING if has_worked else Stage.INIT,
            given=began[0].get("given"),
            settings=jobs.settings_in(initial[0] if initial else trial.hparams),
            argv=history[0].get("command", {}).get("argv"),
            slurm=same_job[-1].get("slurm"),
            requeues=same_job[-1].get("requeues", 0),
            is_older=_FORM not in began[0],
        )
        found = PriorRun(trial_id=trial.id, job=other, names=list(jobs.settings_in(trial.hparams)))
        found = msgspec.structs.replace(found, differing=jobs.differences(job, found))
        runs.append(_Run(found, trial.state == State.RUNNING, outcomes[-1] in _CUT_OFF))
    return runs

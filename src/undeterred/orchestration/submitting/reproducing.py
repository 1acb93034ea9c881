"""Run a trial again, as the one trial of a new experiment.

A trial that was continued is run in stages, each under the settings that it had then. The
experiment ends after each, and is continued just as the original was. A fork is forked again from
the checkpoint that it began with.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from undeterred.catalog.rows import (
    AttemptRow,
    CheckpointRow,
    ExperimentRow,
    ReportRow,
    State,
    TrialRow,
)
from undeterred.catalog.runs import forking, reproductions
from undeterred.catalog.runs.reproductions import Reproduction, reproduction_in
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.config import load_config
from undeterred.errors import CheckpointNotFound, UndeterredError
from undeterred.journal.records import TRAINING, VALIDATION, Outcome
from undeterred.journal.spec import AttemptSpec
from undeterred.orchestration.submitting import credentials, originals, submit
from undeterred.storage import snapshot
from undeterred.system.secrets import Secrets


class _Stage(NamedTuple):
    hparams: dict[str, Any]
    config: dict[str, Any]
    written_config: dict[str, Any]
    stop_after: tuple[str, int] | None = None


def begin(store: Store, trial_id: int, *, served: bool, warn: Callable[[str], None]) -> int:
    """Add a paused experiment that is ready for the first stage, and return its id."""
    trial = store.catalog.trial(trial_id)
    original = store.catalog.experiment(trial.experiment_id)
    _require_reproducible(store, trial, original)
    stages, source = _stages(store, trial), _source(store, trial, original)
    secrets = credentials.inherited(store.home, original, original.written_config)
    for stage in stages:
        remedy = "Give it to a fork with --config"
        secrets = credentials.completed(secrets, stage.written_config, remedy)
        loaded = load_config(secrets.revealed(stage.written_config))
        originals.inspect(loaded, original, served=served).enforce(warn)
    provenance = originals.provenance_of_run(original)
    if lineage := _lineage(original):
        provenance[forking.KEY] = lineage
    same = ("snapshot", "origin", "storage", "slots", "executor", "project_id", "test_mode")
    columns = {
        "name": f"{original.name} (reproduction of trial {trial.id})",
        **{column: getattr(original, column) for column in same},
        **_columns(trial, stages, 0, provenance, secrets),
    }
    hparams = columns["secrets"].hidden(stages[0].hparams, "hyperparameters")
    if lineage and source:
        again = forking.copy_trial(store, source, hparams, **columns)
        return store.catalog.trial(again).experiment_id
    columns["source_checkpoint"] = original.source_checkpoint
    return reproductions.add(store.database, trial, hparams, **columns)


def advance(store: Store, experiment_id: int) -> bool:
    """Make a reproduction that has completed a stage ready for the next, if there is one."""
    experiment = store.catalog.experiment(experiment_id)
    done = reproduction_in(experiment)
    if done is None or experiment.state is not State.COMPLETED:
        return False
    original = store.catalog.trial(done.trial_id)
    if original.uuid != done.trial_uuid:
        raise UndeterredError(f"Experiment {experiment_id} reproduces a trial of another store.")
    stages, number = _stages(store, original), done.stage + 1
    if number >= len(stages):
        return False
    (trial,) = store.catalog.trials(experiment_id)
    secrets = credentials.inherited(store.home, experiment, experiment.written_config)
    columns = _columns(original, stages, number, experiment.provenance or {}, secrets)
    hparams = columns["secrets"].hidden(stages[number].hparams, "hyperparameters")
    Supervision(store, experiment_id).reopen({trial.id: hparams}, **columns)
    return True


def _require_reproducible(store: Store, trial: TrialRow, experiment: ExperimentRow) -> None:
    if not experiment.managed or experiment.snapshot is None:
        raise _refusal(
            trial,
            "it was recorded by a script or imported, so its seeds and inputs are not stored. "
            f"Run it again yourself, and then: undeterred trial diff {trial.id} NEW_ID",
        )
    if trial.state is State.RUNNING:
        raise _refusal(trial, "it is still running. Pause it, or wait for it to end.")
    snapshot.require_sound(store.home, experiment.snapshot)


def _lineage(experiment: ExperimentRow) -> dict[str, Any] | None:
    return (experiment.provenance or {}).get(forking.KEY)


def _source(store: Store, trial: TrialRow, experiment: ExperimentRow) -> CheckpointRow | None:
    """The checkpoint that a fork or a warm start began with."""
    if experiment.source_checkpoint is None:
        return None
    try:
        source = store.checkpoints.get(experiment.source_checkpoint)
        submit.require_whole(store, source)
    except CheckpointNotFound as error:
        raise _refusal(trial, f"it needs the checkpoint that it began with. {error}") from None
    return source


def _columns(
    original: TrialRow,
    stages: Sequence[_Stage],
    number: int,
    provenance: dict[str, Any],
    secrets: Secrets,
) -> dict[str, Any]:
    stage = stages[number]
    mark = Reproduction(original.id, original.uuid, number, stage.stop_after)
    return {
        **credentials.columns(secrets, stage.config, stage.written_config),
        "provenance": {**provenance, reproductions.KEY: msgspec.to_builtins(mark)},
    }


def _stages(store: Store, trial: TrialRow) -> list[_Stage]:
    """Return the stages of a trial of which some result still shows."""
    experiment = store.catalog.experiment(trial.experiment_id)
    reports = [r for r in store.results.reports(trial.id) if r.group in (TRAINING, VALIDATION)]
    stages = []
    for attempts in _between_continuations(store, trial, experiment):
        last, spec = attempts[-1]
        stage = _Stage(trial.hparams, experiment.config, experiment.written_config)
        if spec is not None:
            stage = _Stage(spec.hparams, spec.config, spec.written_config or stage.written_config)
        own = [r for r in reports if attempts[0][0].number <= r.attempt <= last.number]
        if last.outcome is Outcome.COMPLETED and not (spec and spec.stop_after):
            stages.append(stage)
        elif own:
            stages.append(stage._replace(stop_after=_last_of(own)))
    if not stages:
        raise _refusal(trial, "it has not reported any metrics, so there is nothing to compare.")
    return stages


def _last_of(reports: Sequence[ReportRow]) -> tuple[str, int]:
    last = max(reports, key=lambda report: (report.step, report.group == VALIDATION))
    return last.group, last.step


def _between_continuations(
    store: Store, trial: TrialRow, experiment: ExperimentRow
) -> Iterator[list[tuple[AttemptRow, AttemptSpec | None]]]:
    """Its attempts, and what each was told, from the last that began with no checkpoint."""
    attempts = store.attempts.of_trial(trial.id)
    first = max((i for i, a in enumerate(attempts) if a.checkpoint_uuid is None), default=0)
    if _lineage(experiment):  # A fork's first attempt only holds what was copied.
        first = 1
    told = [(attempt, _spec_of(store, trial, attempt)) for attempt in attempts[first:]]
    was_continued = trial.continued_from not in (None, experiment.source_checkpoint)
    if was_continued and not all(spec for _, spec in told):
        raise _refusal(trial, "it was continued, and its earlier settings are not in this store.")
    starts = [i for i, (_, spec) in enumerate(told) if i == 0 or (spec and spec.is_continued)]
    return (told[start:end] for start, end in itertools.pairwise([*starts, len(told)]))


def _spec_of(store: Store, trial: TrialRow, attempt: AttemptRow) -> AttemptSpec | None:
    path = store.home.attempt_spec(trial.id, attempt.number)
    return AttemptSpec.load(str(path)) if path.exists() else None


def _refusal(trial: TrialRow, reason: str) -> UndeterredError:
    return UndeterredError(f"Trial {trial.id} cannot be reproduced: {reason}")

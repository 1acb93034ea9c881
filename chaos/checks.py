"""What must hold, whatever was done. Each check yields a sentence for each violation."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from chaos.ledger import Ledger
from chaos.trials import core_script, tracked
from chaos.trials.witness import Point
from undeterred.catalog import schema as t
from undeterred.catalog.rows import CheckpointRow, State, TrialRow
from undeterred.catalog.series import decode_chunk
from undeterred.catalog.store import Store


@dataclass(frozen=True)
class Result:
    """All of a trial that must not depend on what befell it."""

    hparams: dict[str, Any]
    # By group and name, each point's step and the bits of its value.
    curves: dict[tuple[str, str], tuple[list[int], bytes]]
    # By step, the names of each listed checkpoint's files and a hash of its weights.
    checkpoints: dict[int, tuple[list[str], str]]


def results(store: Store, ledger: Ledger) -> dict[int, Result]:
    """By the trial's number in its search."""
    found = {}
    for trial in _searched(store):
        names = [key for key in store.results.series_names(trial.id) if key[0] != "system"]
        series = {key: store.results.series(trial.id, *key) for key in names}
        found[trial.number] = Result(
            trial.hparams,
            {key: (points.step.tolist(), points.value.tobytes()) for key, points in series.items()},
            {
                row.step: (sorted(row.files), _weights_in(store.home.locate(row.location)))
                for row in store.checkpoints.of_trial(trial.id)
                if row.uuid not in ledger.corrupted and _is_whole(store, row)
            },
        )
    return found


def violations(
    store: Store, ledger: Ledger, acknowledged: set[Point], twin: dict[int, Result]
) -> list[str]:
    """Of a search that has ended."""
    return [
        *endings(store, ledger),
        *points(store, ledger, acknowledged),
        *checkpoints(store, ledger),
        *twins(results(store, ledger), twin),
    ]


def points(store: Store, ledger: Ledger, acknowledged: set[Point]) -> Iterator[str]:
    """The points that are lost must be exactly those that were cut."""
    lost, cut = acknowledged - _stored_points(store), acknowledged & cut_points(store, ledger)
    if unexplained := lost - cut:
        yield f"{len(unexplained)} acknowledged points are lost, such as {min(unexplained)}."
    if survivors := cut - lost:
        yield f"{len(survivors)} points were cut, yet are there, such as {min(survivors)}."


def cut_points(store: Store, ledger: Ledger) -> set[Point]:
    writers = _writers(store)
    return {
        Point(*writers[uuid], *p) for uuid in ledger.cut.keys() & writers for p in ledger.cut[uuid]
    }


def checkpoints(store: Store, ledger: Ledger) -> Iterator[str]:
    """It may be called while the search runs."""
    for trial in _searched(store):
        for row in store.checkpoints.of_trial(trial.id):
            if row.uuid in ledger.corrupted or _is_whole(store, row):
                continue
            if store.checkpoints.get(row.uuid).files:  # Unless retention has just removed it.
                yield f"Checkpoint {row.uuid} of trial {trial.id} is listed, but is not whole."
        for attempt in store.attempts.of_trial(trial.id):
            if attempt.started > ledger.corrupted.get(attempt.checkpoint_uuid or "", math.inf):
                yield f"Trial {trial.id} resumed from corrupt checkpoint {attempt.checkpoint_uuid}."
    with store.database.reading() as connection:
        marked = set(connection.scalars(sa.select(t.checkpoints.c.uuid).filter_by(state="ERROR")))
    for uuid in marked - ledger.corrupted.keys():
        yield f"Checkpoint {uuid} was found damaged, though it was left alone."


def twins(broken: dict[int, Result], unbroken: dict[int, Result]) -> Iterator[str]:
    if broken.keys() != unbroken.keys():
        yield f"The search made {len(broken)} trials, and its twin {len(unbroken)}."
    for number in sorted(broken.keys() & unbroken.keys()):
        own, twin, who = broken[number], unbroken[number], f"The search's trial number {number}"
        if own.hparams != twin.hparams:
            yield f"{who} has other hyperparameters than its twin."
        for key in sorted(own.curves.keys() | twin.curves.keys()):
            if own.curves.get(key) != twin.curves.get(key):
                yield f"{who} has another {' '.join(key)} curve than its twin."
        for step in sorted({*own.checkpoints, max(twin.checkpoints)}):
            if own.checkpoints.get(step) != twin.checkpoints.get(step):
                yield f"{who} does not have its twin's checkpoint at step {step}."


def endings(store: Store, ledger: Ledger) -> Iterator[str]:
    experiments = store.catalog.experiments()
    # A script that gave up waiting for the server leaves a journal, which may then be cut.
    were_cut = {name for uuid, (name, _) in _writers(store).items() if uuid in ledger.cut}
    finished = set(ledger.finished_scripts) - were_cut
    for name in finished - {experiment.name for experiment in experiments}:
        yield f"{name} finished, but is not in the store."
    for experiment in experiments:
        must_complete = experiment.managed or experiment.name in finished
        trials = store.catalog.trials(experiment.id)
        for state in {experiment.state, *(trial.state for trial in trials)} - {State.COMPLETED}:
            if must_complete or not state.is_final:
                yield f"Experiment {experiment.id}, or a trial of it, is left {state.value}."
        for trial in trials:
            if trial.restarts > (kills := ledger.kills[trial.id]):
                yield f"Trial {trial.id} counts {trial.restarts} restarts for {kills} kills."
            if experiment.name in finished and (
                store.results.series(trial.id, "training", "loss").value.tolist() != tracked.CURVE
            ):
                yield f"{experiment.name} has another curve than it logged."


def _searched(store: Store) -> list[TrialRow]:
    searches = [row for row in store.catalog.experiments() if row.managed]
    return [trial for search in searches for trial in store.catalog.trials(search.id)]


def _writers(store: Store) -> dict[str, tuple[str, int]]:
    """By attempt's UUID, its writer and number as a witness gives them."""
    query = sa.select(
        *t.attempts.c["uuid", "trial_id", "number"], *t.experiments.c["name", "managed"]
    )
    with store.database.reading() as connection:
        rows = connection.execute(query.select_from(t.attempts.join(t.trials).join(t.experiments)))
        return {r.uuid: (str(r.trial_id) if r.managed else r.name, r.number) for r in rows}


def _stored_points(store: Store) -> set[Point]:
    """With those that a rollback has hidden, which no reader is shown."""
    query = sa.select(t.attempts.c.uuid, *t.series.c["group", "name"], t.chunks.c.data)
    query = query.join_from(t.chunks, t.series).join(
        t.attempts, t.attempts.c.id == t.chunks.c.attempt_id
    )
    writers, stored = _writers(store), set()
    with store.database.reading() as connection:
        for uuid, group, name, data in connection.execute(query):
            series = decode_chunk(data)
            for step, value in zip(series.step.tolist(), series.value.tolist(), strict=True):
                stored.add(Point(*writers[uuid], group, name, step, value))
    return stored


def _is_whole(store: Store, checkpoint: CheckpointRow) -> bool:
    folder = store.home.locate(checkpoint.location)
    try:
        return bool(checkpoint.files) and all(
            hashlib.sha256((folder / name).read_bytes()).hexdigest() == file.sha256
            for name, file in checkpoint.files.items()
            if not name.endswith("/")
        )
    except FileNotFoundError:
        return False


def _weights_in(folder: Path) -> str:
    if (plain := folder / core_script.WEIGHTS_FILE).exists():
        return hashlib.sha256(plain.read_bytes()).hexdigest()
    import torch

    (model,) = torch.load(folder / "state_dict.pth", weights_only=False)["models_state_dict"]
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in model.values())).hexdigest()

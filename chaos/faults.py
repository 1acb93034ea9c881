"""The faults. Each returns whether it landed, and only then does it count."""

import os
import random
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from chaos import journals, processes
from chaos.stage import Stage
from undeterred.catalog.rows import AttemptRow, CheckpointState

# Longer than a supervisor lets a journal lie unread.
_INGESTING_SECONDS = 0.6
_LONGEST_FULL_SECONDS = 5


def kill_rank(stage: Stage, dice: random.Random) -> bool:
    if not (running := _running(stage)):
        return False
    attempt, family = dice.choice(running)
    ranks = [process for process in family if not processes.descendants(process)]
    has_landed = processes.kill(dice.sample(ranks, min(len(ranks), 1)))
    stage.ledger.kills[attempt.trial_id] += has_landed
    return has_landed


def kill_supervisor(stage: Stage, dice: random.Random) -> bool:
    return processes.kill(_supervisor(stage))


def kill_server(stage: Stage, dice: random.Random) -> bool:
    server = [p for p in processes.descendants() if stage.server and p.pid == stage.server.pid]
    return processes.kill(server)


def fill_disk(stage: Stage, dice: random.Random) -> bool:
    """It has landed if the supervisor had to stop."""
    assert stage.disk is not None
    if not (supervisor := _supervisor(stage)):
        return False
    spare_blocks, give_up = dice.randrange(8), time.monotonic() + _LONGEST_FULL_SECONDS
    stage.disk.fill(spare_blocks)
    while processes.is_alive(supervisor[0]) and time.monotonic() < give_up:
        time.sleep(0.05)
        stage.disk.fill(spare_blocks)  # Retention makes room.
    has_stopped = not processes.is_alive(supervisor[0])
    stage.disk.free()
    experiment = stage.experiment()
    return has_stopped and experiment is not None and not experiment.state.is_final


def truncate_journals(stage: Stage, dice: random.Random) -> bool:
    """A power cut: everything dies at once, and the files lose their ends."""
    if not _running(stage):
        return False
    processes.freeze(processes.descendants())
    processes.kill_all()
    return journals.truncate_all(stage, dice)


def corrupt_checkpoint(stage: Stage, dice: random.Random) -> bool:
    """It has landed if the trial, which is killed, has none newer to resume from."""
    if not (running := _running(stage)):
        return False
    attempt, family = dice.choice(running)
    with stage.store() as store:
        if not store.checkpoints.of_trial(attempt.trial_id):
            return False
    is_frozen = processes.freeze(family)
    time.sleep(_INGESTING_SECONDS)
    with stage.store() as store:
        latest = store.checkpoints.of_trial(attempt.trial_id)[-1]
    if is_frozen:
        # A folder or an empty `__init__.py` has no byte to damage, and metadata may be edited.
        name = dice.choice([n for n, f in latest.files.items() if f.size and n != "metadata.json"])
        dice.choice([_flip, _shorten, _remove])(stage.home.locate(latest.location) / name, dice)
        stage.ledger.corrupted[latest.uuid] = time.time()
    stage.ledger.kills[attempt.trial_id] += processes.kill(family)
    if not is_frozen:
        return False

    def next_attempt() -> list[AttemptRow]:
        with stage.store() as store:
            return store.attempts.of_trial(attempt.trial_id)[attempt.number :]

    stage.wait(next_attempt)
    with stage.store() as store:
        was_noticed = store.checkpoints.get(latest.uuid).state is CheckpointState.ERROR
    was_used = any(later.checkpoint_uuid == latest.uuid for later in next_attempt())
    return was_noticed or was_used


Fault = Callable[[Stage, random.Random], bool]
FAULTS: dict[str, Fault] = {
    "kill a rank": kill_rank,
    "kill a supervisor": kill_supervisor,
    "kill the server": kill_server,
    "fill the disk": fill_disk,
    "truncate journals": truncate_journals,
    "corrupt the latest checkpoint": corrupt_checkpoint,
}


def possible_on(stage: Stage) -> list[str]:
    needs = {kill_server: stage.scenario.is_served, fill_disk: stage.disk is not None}
    return [kind for kind, fault in FAULTS.items() if needs.get(fault, True)]


def _supervisor(stage: Stage) -> list[psutil.Process]:
    experiment = stage.experiment()
    return processes.own_among([experiment.supervisor] if experiment else [])


def _running(stage: Stage) -> list[tuple[AttemptRow, list[psutil.Process]]]:
    """Each attempt that has a supervisor, with all its processes."""
    found = []
    for attempt in stage.open_attempts() if _supervisor(stage) else []:
        if roots := processes.own_among(attempt.processes):
            found.append((attempt, [p for r in roots for p in (r, *processes.descendants(r))]))
    return found


def _flip(path: Path, dice: random.Random) -> None:
    data = bytearray(path.read_bytes())
    data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)
    path.write_bytes(data)


def _shorten(path: Path, dice: random.Random) -> None:
    os.truncate(path, dice.randrange(path.stat().st_size))


def _remove(path: Path, dice: random.Random) -> None:
    path.unlink()

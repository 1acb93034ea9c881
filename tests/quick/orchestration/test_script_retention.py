"""Default retention spares what an unfinished script may read back."""

import shutil
import types

import pytest

from undeterred import core
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.journal.records import Outcome
from undeterred.journal.spec import AttemptSpec
from undeterred.orchestration import control
from undeterred.service.submitting import submit

NO_COUNTS = {"checkpoint_storage": None}


def paused_after_saving(project, steps, *, by_script=True, metadata=None, **settings):
    """A managed trial that saved 1,000 bytes at each step. The last is its best."""
    store = Store()
    submit(store.home, Draft.read(project.config(**settings)), project.folder)
    attempt = store.attempts.start(store.catalog.add_trial(1, 0, {}, 1))
    known = {"home": str(store.home.root), "experiment_id": 1, "trial_id": 1, "managed": True}
    spec = AttemptSpec(
        **known, uuid=attempt.uuid, number=1, seed=1, hparams={}, config={}, snapshot=None
    )
    uuids = []
    with core.Context(spec, core.DummyDistributedContext()) as context:
        for step in range(1, steps + 1):
            context.train.report_validation_metrics(step, {"validation_error": -step})
            described = {"steps_completed": step, **(metadata(uuids) if metadata else {})}
            with context.checkpoint.store_path(described, _by_script=by_script) as (folder, uuid):
                (folder / "weights").write_bytes(bytes(1000))
            uuids.append(uuid)
    store.attempts.end(attempt, Outcome.PREEMPTED, State.PAUSED)
    return store


def kept(store):
    store.retention.apply(1)
    return [checkpoint.step for checkpoint in store.checkpoints.of_trial(1)]


@pytest.mark.parametrize("end", [control.cancel, control.kill_trial])
def test_they_outlast_a_pause_but_not_the_trial(project, end):
    store = paused_after_saving(project, 4, **NO_COUNTS)
    assert kept(store) == [1, 2, 3, 4]
    end(store, 1)
    assert [checkpoint.step for checkpoint in store.checkpoints.of_trial(1)] == [4]


def test_a_chosen_count_wins_even_if_it_is_the_default(project):
    assert kept(paused_after_saving(project, 4, checkpoint_storage={"save_trial_latest": 1})) == [4]


def test_our_callbacks_checkpoints_go_unless_the_latest_depends_on_them(project):
    def first(uuids):
        return {"depends_on": [*uuids[:1], "unknown"]}

    store = paused_after_saving(project, 4, by_script=False, metadata=first, **NO_COUNTS)
    assert kept(store) == [1, 4]


def test_the_oldest_go_once_they_take_half_of_the_room(project, monkeypatch):
    store = paused_after_saving(project, 6, **NO_COUNTS)
    # Without the five that are spared there would be about 6,500 bytes, and three fit in half.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1500))
    assert kept(store) == [3, 4, 5, 6]
    assert sum("is deleted" in line.text for line in store.results.logs(1)) == 2

"""A trial whose latest checkpoint is damaged goes back to the one before."""

import errno
import os
import shutil
import threading

import pytest
from support import local_store, undeterred, wait_until

from undeterred import client, core
from undeterred.catalog.results import integrity
from undeterred.errors import CheckpointNotFound
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.recovery import CheckpointVerifier
from undeterred.storage import files

STATE = "no_op_checkpoint"
CURVE = [0.9 ** (1 + batch // 10) for batch in range(100)]


def flip(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1  # Another digit, which would load without complaint.
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


class Notices(Observer, list):
    notice = list.append


@pytest.fixture
def saved():
    """Four checkpoints of one script, oldest first, and their folders."""
    with core.init() as context:
        for step in (10, 20, 30, 40):
            with context.checkpoint.store_path({"steps_completed": step}) as (folder, _):
                (folder / STATE).write_text(f"[{step}]")
                (folder / "extra").write_text("optional")
    store = local_store()
    rows = store.checkpoints.of_trial(1)
    return store, rows, [store.home.locate(row.location) for row in rows]


def inspect(store):
    notices = Notices()
    verifier = CheckpointVerifier(store, notices)
    wait_until(lambda: verifier.is_verified(1))
    return [row.step for row in store.checkpoints.of_trial(1)], "\n".join(notices)


def test_a_trial_falls_back_and_ends_as_an_unbroken_one(project):
    project.run(
        check=False,
        hyperparameters={"fail_at_step": 9},
        scheduling_unit=10,
        min_checkpoint_period={"batches": 20},
        min_validation_period={"batches": 20},
    )
    store = local_store()
    rows = store.checkpoints.of_trial(1)
    assert [row.step for row in rows] == [20, 40, 60, 80]
    folders = [store.home.locate(row.location) for row in rows]
    flip(folders[3] / STATE)
    (folders[2] / STATE).unlink()

    result = undeterred("experiment", "continue", 1, "--follow-first-trial")
    trial = client.get_trial(1)
    client.get_experiment(1).wait(0.05)
    trial.reload()

    assert result.returncode == 0
    assert store.attempts.of_trial(1)[-1].checkpoint_uuid == rows[1].uuid
    assert (trial.series("loss").value.tolist(), trial.restarts) == (CURVE, 0)
    assert trial.series("validation_error").step.tolist() == [20, 40, 60, 80, 100]
    listed = {checkpoint.uuid for checkpoint in trial.list_checkpoints()}
    assert len(listed) == 5
    log = "".join(trial.logs())
    for row, folder in zip(rows[2:], folders[2:], strict=True):
        assert row.uuid not in listed
        assert client.get_checkpoint(row.uuid).state.name == "ERROR"
        assert f"Checkpoint {row.uuid} of trial 1, at step {row.step}, is damaged" in log
        assert (folder / "metadata.json").exists()


@pytest.mark.parametrize("harm", [flip, truncate, os.unlink, lambda p: shutil.rmtree(p.parent)])
def test_each_kind_of_damage_is_found(saved, harm):
    store, rows, folders = saved
    harm(folders[3] / STATE)
    steps, said = inspect(store)
    assert steps == [10, 20, 30]
    assert str(folders[3]) in said
    assert f"falls back to checkpoint {rows[2].uuid}, at step 30" in said


def test_with_nothing_sound_a_trial_starts_again_and_only_the_user_deletes(saved, tmp_path):
    store, rows, folders = saved
    for folder in folders:
        flip(folder / STATE)
    steps, said = inspect(store)
    assert steps == []
    assert "starts from the beginning" in said

    store.retention.set_counts(1, {"save_trial_latest": 0, "save_trial_best": 0})
    assert store.retention.apply(1) == []
    damaged = client.get_checkpoint(rows[3].uuid)
    damaged.remove_files(["extra"])
    assert damaged.state.name == "ERROR"
    with pytest.raises(CheckpointNotFound, match="is damaged"):
        client.create_model("m").register_version(damaged.uuid)
    undeterred("export", 1, "--output", tmp_path / "archive")
    damaged.delete()
    assert [folder.exists() for folder in folders] == [True, True, True, False]


def test_edited_metadata_and_removed_files_are_no_damage(saved):
    store, rows, folders = saved
    checkpoint = client.get_checkpoint(rows[3].uuid)
    checkpoint.add_metadata({"note": "good"})
    checkpoint.write_metadata_file(folders[3] / "metadata.json")
    checkpoint.remove_files(["extra"])
    assert inspect(store) == ([10, 20, 30, 40], "")
    # Nor is a finding that was made before the removal.
    assert store.checkpoints.mark_damaged(rows[3], "extra is missing.") is None
    truncate(folders[3] / "metadata.json")
    assert inspect(store)[0] == [10, 20, 30]


def test_storage_that_is_out_of_reach_is_no_damage(saved):
    store, _, folders = saved
    storage = folders[0].parent
    storage.rename(storage.with_name("unmounted"))
    storage.mkdir()
    steps, said = inspect(store)
    assert steps == [10, 20, 30, 40]
    assert "may not be mounted" in said


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
def test_a_file_that_cannot_be_read_is_no_damage(saved, monkeypatch, code):
    def refuse(path):  # A file's mode would not stop root.
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(files, "digest", refuse)
    steps, said = inspect(saved[0])
    assert steps == [10, 20, 30, 40]
    assert os.strerror(code) in said


def test_a_slow_inspection_holds_up_no_other_trial(saved, monkeypatch):
    store, _, _ = saved
    may_finish = threading.Event()
    monkeypatch.setattr(integrity, "flaw_in", lambda *_: may_finish.wait() and None)
    verifier = CheckpointVerifier(store, Observer())
    assert not verifier.is_verified(1)
    assert verifier.is_verified(2)
    may_finish.set()
    wait_until(lambda: verifier.is_verified(1))

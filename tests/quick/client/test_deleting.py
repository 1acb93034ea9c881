import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from recording import open_trial, record_scores, save, saved_steps, uuid_at
from support import local_store

from undeterred import client
from undeterred.catalog import schema
from undeterred.errors import CheckpointNotFound, NotFoundException, UndeterredError
from undeterred.storage import files, snapshot


def test_a_checkpoint_removed_by_hand_is_warned_of_and_the_delete_finishes(home, caplog):
    record_scores([1, 2])
    lost = uuid_at(1, 1)
    shutil.rmtree(home / "checkpoints" / lost)
    client.get_experiment(1).delete()
    (warning,) = caplog.messages
    assert f"{lost} was already gone" in warning
    assert client.list_experiments() == [] and saved_steps(1) == []


def test_an_experiment_leaves_nothing_behind_and_its_ids_are_not_reused(home, project, reached_by):
    project.write("train.py", "pass")
    store = local_store()
    code = snapshot.save(store.home, snapshot.list_code(project.folder))
    for _ in range(2):
        record_scores([1], snapshot=code)
    locked = home / "trials" / "2" / "work" / "locked"
    locked.mkdir(parents=True)
    (locked / "data").symlink_to(project.folder)
    locked.chmod(0o500)

    client.get_experiment(2).delete()
    assert saved_steps(1) == [1] and snapshot.archive(store.home, code).exists()
    client.get_experiment(1).delete()
    for folder in ("trials", "checkpoints", "snapshots"):
        assert list((home / folder).iterdir()) == []
    assert (project.folder / "train.py").exists()
    with store.database.reading() as connection:
        tables = schema.tables.tables.items()
        filled = {name for name, table in tables if connection.execute(sa.select(table)).first()}
    accounts = ["users", "tokens"] if reached_by == "http" else []
    assert filled == {"workspaces", "projects", *accounts}
    with pytest.raises(NotFoundException):
        client.get_trial(1)
    assert client.get_trial(record_scores([])).experiment_id == 3


def test_what_a_running_trial_needs_is_refused_except_to_the_trial_itself():
    with open_trial() as context:
        older, newer = save(context, 1), save(context, 2)
        experiment = client.get_experiment(1)
        for delete in (experiment.delete, experiment.delete_tensorboard_files):
            with pytest.raises(UndeterredError, match="Experiment 1 is running"):
                delete()
        with pytest.raises(UndeterredError, match=f"{newer} is what trial 1 would resume from"):
            client.get_checkpoint(newer).delete()
        client.get_checkpoint(older).delete()
        context.checkpoint.delete(newer)
        assert saved_steps(1) == []


def test_a_registered_checkpoint_is_refused_by_every_way_of_deleting():
    record_scores([1])
    checkpoint = client.get_trial(1).top_checkpoint()
    model = client.create_model("net")
    model.register_version(checkpoint.uuid)
    with open_trial() as context:
        for delete in (
            checkpoint.delete,
            lambda: checkpoint.remove_files(["weights"]),
            lambda: context.checkpoint.delete(checkpoint.uuid),
            client.get_experiment(1).delete,
        ):
            with pytest.raises(UndeterredError, match="version 1 of model 'net'"):
                delete()
    model.delete()
    assert saved_steps(1) == [1]
    checkpoint.delete()
    assert checkpoint.state is client.CheckpointState.DELETED and saved_steps(1) == []


@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("*.opt", {"net.pt", "state/", "state/b.opt"}),
        ("**/*.opt", {"net.pt", "state/"}),
        ("state", {"net.pt", "a.opt"}),
    ],
)
def test_some_files_can_be_removed_and_the_rest_downloaded(home, tmp_path, glob, left):
    with open_trial() as context:
        uuid = save(context, 1, {"net.pt": "w", "a.opt": "a", "state/b.opt": "b"})
    client.get_checkpoint(uuid).remove_files([glob])
    checkpoint = client.get_trial(1).top_checkpoint()
    assert checkpoint.state is client.CheckpointState.PARTIALLY_DELETED
    for folder in (home / "checkpoints" / uuid, Path(checkpoint.download(tmp_path / "copy"))):
        assert set(files.listing(folder)) == set(checkpoint.resources) == {*left, "metadata.json"}
    checkpoint.remove_files(["**/*"])
    assert checkpoint.state is client.CheckpointState.DELETED and saved_steps(1) == []


@pytest.mark.parametrize("glob", ["wieghts", "../*", "metadata.json", ""])
def test_a_glob_that_matches_nothing_removes_nothing(glob):
    record_scores([1])
    with pytest.raises(CheckpointNotFound, match="no file to remove"):
        client.get_trial(1).top_checkpoint().remove_files(["weights", glob])
    assert "weights" in client.get_trial(1).top_checkpoint().resources


def test_tensorboard_files_go_alone():
    with open_trial() as context:
        events = context.train.get_tensorboard_path() / "events"
        events.write_text("")
        save(context, 1)
    client.get_experiment(1).delete_tensorboard_files()
    assert not events.exists() and saved_steps(1) == [1]

import json
import pickle
import shutil
import uuid
from pathlib import Path

import pytest

from undeterred import client
from undeterred.errors import CheckpointNotFound, StorageError
from undeterred.storage import files

CONFIG = {
    "name": "digits",
    "searcher": {"name": "random", "metric": "accuracy", "smaller_is_better": False},
    "checkpoint_storage": {"type": "s3", "secret_key": "hunter2"},
}


def write(root, files):
    folder = root / str(uuid.uuid4())
    for name, content in {"state_dict.pth": b"weights", "code/model.py": b"", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        encode = pickle.dumps if name.endswith(".pkl") else lambda data: json.dumps(data).encode()
        (folder / name).write_bytes(content if isinstance(content, bytes) else encode(content))
    return folder


def recent(root, trial_id, step, **state):
    load_data = {"trial_type": "PyTorchTrial", "experiment_config": CONFIG, "hparams": {"lr": 0.1}}
    files = {
        "load_data.json": load_data,
        "metadata.json": {"steps_completed": step},
        "trial_state.pkl": {"trial_id": trial_id, "batches_trained": step, **state},
    }
    return write(root, files)


def old(root, step, accuracy):
    metadata = {
        "experiment_config": CONFIG,
        "hparams": {"lr": 0.5},
        "experiment_id": 12,
        "validation": {"metrics": {"validationMetrics": {"accuracy": accuracy}}},
    }
    position = {"trial_id": 340, "latest_batch": step}
    return write(root, {"metadata.json": metadata, "workload_sequencer.pkl": position})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "determined"


def test_checkpoints_at_any_depth_are_grouped_into_trials_and_keep_their_uuids(source):
    late, early = recent(source / "a" / "b", 7, 200), recent(source, 7, 100)
    other = recent(source, 8, 50)

    client.import_checkpoints(source)

    (experiment,) = client.list_experiments()
    assert (experiment.name, experiment.state.name) == ("digits", "COMPLETED")
    first, second = experiment.list_trials()
    assert first.metadata == {"determined": {"experiment_id": None, "trial_id": 7}}
    assert first.hparams == {"lr": 0.1}
    assert [c.uuid for c in first.list_checkpoints()] == [early.name, late.name]
    assert [c.uuid for c in second.list_checkpoints()] == [other.name]


def test_importing_again_adds_what_is_new_and_keeps_ranks_and_the_latest(source):
    best, latest = old(source, 200, 0.9), old(source, 300, 0.7)
    client.import_checkpoints(source)
    earliest = old(source, 100, 0.8)

    result = client.import_checkpoints(source)

    assert ([c.uuid for c in result.added], len(result.present)) == ([earliest.name], 2)
    trial = client.get_trial(1)
    assert trial.metadata == {"determined": {"experiment_id": 12, "trial_id": 340}}
    assert [c.uuid for c in trial.list_checkpoints()] == [best.name, earliest.name, latest.name]
    assert trial.select_checkpoint(latest=True).uuid == latest.name
    assert trial.series("accuracy").step.tolist() == [100, 200, 300]


def test_copies_hold_no_secret_and_the_originals_outlive_them_unchanged(source, home, tmp_path):
    recent(source, 7, 100), old(source, 100, 0.5)
    before = contents(source)

    for checkpoint in client.import_checkpoints(source).added:
        folder = Path(checkpoint.download(tmp_path / "out" / checkpoint.uuid))
        assert (folder / "state_dict.pth").read_bytes() == b"weights"
    assert not any(b"hunter2" in c for c in (contents(home) | contents(tmp_path / "out")).values())

    for experiment in client.list_experiments():
        experiment.delete()
    assert contents(home / "checkpoints") == {}
    assert contents(source) == before


def test_pickled_code_does_not_run(source, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    client.import_checkpoints(recent(source, 7, 100, extra=Touch()))

    assert client.get_trial(1).metadata["determined"]["trial_id"] == 7
    assert not (tmp_path / "ran").exists()


def test_broken_and_unrelated_folders_are_named_and_skipped(source):
    good = recent(source, 7, 100)
    (source / "logs" / "monday").mkdir(parents=True)
    expected = {
        source / "logs": "holds no checkpoint",
        write(source, {"metadata.json": b"{"}): "metadata.json",
        write(source, {"trial_state.pkl": b"\x80"}): "trial_state.pkl",
        write(source, {"state_dict.pth": b"PK\x03\x04"}): "cut short",
        write(source, {"metadata.json": {"steps_completed": "many"}}): "whole number",
        write(source, {"metadata.json": {"experiment_config": {"searcher": 3}}}): "searcher",
        shutil.copytree(good, source / "renamed"): "UUID",
        shutil.copytree(good, source / "twice" / good.name): "same UUID",
    }

    result = client.import_checkpoints(source)

    assert [c.uuid for c in result.added] == [good.name]
    assert result.skipped.keys() == expected.keys()
    assert all(words in result.skipped[folder] for folder, words in expected.items())
    with pytest.raises(CheckpointNotFound, match="Found no checkpoint"):
        client.import_checkpoints(source / "logs")


def test_an_original_that_lies_where_its_copy_would_go_is_left_alone(home):
    original = recent(home / "checkpoints", 7, 100)
    before = contents(original)

    assert list(client.import_checkpoints(original).skipped) == [original]
    assert contents(original) == before


def test_a_failed_copy_leaves_nothing_and_can_be_repeated(source, home, monkeypatch):
    original = recent(source, 7, 100)

    def fill_the_disk(target, _):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="full"):
        patch.setattr(files, "write", fill_the_disk)
        client.import_checkpoints(source)
    assert list((home / "checkpoints").iterdir()) == []

    client.import_checkpoints(source)
    assert [c.uuid for c in client.get_trial(1).list_checkpoints()] == [original.name]


def test_an_import_is_a_warm_start_even_for_a_trial_with_its_original_id(project, source):
    project.run()
    saved = client.get_trial(1).select_checkpoint(latest=True)
    folder = Path(saved.download(source / str(uuid.uuid4())))
    position = {"trial_id": 3, "batches_trained": 100}
    (folder / "trial_state.pkl").write_bytes(pickle.dumps(position))
    client.import_checkpoints(source)

    project.run(searcher={"source_trial_id": 2})

    log = "".join(client.get_trial(3).iter_logs())
    assert f"Starting from the state in checkpoint {folder.name}, at step 0" in log

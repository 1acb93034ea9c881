import json
import tarfile
from pathlib import Path

import pytest
from recording import open_trial, save
from support import local_store

from undeterred import client
from undeterred.errors import CheckpointNotFound, NotFoundException, StorageError
from undeterred.storage import snapshot


def saved(step, files):
    with open_trial() as context:
        return client.get_checkpoint(save(context, step, files))


def contents(folder):
    paths = Path(folder).rglob("*")
    return {str(path.relative_to(folder)): path.read_text() for path in paths if path.is_file()}


def test_the_default_folder_comes_back_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = saved(7, {"weights": "w", "code/model.py": "m"})
    folder = checkpoint.download()
    assert folder == f"checkpoints/{checkpoint.uuid}"
    assert Path(folder + "/code/model.py").read_text() == "m"
    assert json.loads(contents(folder)["metadata.json"]) == {"steps_completed": 7}
    assert checkpoint.resources["weights"] == 1


@pytest.mark.parametrize(
    ("step", "files"),
    [
        (2, {"weights": "two"}),
        (1, {"weights": "two"}),
        (2, {"weights": "one"}),
        (1, {"other": "one"}),
    ],
)
def test_a_folder_that_holds_another_checkpoint_is_refused(tmp_path, step, files):
    folder = saved(1, {"weights": "one"}).download(tmp_path / "out")
    before = contents(folder)
    with pytest.raises(StorageError, match="holds another checkpoint"):
        saved(step, files).download(folder)
    assert contents(folder) == before


def test_the_same_checkpoint_can_be_downloaded_again(tmp_path):
    checkpoint = saved(1, {"weights": "w", "optimizer": "o"})
    folder = Path(checkpoint.download(tmp_path / "out"))
    whole = contents(folder)
    (folder / "optimizer").unlink()
    checkpoint.download(folder)
    assert contents(folder) == whole
    (folder / "notes.txt").write_text("mine")
    checkpoint.download(folder)
    assert contents(folder) == {**whole, "notes.txt": "mine"}


def test_downloads_carry_metadata_that_was_edited_later(tmp_path):
    checkpoint = saved(1, {"weights": "w"})
    other_handle = client.get_checkpoint(checkpoint.uuid)
    checkpoint.add_metadata({"a": 1, "b": 2})
    checkpoint.download(tmp_path / "out")
    other_handle.add_metadata({"c": (3,)})
    other_handle.remove_metadata(["a", "absent"])
    expected = {"steps_completed": 1, "b": 2, "c": [3]}
    assert json.loads(contents(checkpoint.download(tmp_path / "out"))["metadata.json"]) == expected
    other_handle.write_metadata_file(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == expected


def test_damage_in_the_store_is_never_handed_on(tmp_path, home):
    checkpoint = saved(1, {"a": "fine", "weights": "w"})
    stored = home / "checkpoints" / checkpoint.uuid
    with pytest.raises(StorageError, match="is stored"):
        checkpoint.download(stored)
    (stored / "weights").write_text("x")
    with pytest.raises(StorageError, match="has changed"):
        checkpoint.download(tmp_path / "out")
    assert contents(tmp_path / "out") == {}
    (stored / "weights").unlink()
    with pytest.raises(CheckpointNotFound, match="has lost"):
        checkpoint.download(tmp_path / "out")


def test_download_code(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "model.py").write_text("pass")
    open_trial(
        snapshot=snapshot.save(local_store().home, snapshot.list_code(tmp_path / "code"))
    ).close()
    with tarfile.open(client.get_experiment(1).download_code(tmp_path / "out")) as archive:
        assert archive.getnames() == ["model.py"]
    open_trial().close()
    with pytest.raises(NotFoundException, match="without its code"):
        client.get_experiment(2).download_code(tmp_path)

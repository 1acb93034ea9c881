import os
import venv

import pytest

from undeterred.catalog.store import Store
from undeterred.errors import InvalidExperimentException
from undeterred.storage import snapshot
from undeterred.system.home import Home


def names(project):
    return list(snapshot.list_code(project.folder).sizes)


def test_stores_environments_and_checkpoints_stay_out(project):
    project.write("train.py", "")
    project.write("lib/metadata.json", '{"author": "nobody"}')
    project.write("checkpoints/abc/metadata.json", '{"steps_completed": 3}')
    project.write("checkpoints/abc/state_dict.pth", "weights")
    Store(Home(project.folder / "results"))
    venv.create(project.folder / "any name", symlinks=True)
    listing = snapshot.list_code(project.folder)
    assert list(listing.sizes) == ["checkpoints/", "lib/", "lib/metadata.json", "train.py"]
    assert listing.left_out == {
        "any name/": "a Python environment",
        "checkpoints/abc/": "a checkpoint",
        "results/": "a store",
    }


def test_a_store_that_is_the_code_folder_itself_stays_out(project):
    project.write("train.py", "")
    store = Store(Home(project.folder))
    snapshot.save(store.home, snapshot.list_code(project.folder))
    assert names(project) == ["train.py"]


def test_a_checkpoint_can_be_asked_for(project):
    project.write("pretrained/metadata.json", '{"steps_completed": 3}')
    project.write(".detignore", "!pretrained/")
    assert names(project) == ["pretrained/", "pretrained/metadata.json"]


@pytest.mark.parametrize("start, newline", [("", "\n"), ("\ufeff", "\r\n")])
def test_detignore_has_gitignores_rules(project, start, newline):
    for name in ("a.log", "keep.log", "data/x", "src/data/y", "src/m.pyc", ".git/HEAD", "é.txt"):
        project.write(name, "")
    rules = ["*.log", "!keep.log", "# a comment", "/data/", "é.txt", ""]
    (project.folder / ".detignore").write_bytes((start + newline.join(rules)).encode())
    assert names(project) == ["keep.log", "src/", "src/data/", "src/data/y"]


def test_too_much_code_is_refused_with_the_largest_files(project):
    project.write("train.py", "x")
    for name, mebibytes in (("data/big.bin", 90), ("next.bin", 10)):
        os.truncate(project.write(name, ""), mebibytes * 2**20)
    with pytest.raises(InvalidExperimentException) as raised:
        snapshot.list_code(project.folder)
    first, largest, second, *_, advice = str(raised.value).splitlines()
    assert "100.0 MiB, more than the 95.0 MiB" in first
    assert largest.split() == ["90.0", "MiB", "data/big.bin"]
    assert second.split() == ["10.0", "MiB", "next.bin"]
    assert ".detignore" in advice


def test_too_many_files_are_refused(project, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_ENTRIES", 3)
    for number in range(4):
        project.write(f"{number}.png", "")
    with pytest.raises(InvalidExperimentException, match="more than the 3 files"):
        snapshot.list_code(project.folder)


def test_the_same_code_is_stored_once_and_comes_back_whole(project, store, tmp_path):
    project.write("run.sh", "echo").chmod(0o700)
    (tmp_path / "outside.py").write_text("shared")
    (project.folder / "linked.py").symlink_to(tmp_path / "outside.py")
    (project.folder / "loop").symlink_to(project.folder)
    (project.folder / "broken").symlink_to("nowhere")
    name = snapshot.save(store.home, snapshot.list_code(project.folder))
    os.utime(project.folder / "run.sh", (0, 0))
    assert snapshot.save(store.home, snapshot.list_code(project.folder)) == name
    assert len(list(store.home.snapshots.iterdir())) == 1

    snapshot.extract(store.home, name, tmp_path / "out")
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {
        "run.sh": "echo",
        "linked.py": "shared",
    }
    assert os.access(tmp_path / "out/run.sh", os.X_OK)
    project.write("run.sh", "echo changed")
    assert snapshot.save(store.home, snapshot.list_code(project.folder)) != name

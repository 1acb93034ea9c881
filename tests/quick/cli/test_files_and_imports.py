import json
import uuid

import pytest
from support import local_store

from undeterred.catalog.runs import scripts
from undeterred.journal import records
from undeterred.link.base import open_link
from undeterred.storage import snapshot


def record_attempt(*entries, code=None):
    store = local_store()
    identity = {"external_experiment_id": "one", "external_trial_id": "one"}
    spec = scripts.begin(store, {"name": "test"}, {}, snapshot=code, **identity)
    link = open_link(spec)
    for entry in entries:
        link.append(entry)
    link.close()
    scripts.finish(store, spec, records.Outcome.COMPLETED)
    return link


@pytest.fixture
def work(project, tmp_path):
    project.write("train.py", "pass")
    project.write("notes.txt", "before")
    link = record_attempt(
        code=snapshot.save(local_store().home, snapshot.list_code(project.folder))
    )
    folder = link.trial_folder() / "work"
    link.extract_code(folder)
    written = {"notes.txt": "after!", "plots/a.png": "png", "__pycache__/train.pyc": "bytecode"}
    for name, text in written.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "data").symlink_to(project.folder)
    (folder / "labels.csv").symlink_to(project.folder / "notes.txt")
    return folder


def test_files_lists_what_the_trial_wrote_and_no_links(run, work):
    assert json.loads(run("trial files 1 --json")) == [
        {"path": "notes.txt", "size": 6},
        {"path": "plots/a.png", "size": 3},
    ]
    everything = json.loads(run("trial files 1 --all --json"))
    assert [file["path"] for file in everything] == ["notes.txt", "plots/a.png", "train.py"]


def test_files_downloads_all_or_those_that_match(run, work, tmp_path):
    run("trial files 1 -o all")
    run("trial files 1 -o some --glob '**/*.png'")

    assert sorted(path.name for path in (tmp_path / "all").iterdir()) == ["notes.txt", "plots"]
    assert [path.name for path in (tmp_path / "some").iterdir()] == ["plots"]
    assert (tmp_path / "some/plots/a.png").read_text() == "png"
    assert "'data/*'" in run("trial files 1 -o none --glob 'data/*'", status=1)
    assert "only with -o" in run("trial files 1 --glob '*'", status=1)
    assert "working folder" in run(f"trial files 1 -o {work}", status=1)


def test_packages_are_the_first_attempts_unless_another_is_asked_for(run):
    record_attempt(records.Packages({"PyYAML": "6.0", "numpy": "2.0.0"}))
    record_attempt(records.Packages({"numpy": "1.26.0"}))
    record_attempt()

    assert run("trial packages 1") == "numpy==2.0.0\nPyYAML==6.0\n"
    assert json.loads(run("trial packages 1 --json")) == {"numpy": "2.0.0", "PyYAML": "6.0"}
    assert run("trial packages 1 --attempt 2") == "numpy==1.26.0\n"
    assert "no recorded packages" in run("trial packages 1 --attempt 3", status=1)


def test_import_prints_what_is_new(run, tmp_path):
    folder = tmp_path / "old" / str(uuid.uuid4())
    folder.mkdir(parents=True)
    assert "Found no checkpoint" in run("import old", status=1)
    (folder / "metadata.json").write_text('{"steps_completed": 5}')
    (folder / "weights").write_text("1 2 3")

    assert folder.name in run("import old")
    assert "0 imported, 1 already there" in run("import old")

import os
import sys
import uuid
from pathlib import Path

import pytest
from support import printed, undeterred

from undeterred import client
from undeterred.orchestration.host.paths import why_no_bubblewrap
from undeterred.storage import snapshot

READER = """
import pathlib, sys
for folder in map(pathlib.Path, sys.argv[1:]):
    try:
        (folder / "written").touch()
        writing = "writable"
    except OSError as error:
        writing = error.strerror
    print((folder / "set.txt").read_text(), writing)
"""


@pytest.fixture
def data(tmp_path, project):
    project.write("read.py", READER)
    folder = tmp_path / "the data"
    folder.mkdir()
    (folder / "set.txt").write_text("digits")
    return folder


def mount(source, target, **options):
    return {"host_path": str(source), "container_path": str(target), **options}


def test_relative_and_identical_mounts_need_no_bubblewrap(project, data):
    mounts = [
        mount(data, "in/here"),
        mount(data, "/run/determined/workdir/shared_fs"),
        mount(data, data, read_only=True),
    ]
    result = project.run(
        entrypoint=["python3", "read.py", "in/here", "shared_fs", str(data)],
        bind_mounts=mounts,
        env={**os.environ, "PATH": str(Path(sys.executable).parent)},
    )
    assert printed(1) == ["digits writable"] * 3
    assert "read_only is not enforced" in result.stderr


@pytest.mark.skipif(why_no_bubblewrap() is not None, reason="needs bubblewrap")
def test_other_mounts_are_made_for_the_trial_alone(project, data, tmp_path):
    at_root, nested, existing = Path(f"/{uuid.uuid4()}/set"), tmp_path / "no/such", tmp_path / "old"
    existing.mkdir()
    project.run(
        entrypoint=["python3", "read.py", str(at_root), str(nested), str(existing)],
        bind_mounts=[
            mount(data, at_root, read_only=True),
            mount(data, nested),
            mount(data, existing, read_only=True),
        ],
    )
    read_only = "digits Read-only file system"
    assert printed(1) == [read_only, "digits writable", read_only]
    assert (data / "written").exists()
    assert not at_root.parent.exists()
    assert not nested.parent.exists()

    project.run(entrypoint="mktemp", bind_mounts=[mount(data, f"/tmp/{uuid.uuid4()}")])
    assert "/undeterred-" in printed(2)[0]
    nested_twice = [mount(data, "/outer"), mount(data, "/outer/inner")]
    assert f"first make {data}/inner" in project.run(bind_mounts=nested_twice, check=False).stderr

    project.run(bind_mounts=[mount(data, at_root)], resources={"slots_per_trial": 2})
    assert len(client.get_trial(3).list_checkpoints()) == 1


def test_without_bubblewrap_check_and_run_fail_and_name_the_fix(project, data):
    config = project.config(bind_mounts=[mount(data, "/datasets")])
    bare = {**os.environ, "PATH": str(Path(sys.executable).parent)}
    for command in ("check", "run"):
        result = undeterred(command, config, project.folder, check=False, env=bare)
        assert result.returncode == 1
        assert "at /datasets, as bubblewrap is not installed. Install it" in result.stderr
    assert client.list_experiments() == []


@pytest.mark.parametrize("links", [["big"], {"big": "./big"}])
def test_a_link_brings_in_data_that_is_too_large_to_copy(project, home, links):
    project.write("read.py", READER)
    project.write("big/set.txt", "digits")
    os.truncate(project.write("big/huge.bin", ""), snapshot.MAX_BYTES + 1)
    assert "`links:`" in project.run(entrypoint="python3 read.py big", check=False).stderr
    project.run(entrypoint="python3 read.py big", links=links)
    assert printed(1) == ["digits writable"]
    assert (home / "trials/1/work/big").resolve() == project.folder / "big"

    undeterred("experiment", "delete", 1, "--yes")
    assert (project.folder / "big/set.txt").read_text() == "digits"


@pytest.mark.parametrize(
    "links, complaint",
    [
        ({"a": "absent"}, "absent, which does not exist"),
        ({"../up": "."}, "must be a name inside the trial's folder"),
        ({"/root": "."}, "must be a name inside the trial's folder"),
        (["/usr/bin", "/bin"], "linked twice"),
        ({"a": ".", "a/b": "."}, "lies inside another link"),
    ],
)
def test_a_wrong_link_is_refused(project, links, complaint):
    assert complaint in project.run(links=links, check=False).stderr
    assert client.list_experiments() == []


def test_a_trial_reads_its_config_as_it_was_written(project):
    project.write(
        "mine.py",
        """
        from undeterred.harness import noop

        class Trial(noop.NoOpTrial):
            def __init__(self, context):
                config = context.get_experiment_config()
                print(config["hyperparameters"], config["searcher"]["max_length"])
                print(config["environment"]["environment_variables"], config["scheduling_unit"])
        """,
    )
    project.run(
        entrypoint="mine:Trial",
        hyperparameters={"lr": 0.1},
        environment={"environment_variables": ["A=1"]},
    )
    assert printed(1) == ["{'lr': 0.1} {'batches': 100}", "['A=1'] 100"]

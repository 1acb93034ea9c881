"""`doctor` finds real damage, mends what it can, and deletes and disturbs nothing."""

import contextlib
import json
import os
import shutil
import socket
import sqlite3
import struct
import subprocess
import sys
import tarfile
import uuid
from collections import namedtuple
from pathlib import Path

import psutil
import pytest
from services.s3 import ACCESS_KEY, SECRET_KEY

import undeterred
from undeterred import cli, client
from undeterred.catalog.store import Store
from undeterred.journal.files import Journal
from undeterred.journal.records import Status
from undeterred.system.home import Home
from undeterred.system.permissions import import_lock

RELEASED = Path(__file__).parents[2] / "released"
KILLED_SCRIPT = """
import os, pathlib, undeterred
run = undeterred.init()
for step in range(100):
    run.log({"loss": step + 0.125}, step=step)
with run._recorder.link.saving_artifact("cut", "file", {}) as folder:
    (folder / "half").write_text("half")
    os.kill(os.getpid(), 9)
"""
Usage = namedtuple("Usage", "total used free")
Mount = namedtuple("Mount", "mountpoint fstype")


@pytest.fixture(autouse=True)
def _a_roomy_local_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(2**40, 0, 2**40))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [Mount("/", "ext4")])


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Returns the findings' kinds, with a plus where repaired. `said` has their texts."""

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["undeterred", "doctor", "--json", *options])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            cli.main()
        report = json.loads(capsys.readouterr().out)
        kinds = [one["kind"] + "+" * one["repaired"] for one in report["findings"]]
        assert report["healthy"] == (exit.value.code == 0) == all(k.endswith("+") for k in kinds)
        run.said = "\n".join(f"{one['message']} {one['outcome']}" for one in report["findings"])
        return kinds

    return run


def track():
    with undeterred.init() as run:
        for step in range(50):
            run.log({"loss": step**0.5}, step=step)
        run.log_artifact("vocab", {"a": 1})


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 0xFF
    path.write_bytes(data)


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_damaged_files_and_orphans(project, home, tmp_path, doctor):
    project.write("lib/model.py", "size = 1")
    shared = tmp_path / "shared"
    project.run(
        min_checkpoint_period={"batches": 25},
        checkpoint_storage={"type": "directory", "container_path": str(shared)},
    )
    track()
    assert doctor() == doctor("--quick") == []

    store = Store()
    first, second, _, last = (shared / row.uuid for row in store.checkpoints.of_trial(1))
    flip(last / "trial_state.pkl")
    (second / "trial_state.pkl").write_bytes(b"short")
    (artifact,) = (home / "trials/2/artifacts").glob("*/*")
    flip(artifact)
    code = home / "snapshots" / f"{store.catalog.experiment(1).snapshot}.tar.gz"
    flip(code, 40)
    (home / "trials/1/work/lib/output.txt").write_text("written by the trial")
    assert doctor("--quick") == ["checkpoint"]

    others = [shared / str(uuid.uuid4()), shared / ".incoming-x"]
    orphans = ["checkpoints/.incoming-y", "trials/9", "trials/2/incoming/.incoming-z"]
    for folder in [*others, *(home / name for name in orphans)]:
        folder.mkdir(parents=True)
        (folder / "file").write_text(str(folder))
    (home / "checkpoints/link").symlink_to(others[0])
    assert doctor() == ["checkpoint", "checkpoint", "artifact", "snapshot", *["orphan"] * 3]
    assert not (home / "lost+found").exists()

    before = contents(shared), contents(home / "trials") | contents(home / "checkpoints")
    repaired = ["checkpoint+", "checkpoint+", "artifact", "snapshot+", *["orphan+"] * 3]
    assert doctor("--repair") == repaired
    assert contents(shared) == before[0]
    assert contents(home) >= before[1]
    assert all((home / "lost+found" / name / "file").exists() for name in orphans)
    assert [row.step for row in store.checkpoints.of_trial(1)] == [25, 75]
    assert doctor() == ["artifact"]
    assert "put it back from a backup" in doctor.said

    # A disk that is not mounted is no reason to give up a checkpoint, nor changed code a snapshot.
    first.rename(tmp_path / "away")
    code.unlink()
    (home / "trials/1/work/lib/model.py").write_text("size = 2")
    os.utime(home / "trials/1/work/lib/model.py", (0, 0))
    assert doctor("--repair") == ["checkpoint", "artifact", "snapshot"]
    assert "Mount its storage" in doctor.said
    assert not code.exists()
    assert len(store.checkpoints.of_trial(1)) == 2


@pytest.mark.parametrize("is_beginning_lost", [False, True])
def test_a_killed_script_with_a_damaged_journal(home, tmp_path, doctor, is_beginning_lost):
    subprocess.run([sys.executable, "-c", KILLED_SCRIPT], cwd=tmp_path, timeout=60, check=False)
    (journal,) = home.glob("journals/*.journal")
    for value in (40.125, 70.125):
        flip(journal, journal.read_bytes().index(struct.pack("<d", value)))
    if is_beginning_lost:  # Then its writer is unknown, and so it stays where it is.
        flip(journal, 12)

    assert doctor()[:2] == ["dead", "journal"]
    assert doctor("--repair") == ["dead+", "journal+", "orphan+"]
    assert doctor() == []
    trial = client.get_trial(1)
    assert trial.state.name == "ERROR"
    assert trial.series("loss").value.tolist() == [
        s + 0.125 for s in range(100) if s not in (40, 70)
    ]
    assert b"half" in contents(home / "lost+found")

    # As if the repair had died before it moved the file.
    (kept,) = home.glob("lost+found/journals/*")
    shutil.copy(kept, journal.with_suffix(".damaged"))
    assert doctor("--repair") == ["journal+"]
    assert len(trial.series("loss")) == 98


@pytest.mark.parametrize("release", sorted(RELEASED.glob("*.tar.gz")), ids=lambda path: path.name)
def test_a_released_store_has_only_its_killed_script_to_settle(release, home, doctor, monkeypatch):
    with tarfile.open(release) as tar:
        tar.extractall(home.parent, filter="data")
    monkeypatch.setattr(socket, "gethostname", lambda: "example")  # Where the script ran.
    assert doctor("--repair") == ["dead+"]
    assert doctor() == []


def test_nothing_live_is_an_orphan(home, doctor):
    with undeterred.init() as run:
        checkpoint = run._recorder.link.begin_checkpoint()
        with run._recorder.link.saving_artifact("slow", "file", {}) as artifact:
            for folder in (artifact, checkpoint):
                (folder / "part").write_text("so far")
                os.utime(folder, (0, 0))
            assert doctor("--repair") == []
        assert (checkpoint / "part").exists()

    (home / "trials/7").mkdir()
    with import_lock(Home(home)):
        assert doctor("--repair") == ["orphan"]
    assert (home / "trials/7").exists()


def test_a_damaged_catalog(home, doctor):
    track()
    with contextlib.closing(sqlite3.connect(home / "catalog.db", isolation_level=None)) as catalog:
        catalog.execute("UPDATE chunks SET data = substr(data, 1, 30)")
        assert doctor()[0] == "series"
        assert "training/loss in trial 1 are damaged, from step 0 to 49" in doctor.said
        catalog.execute("DELETE FROM trials")
        assert set(doctor("--repair")) == {"catalog"}
        (page,) = catalog.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'logs'"
        ).fetchone()
        catalog.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    sound = (home / "catalog.db").read_bytes()
    torn = sound[: (page - 1) * 4096] + b"\xff" * 4096 + sound[page * 4096 :]
    for content in (torn, b"not a database" * 100, b""):
        (home / "catalog.db").write_bytes(content)
        assert doctor("--repair") == ["catalog"]
        assert "restore catalog.db from a backup" in doctor.said
        assert (home / "catalog.db").read_bytes() == content
    assert (home / "trials/1/artifacts").exists()


def test_the_surroundings(home, doctor, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["undeterred", "doctor"])
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert "There is no store in" in capsys.readouterr().err
    assert not home.exists()

    Store()
    mounts = [Mount("/", "ext4"), Mount(str(home), "nfs4"), Mount(f"{home}2", "ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(2**40, 0, 2**20))
    spool = Home.for_server("http://127.0.0.1:1")
    journal = Journal(spool.journals, str(uuid.uuid4()))
    spool.journals.mkdir(parents=True)
    journal.append(Status("waiting"))
    journal.close()
    assert doctor() == ["spool", "disk", "disk"]
    assert all(text in doctor.said for text in ("sent 1 run", "(nfs4)", "full: 1 MiB free"))


@pytest.mark.cluster
def test_postgresql_and_a_bucket(project, doctor, use_new_database, s3):
    import s3fs

    use_new_database()
    keys = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
    project.run(min_checkpoint_period={"batches": 50}, checkpoint_storage={**s3.setting, **keys})
    assert doctor() == doctor("--quick") == []

    bucket = s3fs.S3FileSystem(key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=s3.url)
    latest = Store().checkpoints.of_trial(1)[-1]
    key = f"{s3.bucket}/{s3.prefix}/{latest.uuid}/trial_state.pkl"
    bucket.pipe_file(key, bucket.cat_file(key)[::-1])
    assert doctor("--quick") == []
    assert doctor("--repair") == ["checkpoint+"]
    assert [row.step for row in Store().checkpoints.of_trial(1)] == [50]

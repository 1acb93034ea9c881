import os
import signal
import subprocess
import sys
import threading

import pytest

from undeterred.catalog.store import Store
from undeterred.errors import NotFoundException
from undeterred.journal import files

WRITER = """
import os, signal, sys, time
from pathlib import Path
from undeterred.journal import files, records

folder, attempt, name, count = sys.argv[1:]
files.ROTATE_BYTES = 20_000
writer = files.Journal(Path(folder), attempt)
for step in range(int(count)):
    writer.append(records.Scalars("training", step, time.time(), {name: float(step)}))
os.kill(os.getpid(), signal.SIGKILL)
"""


def start_writer(trial, count, name="m"):
    arguments = [trial.store.home.journals, trial.row.uuid, name, str(count)]
    return subprocess.Popen([sys.executable, "-c", WRITER, *arguments])


def dead_writers_file(trial, count):
    trial.attempt()
    assert start_writer(trial, count).wait() == -signal.SIGKILL
    (path,) = trial.store.home.journals.iterdir()
    return path


def test_every_record_survives_a_kill_and_its_journal_is_then_deleted(trial):
    path = dead_writers_file(trial, 100)
    assert trial.series().step.tolist() == list(range(100))
    assert not path.exists()


@pytest.mark.parametrize("tail", ["cut", "zeros"])
def test_a_torn_tail_is_ignored(trial, tail):
    path = dead_writers_file(trial, 10)
    content = path.read_bytes()
    path.write_bytes(content[:-3] if tail == "cut" else content + bytes(4096))
    assert trial.series().step.tolist() == list(range(9 if tail == "cut" else 10))
    assert list(path.parent.iterdir()) == []


def test_a_damaged_journal_is_read_up_to_the_damage_and_kept(trial, caplog):
    path = dead_writers_file(trial, 10)
    content = bytearray(path.read_bytes())
    content[content.rindex(b"training", 0, -100)] ^= 1
    path.write_bytes(content)
    steps = trial.series().step.tolist()
    assert 0 < len(steps) < 10
    assert steps == list(range(len(steps)))
    assert path.with_suffix(".damaged").read_bytes() == content
    assert "damaged" in caplog.text


def test_a_journal_that_outlives_its_ingestion_is_not_applied_again(trial):
    path = dead_writers_file(trial, 10)
    content = path.read_bytes()
    trial.store.refresh()
    path.write_bytes(content)
    assert trial.series().step.tolist() == list(range(10))
    assert not path.exists()


def test_writers_and_readers_at_once_lose_and_double_nothing(trial):
    trial.attempt()
    writers = [start_writer(trial, 3000, f"w{number}") for number in range(4)]
    errors = []

    def read():
        store = Store()
        try:
            while any(writer.poll() is None for writer in writers):
                store.ingester.ingest()
        except Exception as error:
            errors.append(error)

    readers = [threading.Thread(target=read) for _ in range(3)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert errors == []
    for number in range(4):
        assert trial.series(f"w{number}").step.tolist() == list(range(3000))
    assert list(trial.store.home.journals.iterdir()) == []


def test_a_live_writers_closed_files_are_deleted(trial, monkeypatch):
    monkeypatch.setattr(files, "ROTATE_BYTES", 500)
    writer = trial.attempt()
    for step in range(100):
        writer.log(step, 0.0)
    assert len(list(trial.store.home.journals.iterdir())) > 5
    assert trial.series().step.tolist() == list(range(100))
    assert len(list(trial.store.home.journals.iterdir())) == 1


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_a_forked_child_writes_beside_its_parent(trial):
    writer = trial.attempt()
    writer.log(0, 0.0)
    if (child := os.fork()) == 0:
        writer.log(0, 5.0, name="child")
        writer.close()
        os._exit(0)
    os.waitpid(child, 0)
    writer.log(1, 1.0)
    assert trial.series().value.tolist() == [0.0, 1.0]
    assert trial.series("child").value.tolist() == [5.0]


def test_an_unknown_series_is_named(trial):
    with pytest.raises(NotFoundException, match="no training series 'm'"):
        trial.series()

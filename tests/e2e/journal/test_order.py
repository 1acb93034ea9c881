"""Writes from several processes of one machine come back in the order that they were made."""

import itertools
import multiprocessing
import pickle
import random
import signal
import struct
import subprocess
import sys
import time
import zlib

import msgspec
import pytest
from server_support import Server

import undeterred
from undeterred import client
from undeterred.catalog.store import Store
from undeterred.journal import backlog, files, records
from undeterred.journal.files import Journal, JournalFile
from undeterred.link.http import upload
from undeterred.link.http.messages import StartRequest
from undeterred.link.http.spool import AttemptSpool
from undeterred.system import processes
from undeterred.system.home import Home

pytestmark = pytest.mark.filterwarnings("ignore:This process.*fork")


@pytest.fixture
def falling_clock(monkeypatch):
    start, ticks = time.time(), itertools.count()
    monkeypatch.setattr(time, "time", lambda: start - next(ticks) / 1000)


def point(number):
    return records.Scalars("training", number, time.time(), {"m": float(number)})


def writers(trial, count):
    return [Journal(trial.store.home.journals, trial.row.uuid) for _ in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_writers_that_take_turns_are_read_in_turn(trial, monkeypatch, falling_clock, seed):
    monkeypatch.setattr(files, "ROTATE_BYTES", 2000)
    monkeypatch.setattr(backlog, "_FIRST_READ_BYTES", 64)
    trial.attempt()
    rng, several = random.Random(seed), writers(trial, 5)
    writer = several[0]
    for number in range(600):
        writer = rng.choice(several) if rng.random() < 0.4**seed else writer
        writer.append(point(number))
        if rng.random() < 0.01:
            writer.close()
        if rng.random() < 0.01:
            assert trial.series().step.tolist() == [*range(number + 1)]
    for writer in several:
        writer.close()
    assert trial.series().step.tolist() == [*range(600)]
    assert not [*trial.store.home.journals.iterdir()]


def test_writes_that_go_on_while_a_reader_looks_are_read_in_turn(trial, monkeypatch):
    trial.attempt()
    rng, several, numbers = random.Random(0), writers(trial, 4), itertools.count()
    end = JournalFile.end

    def end_and_write(file):
        try:
            return end(file)
        finally:
            for writer in rng.choices(several, k=2):
                writer.append(point(next(numbers)))

    with monkeypatch.context() as patch:
        patch.setattr(JournalFile, "end", end_and_write)
        for _ in range(10):
            several[0].append(point(written := next(numbers)))
            steps = trial.series().step.tolist()
            assert steps == [*range(len(steps))]
            assert written in steps
    assert trial.series().step.tolist() == [*range(next(numbers))]


def test_what_was_written_before_a_reboot_comes_first(trial, monkeypatch):
    trial.attempt()
    *before, after = writers(trial, 3)
    with monkeypatch.context() as patch:
        gone = processes.Process(processes.Process.current().host, 1, "an earlier boot+7")
        patch.setattr(processes.Process, "current", lambda: gone)
        patch.setattr(time, "monotonic_ns", itertools.count(2**62).__next__)
        for number in range(6):
            before[number % 2].append(point(number))
    after.append(point(6))
    assert trial.series().step.tolist() == [*range(7)]


def test_a_journal_without_stamps_is_read_beside_one_with_them(trial):
    trial.attempt().log(2, 2.0)
    data, own = b"", processes.Process.current()
    for record in (records.Opened(trial.row.uuid, own), point(0), point(1), records.Closed()):
        payload = msgspec.msgpack.encode(record)
        data += struct.pack("<II", len(payload), zlib.crc32(payload, len(data))) + payload
    path = trial.store.home.journals / f"{trial.row.uuid}.{'f' * 32}.{0:016d}.journal"
    path.write_bytes(data)
    assert trial.series().step.tolist() == [0, 1, 2]
    assert not path.exists()


WRITE = """
run.log_artifact("weights", str(number).encode())
run.log({"n": number}, step=0)
run.log_text(str(number))
run.log_table("table", "s", [{"n": number}], step=0)
run.log_hparams({"n": number})
run.set_metadata({"n": number})
"""


def write(run, number):
    exec(WRITE, {"run": run, "number": number})


def write_from_every_kind_of_process(run):
    """Return how many wrote."""
    numbers, forking = itertools.count(), multiprocessing.get_context("fork")
    write(run, next(numbers))
    program = f"import pickle, sys\nrun, number = pickle.load(sys.stdin.buffer)\n{WRITE}"
    subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps((run, next(numbers))), check=True
    )
    with forking.Pool(2) as pool:
        for _ in range(3):
            pool.apply(write, (run, next(numbers)))
    earlier = signal.signal(signal.SIGUSR1, lambda *_: write(run, next(numbers)))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)
    for _ in range(3):
        child = forking.Process(target=write, args=(run, next(numbers)))
        child.start()
        child.join()
    return next(numbers)


def check_the_last_write_stands(count, store):
    trial, last = client.get_trial(1), count - 1
    assert trial.artifact("weights").load() == str(last).encode()
    assert trial.series("n").value.tolist() == [*range(count)]
    assert (trial.hparams, trial.metadata) == ({"n": last}, {"n": last})
    assert [line.text for line in store.results.logs(1)] == [*map(str, range(count))]
    tables = [store.media.data(item.id) for item in store.media.of_trial(1)]
    assert [msgspec.json.decode(table)["rows"] for table in tables] == [[[n]] for n in range(count)]


def test_the_last_write_stands_whichever_process_made_it(falling_clock):
    with undeterred.init(capture=False) as run:
        count = write_from_every_kind_of_process(run)
    check_the_last_write_stands(count, Store())


def test_the_last_write_stands_through_a_server(tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "_threads", {})
    with Server(tmp_path / "server") as server:
        monkeypatch.setenv("UNDETERRED_URL", server.url)
        monkeypatch.setenv("UNDETERRED_TOKEN", server.token)
        with monkeypatch.context() as held_back:  # So that all its writers go in one delivery.
            held_back.setattr(upload.UploadThread, "wake", lambda _: True)
            run = undeterred.init(capture=False)
            count = write_from_every_kind_of_process(run)
        run.close()
        check_the_last_write_stands(count, Store(Home(server.home)))


def test_runs_that_began_offline_keep_their_order(tmp_path, falling_clock):
    spool, names = Home(tmp_path, "http://127.0.0.1"), ["b", "c", "a"]
    for name in names:
        when = {"time": time.time(), "stamp": time.monotonic_ns()}
        wish = StartRequest(
            process=processes.Process.current(), config={}, hparams={}, seed=0, **when
        )
        AttemptSpool(spool, name).write("beginning", wish)
    assert [outbox.uuid for outbox in AttemptSpool.all_in(spool)] == names

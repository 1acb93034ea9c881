"""Journals whose writer is on another host, as a shared disk shows them."""

import errno
import os

import pytest

from undeterred.catalog.ingestion import ingester
from undeterred.catalog.rows import State
from undeterred.journal import files
from undeterred.journal.records import Outcome
from undeterred.system.processes import Process


@pytest.fixture
def far_writer(trial, monkeypatch):
    monkeypatch.setattr(Process, "current", lambda: Process("node-7", 1, "another boot"))
    return trial.attempt()


def test_records_behind_a_hole_arrive_once_it_is_filled(trial, far_writer):
    for step in range(10):
        far_writer.log(step, 1.0)
    (path,) = trial.store.home.journals.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100] + bytes(30) + whole[-70:])
    assert 0 < len(trial.series().step) < 10

    path.write_bytes(whole)
    assert trial.series().step.tolist() == list(range(10))
    assert [*trial.store.home.journals.iterdir()] == [path]


@pytest.mark.parametrize("is_here", [False, True])
def test_an_unclosed_journal_goes_long_after_its_attempt_unless_its_writer_is_seen_to_live(
    trial, request, monkeypatch, is_here
):
    writer = trial.attempt() if is_here else request.getfixturevalue("far_writer")
    writer.log(0, 1.0)
    trial.store.attempts.end(trial.row, Outcome.LOST, State.QUEUED)
    writer.log(1, 1.0)
    assert trial.series().step.tolist() == [0, 1]
    (path,) = trial.store.home.journals.iterdir()

    monkeypatch.setattr(ingester, "_STRAGGLING_SECONDS", 0)
    trial.store.refresh()
    assert path.exists() == is_here


def test_a_journal_may_be_ingested_and_deleted_while_it_is_being_closed(
    trial, far_writer, monkeypatch
):
    def fsync_on_nfs(_):
        trial.store.ingester.ingest()
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    far_writer.log(0, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", fsync_on_nfs)
        far_writer.close()
    assert trial.series().step.tolist() == [0]
    assert not [*trial.store.home.journals.iterdir()]

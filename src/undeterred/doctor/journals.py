"""Find journals that cannot be read to their end, and salvage the records after the damage."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import cast

import sqlalchemy as sa

from undeterred.catalog import checks
from undeterred.catalog.ingestion import apply, ingester
from undeterred.catalog.store import Store
from undeterred.doctor.findings import Finding, set_aside
from undeterred.errors import StorageError, UndeterredError
from undeterred.journal import records
from undeterred.journal.files import JournalFile, RecordBatch

# These only add to a trial's results. Any other would replace something, or vouch for a
# checkpoint whose curve now has a gap.
_SAFE_TO_ADD = (records.Points, records.Scalars, records.Report, records.LogLines, records.Media)
# Where a frame may begin: its header, its stamp if it has one, and an array that starts with a tag.
_FRAME_START = re.compile(rb"(?=.{8}(?:\xc1.{8})?[\x91-\x9f][\x01-\x7f])", re.DOTALL)
_KEPT_NAME = re.compile(r"([^.]+)\.([^.]+)\.([0-9]+)\.damaged")


def damaged(store: Store) -> Iterator[Finding]:
    for path in sorted(store.home.journals.glob("*.damaged")):
        if name := _KEPT_NAME.fullmatch(path.name):
            yield _finding(store, JournalFile(name[1], name[2], int(name[3]), path))
    # One is stranded under its own name while its writer runs, or cannot be known to have gone.
    for file in JournalFile.all_in(store.home.journals):
        with store.database.reading() as connection:
            position = ingester.position_of(connection, file.writer) or 0
        with contextlib.suppress(FileNotFoundError):
            if file.read(position).damaged:
                yield _finding(store, file)


def _finding(store: Store, file: JournalFile) -> Finding:
    with store.database.reading() as connection:
        attempt = apply.find_attempt(connection, file.attempt)
    trial = f"trial {attempt.trial_id}" if attempt else "a deleted trial"
    message = f"A journal of {trial} is damaged: {file.path}."
    return Finding("journal", message, functools.partial(_salvage, store, file))


def _salvage(store: Store, file: JournalFile) -> str:
    try:
        with store.database.writing() as connection:
            outcome = _take_the_rest(connection, file)
    except OSError as error:
        raise StorageError(f"Cannot read {file.path}: {error.strerror}.") from None
    return f"{outcome} The file is now {set_aside(store.home, file.path)}."


def _take_the_rest(connection: sa.Connection, file: JournalFile) -> str:
    """The writer's position moves to the file's end with the records, so none is taken twice."""
    if (attempt := apply.find_attempt(connection, file.attempt)) is None:
        return "Nothing needs its records."
    if not (checks.has_ended(connection, attempt.id) and file.writer_has_gone(if_unknown=True)):
        raise UndeterredError("It can be salvaged once its trial has stopped.")
    position = max(ingester.position_of(connection, file.writer) or 0, file.start)
    if position >= file.end():
        return "Nothing was salvaged, as the catalog has already read on past it."
    sound = _records_around_damage(file.bytes_from(position), position)
    safe: list[records.Record] = [record for record in sound if isinstance(record, _SAFE_TO_ADD)]
    salvaged = RecordBatch(safe, file.end(), damaged=False)
    ingester.Transaction(connection, attempt).ingest({file.writer: salvaged})
    hidden = " They are hidden, as a later attempt took this one's place." * attempt.revoked
    return f"Salvaged {len(safe):,} records of results and logs.{hidden}"


def _records_around_damage(data: bytes, position: int) -> Iterator[records.Record]:
    """A checksum is seeded with its frame's position, so nothing else passes for a record."""
    offset, view = 0, cast(bytes, memoryview(data))
    while start := _FRAME_START.search(data, offset):
        batch = RecordBatch.of(view[start.start() :], position + start.start())
        yield from batch.records
        offset = max(batch.end - position, start.start() + 1)

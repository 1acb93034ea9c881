"""Cut the ends off journals, and work out which points went with them."""

import os
import random
from collections.abc import Iterator

import msgspec
import numpy as np

from chaos.ledger import Reading
from chaos.stage import Stage
from undeterred.catalog.ingestion import ingester
from undeterred.catalog.series import from_column
from undeterred.journal import records
from undeterred.journal.files import JournalFile

# A cut may reach this far back into what has been ingested already.
_OVERLAP_BYTES = 100


def truncate_all(stage: Stage, dice: random.Random) -> bool:
    """Nothing may be running. Return whether any record went that had not been ingested."""
    spools = (stage.folder / "client").glob("servers/*/journals")
    files = [f for folder in (stage.home.journals, *spools) for f in JournalFile.all_in(folder)]
    has_landed = False
    for file in files:
        with stage.store() as store, store.database.reading() as connection:
            position = max(ingester.position_of(connection, file.writer) or 0, file.start)
        if unread := file.read(position).records:
            earliest = max(position - _OVERLAP_BYTES, file.start)
            os.truncate(file.path, dice.randrange(earliest, file.end()) - file.start)
            for record in unread[len(file.read(position).records) :]:
                stage.ledger.cut[file.attempt].update(_readings(record))
                has_landed = True
    return has_landed


def _readings(record: records.Record) -> Iterator[Reading]:
    if isinstance(record, records.Points):
        names, values = msgspec.msgpack.decode(record.names), np.frombuffer(record.values, "<f8")
        for name, value in zip(names, values.tolist(), strict=True):
            yield record.group, name, record.step, value
    elif isinstance(record, records.Report):
        for name in record.metrics.keys() - record.columns.keys():
            yield record.group, name, record.step, record.metrics[name]
        for name, column in record.columns.items():
            series = from_column(column)
            for step, value in zip(series.step.tolist(), series.value.tolist(), strict=True):
                yield record.group, name, step, value

"""No journal, however damaged, gives a wrong point or keeps the store from being read."""

import math
import struct
import uuid
import zlib

import msgspec
import pytest
from fuzzing import altered, examples, spliced
from hypothesis import given
from hypothesis import strategies as st

from undeterred.catalog.series import make_series, to_column
from undeterred.journal import records
from undeterred.journal.files import RecordBatch
from undeterred.system.processes import Process

encode = msgspec.msgpack.encode
COLUMN = to_column(make_series([1, 2], [0.5, 0.25], [1.0, 2.0]))
FILES = {"weights": records.FileDigest(1, "0" * 64)}
# Of this host, and long gone.
OPENED = records.Opened("attempt", Process(Process.current().host, 1, "never"))
RECORDS = [
    records.Points("training", 1, 1.0, encode(["a", "b"]), struct.pack("<2d", 1, 2)),
    records.Scalars("training", 2, 2.0, {"a": 3.0}),
    records.Report("validation", 2, 2.0, {"m": 0.5}, [{"n": 1}, {"n": 2}], {"c": COLUMN}),
    records.LogLines(2.0, 0, "stdout", ["one", "two"]),
    records.Metadata({"key": [1]}, replace=False),
    records.Splits({"train": records.Split([1, 2], "digits", 9, [[[0]]])}, automatic=True),
    records.CheckpointBegun("checkpoint", "checkpoints/checkpoint"),
    records.CheckpointSaved("checkpoint", 2, 2.0, {"steps_completed": 2}, FILES, 2.0),
    records.CheckpointUsed("checkpoint"),
    records.Progress(0.5),
    records.Status("training"),
    records.Packages({"numpy": "2"}),
    records.Media(records.MediaKind.TABLE, "title", "series", 1, 1.0, b"{}"),
    records.ArtifactSaved("data", "reference", 1.0, "data", {}, {"v": 1}),
    records.Provenance({"argv": ["train.py"]}),
    records.Hparams({"optimizer": {"lr": 0.1}}),
    records.Labels(["label"]),
    records.Ended(3.0, records.Outcome.FAILED, "error"),
]


def frames(payloads, position=0):
    """A writer made from the format's description alone."""
    for payload in payloads:
        yield struct.pack("<II", len(payload), zlib.crc32(payload, position % 2**32)) + payload
        position += 8 + len(payload)


@examples(100)
@given(st.data(), st.sampled_from([0, 2**32 - 99, 2**40]))
def test_damaged_bytes_give_exactly_the_records_before_the_damage(data, position):
    whole = list(frames(map(encode, RECORDS), position))
    damaged = spliced(data.draw, b"".join(whole), st.binary(max_size=8))
    intact = max(n for n in range(len(whole) + 1) if damaged.startswith(b"".join(whole[:n])))
    stretch = RecordBatch.of(damaged, position)
    assert stretch.records == RECORDS[:intact]
    assert stretch.end == position + sum(map(len, whole[:intact]))


@examples(100)
@given(st.data(), st.sampled_from(RECORDS))
def test_any_payload_with_a_good_checksum_is_read_or_passed_over(data, record):
    payload = spliced(data.draw, encode(record), st.binary(max_size=4)) or b"\xc1"
    stream = b"".join(frames([encode(RECORDS[0]), payload, encode(RECORDS[1])]))
    stretch = RecordBatch.of(stream, 0)
    assert [stretch.records[0], stretch.records[-1], stretch.end] == [*RECORDS[:2], len(stream)]
    assert len(stretch.records) == (2 if stretch.malformed else 3)


@pytest.fixture
def ingest(make_trial, store):
    def ingest(payloads):
        """Between two good points, which must arrive. Returns whether the file was kept."""
        trial = make_trial()
        attempt = store.attempts.start(trial.id).uuid
        first, last = (encode(records.Scalars("good", n, 1.0, {"x": n})) for n in (1, 2))
        path = store.home.journals / f"{attempt}.{uuid.uuid4().hex}.{0:016d}.journal"
        path.write_bytes(b"".join(frames([encode(OPENED), first, *payloads, last])))
        store.ingester.ingest()

        assert not path.exists()
        assert store.results.series(trial.id, "good", "x").value.tolist() == [1, 2]
        read_everything(store, trial.id)
        return path.with_suffix(".damaged").exists()

    return ingest


def read_everything(store, trial_id):
    for row in store.results.series_summaries(trial_id):
        store.results.series(trial_id, row.group, row.name)
    for group in store.results.report_groups(trial_id):
        store.results.reports_with_batches(trial_id, group)
    store.catalog.experiment(store.catalog.trial(trial_id).experiment_id)
    for facet in (store.attempts, store.checkpoints, store.artifacts, store.media):
        facet.of_trial(trial_id)
    store.results.logs(trial_id)
    store.results.splits(trial_id)


@examples(25)
@given(data=st.data())
def test_a_record_of_the_wrong_shape_costs_only_itself(ingest, data):
    name = str(uuid.uuid4())
    own = [msgspec.msgpack.decode(encode(record)) for record in RECORDS]
    own = [[name if field == "checkpoint" else field for field in record] for record in own]
    for place in data.draw(st.lists(st.sampled_from(range(len(own))), min_size=1, max_size=3)):
        own[place] = altered(data.draw, own[place])
    ingest(map(encode, own))


def test_only_a_journal_that_lost_a_record_is_kept(ingest, caplog):
    assert not ingest(map(encode, RECORDS))
    assert not caplog.text
    ragged = msgspec.structs.replace(COLUMN, values=bytes(8))
    for bad in (
        [99, "of a later release"],
        records.Points("training", 1, 1.0, encode(["a", "b"]), bytes(8)),
        records.Report("training", 1, 1.0, {}, columns={"c": ragged}),
        records.ArtifactSaved("data", "no such kind", 1.0, "data", {}, {}),
        records.CheckpointBegun("checkpoint", "checkpoints/checkpoint"),
        records.CheckpointSaved("checkpoint", 2, math.nan, {}, FILES),
    ):
        caplog.clear()
        assert ingest([encode(bad)])
        assert "malformed record" in caplog.text


def test_a_report_whose_columns_fit_no_batches_can_still_be_read(ingest):
    empty = records.Column(b"", b"", b"")
    assert not ingest([encode(records.Report("training", 2, 1.0, {}, None, {"c": COLUMN}))])
    assert not ingest([encode(records.Report("training", 2, 1.0, {}, [{}], {"c": empty}))])


def test_other_files_among_the_journals_are_left_alone(ingest, store):
    strays = [store.home.journals / name for name in ("._a.b.0.journal", "a.b.0 (copy).journal")]
    for stray in strays:
        stray.write_bytes(b"\0\5\26\7")
    ingest([])
    assert sorted(store.home.journals.iterdir()) == strays

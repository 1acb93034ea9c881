"""An archive with a good hash but any content gives a store that works, or changes nothing."""

import shutil
import tracemalloc

import pytest
import zstandard
from fuzz.test_journals import read_everything
from fuzzing import ODD_VALUES, altered, examples, spliced
from hypothesis import given
from hypothesis import strategies as st
from quick.archive.test_archive import SAMPLE, changing, read_entries, sealed, state, stream_of

from undeterred.archive.importing import import_archive
from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.system.home import Home

ENTRIES = read_entries(SAMPLE)
CELLS = [
    (place, column)
    for place, entry in enumerate(ENTRIES)
    for column in range(len(entry.get("columns", ())))
]


@st.composite
def with_an_odd_cell(draw):
    place, column = draw(st.sampled_from(CELLS))
    rows = [row.copy() for row in ENTRIES[place]["rows"]]
    row = rows[draw(st.sampled_from(range(len(rows))))]
    same_type = ODD_VALUES.filter(lambda value: type(value) is type(row[column]))
    row[column] = draw(ODD_VALUES if row[column] is None else same_type | ODD_VALUES)
    return stream_of([*ENTRIES[:place], ENTRIES[place] | {"rows": rows}, *ENTRIES[place + 1 :]])


@st.composite
def with_an_odd_entry(draw):
    place = draw(st.sampled_from(range(len(ENTRIES))))
    entry = ENTRIES[place]
    key = draw(st.sampled_from([key for key in entry if key != "content"]))
    odd = entry | {key: altered(draw, entry[key])}
    return stream_of([*ENTRIES[:place], odd, *ENTRIES[place + 1 :]])


@st.composite
def with_entries_moved(draw):
    return stream_of(spliced(draw, ENTRIES, st.lists(st.sampled_from(ENTRIES), max_size=2)))


@st.composite
def with_odd_bytes(draw):
    return spliced(draw, stream_of(ENTRIES), st.binary(max_size=4))


@pytest.fixture
def attempt_import(home, tmp_path):
    def attempt_import(data):
        """Returns the refusal, if there is one."""
        path.write_bytes(data)
        before = state(home)
        with Store.for_one_call(Home(home)) as store:
            try:
                imported = import_archive(store, path)
            except UndeterredError as error:
                assert state(home) == before
                assert str(error).startswith("Cannot import")
                assert len(str(error).splitlines()) == 1
                return str(error)
            trials = store.finder.page("labels is null or labels is not null").trials
            assert len(trials) == sum(len(one.trial_ids) for one in imported)
            for trial in trials:
                read_everything(store, trial.id)
        shutil.rmtree(home)

    (path := tmp_path / "archive").touch()
    return attempt_import


@examples(8, shrinks=False)
@given(stream=with_an_odd_cell() | with_an_odd_entry() | with_entries_moved() | with_odd_bytes())
def test_a_scrambled_archive_is_refused_or_gives_a_store_that_works(attempt_import, stream):
    attempt_import(sealed(stream))


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [("reports", "batch_series", '["x"]'), ("trials", "state", "\0"), ("projects", "notes", "[1]")],
)
def test_a_cell_that_would_break_reading_is_refused(attempt_import, table, column, value):
    assert "malformed row" in attempt_import(changing(table, column, value))


def test_a_small_archive_cannot_ask_for_much_memory(attempt_import):
    many = 2**22
    rows = {"type": "rows", "table": "logs", "columns": ["text"]}
    bombs = [
        changing("chunks", "data", b"\x08" + zstandard.compress(bytes(24 * many))),
        sealed(stream_of([ENTRIES[0], rows | {"rows": [[]] * many}])),
        sealed(stream_of([ENTRIES[0], rows | {"rows": [[[[]] * many]]}])),
    ]
    attempt_import(b"")
    tracemalloc.start()
    try:
        assert all("malformed" in attempt_import(bomb) for bomb in bombs)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()

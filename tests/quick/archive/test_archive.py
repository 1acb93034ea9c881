"""Archives carry experiments whole, and a bad one changes nothing."""

import contextlib
import hashlib
import itertools
import os
import random
import shutil
import sqlite3
import struct
from pathlib import Path

import msgspec
import pytest
import sqlalchemy as sa
import zstandard
from support import undeterred

from undeterred import client
from undeterred.catalog import schema
from undeterred.catalog.runs import scripts
from undeterred.catalog.store import Store
from undeterred.catalog.transfer import merging, tables
from undeterred.client import export_experiments, import_experiments
from undeterred.errors import StorageError, UndeterredError
from undeterred.journal import records
from undeterred.link.base import open_link
from undeterred.system.home import Home

# A paused search (trials 1 and 2), a finished trial with a registered model, and a script.
SAMPLE = Path(__file__).parents[2] / "released" / "version-1.undeterred"
BEST = "checkpoints/da3989b6-f271-456a-b79e-868094a5a855"


@contextlib.contextmanager
def script(name="other", **spec_changes):
    store = Store()
    identity = {"external_experiment_id": name, "external_trial_id": name}
    spec = scripts.begin(store, {"name": name}, {"lr": 0.5}, **identity)
    with contextlib.closing(open_link(msgspec.structs.replace(spec, **spec_changes))) as link:
        yield link
    scripts.finish(store, spec, records.Outcome.COMPLETED)


def save_checkpoint(link, step=1):
    folder = link.begin_checkpoint()
    (folder / "empty").mkdir()
    (folder / "weights").write_text(f"step {step}")
    link.commit_checkpoint(folder, step, 0.0, {"steps_completed": step})
    return folder


@pytest.fixture
def switch(request, monkeypatch, tmp_path, kept_in):
    """From a store in SQLite to new ones, in each kind of database."""
    monkeypatch.delenv("UNDETERRED_DATABASE", raising=False)

    def switch(name):
        if kept_in == "postgres":
            request.getfixturevalue("use_new_database")()
        monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / name))
        return Store().home.root

    return switch


def dump(home):
    """Rows as they are stored, in the order of their keys."""

    def rows(table):
        query = sa.select(sa.text("*")).select_from(table).order_by(*table.primary_key)
        return [dict(row) for row in connection.execute(query).mappings()]

    with Store.for_one_call(Home(home)) as store, store.database.reading() as connection:
        return {name: rows(table) for name, table in schema.tables.tables.items()}


def without_ids(rows):
    """Each id gives way to the whole row that it names, so two stores can be compared."""
    by_id = {name: {row.get("id"): row for row in table} for name, table in rows.items()}

    def spelled_out(row):
        told = {}
        for key, value in row.items():
            if key.endswith("_id") and isinstance(value, int):
                table = key.removesuffix("_id").removesuffix("s") + "s"
                told[key] = spelled_out(by_id[table][value])
            elif key not in ("id", "location", "processes"):
                told[key] = value
        return told

    rows["artifacts"].sort(key=lambda row: row["name"])  # They have no id to keep an order.
    return {name: [spelled_out(row) for row in table] for name, table in rows.items()}


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file()
        and (path.read_bytes(), os.access(path, os.X_OK))
        for path in folder.rglob("*")
    }


def state(home):
    paths = {str(path.relative_to(home)) for path in home.rglob("*") if not path.is_dir()}
    own = {"catalog.db", *(f"catalog.db{end}" for end in ("-wal", "-shm", ".lock", ".import-lock"))}
    return dump(home), paths - own, {path.name for path in home.parent.iterdir()}


def test_every_row_and_file_arrives_under_new_ids(home, switch, tmp_path, caplog):
    import_experiments(SAMPLE)
    outside = {"storage": str(tmp_path / "shared"), "artifact_storage": str(tmp_path / "shared")}
    with script("rich") as link:
        link.append(records.Report("training", 5, 1.0, {"loss": float("inf")}))
        with link.saving_artifact("near", "file", {}) as folder:
            (folder / "a.txt").write_text("near")
    with script("rich", **outside) as link:
        link.append(records.Report("training", 5, 2.0, {"loss": 1.0}))
        link.append(records.Media(records.MediaKind.TABLE, "t", "s", 1, 1.0, b"{}"))
        link.append(records.ArtifactSaved("data", "reference", 1.0, "/data/set", {}, {}))
        with link.saving_artifact("far", "folder", {}) as folder:
            (folder / "b.txt").write_text("far")
        checkpoint = save_checkpoint(link)
    work = link.trial_folder() / "attempts/1/work"
    (work / "nothing").mkdir(parents=True)
    (work / "é\n.sh").write_bytes(random.Random(0).randbytes(2**21 + 1))
    (work / "é\n.sh").chmod(0o755)
    (work / "latest").symlink_to(work / "é\n.sh")
    (work / "dataset").symlink_to(tmp_path / "shared")
    (link.trial_folder() / "work").symlink_to("attempts/1/work")
    with script("left behind") as link:
        save_checkpoint(link)

    export_experiments([1, 2, 3, 4], tmp_path / "archive")
    assert "Left out 1 " in caplog.text
    (work / "dataset").unlink()
    client.get_experiment(5).delete()
    target = switch("target")
    client.create_workspace("first").create_project("first")
    with script() as link:
        link.append(records.Report("training", 1, 1.0, {"loss": 1.0}))
    imported = import_experiments(tmp_path / "archive")

    assert [(one.source_id, one.id, one.trial_ids) for one in imported] == [
        (1, 2, {1: 2, 2: 3}),
        (2, 3, {3: 4}),
        (3, 4, {4: 5}),
        (4, 5, {5: 6}),
    ]
    before = state(target)
    again = import_experiments(tmp_path / "archive")
    assert [(one.is_new, one.trial_ids) for one in again] == [
        (False, o.trial_ids) for o in imported
    ]
    assert state(target) == before

    client.get_experiment(1).delete()
    client.delete_workspace("first")
    sent, arrived = without_ids(dump(home)), without_ids(dump(target))
    # A new table fails here until it is filled above, or is knowingly left out.
    left_out = {"writers", "removals", "users", "tokens", "leases", "served_experiments"}
    left_out |= {"attempt_tokens"}
    assert {name for name, rows in arrived.items() if not rows} == left_out
    assert {table.name for table in tables.LEFT_OUT} == left_out
    assert arrived == sent | {"writers": [], "leases": []}
    assert {row["hidden"] for row in arrived["chunks"]} == {0, 1}

    artifacts = {row.name: target / row.location for row in Store().artifacts.of_trial(6)}
    assert artifacts.pop("data") == Path("/data/set")
    assert {folder.parent for folder in artifacts.values()} == {target / "trials/6/artifacts"}
    assert contents(artifacts["far"]) == {"b.txt": (b"far", False)}
    shutil.rmtree(artifacts["far"])
    for old in range(1, 6):
        assert contents(target / f"trials/{old + 1}") == contents(home / f"trials/{old}")
    assert (target / "trials/6/work/latest").resolve() == target / "trials/6/attempts/1/work/é\n.sh"
    assert contents(target / "snapshots") == contents(home / "snapshots")
    stored = target / Store().checkpoints.get(checkpoint.name).location
    assert stored.parent == target / "checkpoints"
    assert contents(stored) == contents(checkpoint)


def test_only_ids_that_the_import_translates_lack_a_foreign_key():
    columns = (column for table in schema.tables.sorted_tables for column in table.c)
    loose = {str(c) for c in columns if c.name.endswith("_id") and not c.foreign_keys}
    assert loose == {"search_events.report_id", "experiments.external_id", "trials.external_id"}


def test_a_paused_search_carries_on_under_its_new_ids(kept_in, home):
    with script() as link:
        for step in range(20):
            link.append(records.Report("validation", step, 1.0, {"loss": 1.0}))
    assert import_experiments(SAMPLE)[0].trial_ids == {1: 2, 2: 3}

    undeterred("resume", 2)
    for trial_id, base in ((2, 0.125), (3, 0.25), (6, 0.5)):
        loss = client.get_trial(trial_id).series("loss").value.tolist()
        assert loss == [base ** (1 + batch // 2) for batch in range(8)]
    assert [r.trial_run_id for r in client.get_trial(3).iter_metrics("training")] == [1, 1, 1, 2]
    events = [row for row in dump(home)["search_events"] if row["experiment_id"] == 2]
    assert [(row["trial_number"], row["step"]) for row in events] == [
        *itertools.product(range(3), (4, 8, None))
    ]


def test_names_and_numbers_that_are_taken_stay_with_their_holders(switch, tmp_path, caplog):
    def register(name):
        with script(name) as link:
            uuid = save_checkpoint(link).name
        client.get_model("net").register_version(uuid)
        return uuid

    def versions():
        return {v.model_version: v.checkpoint.uuid for v in client.get_model("net").list_versions()}

    client.create_model("net")
    first, second = register("a"), register("b")
    export_experiments(2, tmp_path / "second")
    export_experiments([1, 2], tmp_path / "both")

    switch("in parts")
    import_experiments(tmp_path / "second")
    assert [one.is_new for one in import_experiments(tmp_path / "both")] == [True, False]
    assert versions() == {1: first, 2: second}

    switch("occupied")
    client.create_model("net")
    own = register("a")
    import_experiments(tmp_path / "both")
    assert [uuid for _, uuid in sorted(versions().items())] == [own, first, second]
    assert "Version 1 of model 'net' is version 3 here" in caplog.text
    assert "without its external_id 'a'" in caplog.text


def test_an_export_is_whole_or_absent(kept_in, tmp_path):
    (out := tmp_path / "out").mkdir()
    with script() as link:
        checkpoint = save_checkpoint(link)
        with pytest.raises(UndeterredError, match="Experiment 1 is running"):
            export_experiments([1], out / "a")
    with pytest.raises(UndeterredError, match="no experiment 9"):
        export_experiments([1, 9], out / "a")
    (checkpoint / "weights").write_text("step 2")
    with pytest.raises(StorageError, match="weights has changed"):
        export_experiments([1], out / "a")
    (out / "mine").write_text("precious")
    with pytest.raises(UndeterredError, match="already exists"):
        export_experiments([1], out / "mine")
    assert contents(out) == {"mine": (b"precious", False)}


def test_files_move_without_the_write_lock_and_go_again_if_the_rows_fail(home, monkeypatch):
    Store()
    move, moved = shutil.move, []

    def move_beside_a_writer(source, place):
        with contextlib.closing(sqlite3.connect(home / "catalog.db", timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
        moved.append(move(source, place))

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move_beside_a_writer)
        patch.setattr(merging, "_warn_of_missing_sources", interrupted)
        with pytest.raises(KeyboardInterrupt):
            import_experiments(SAMPLE)
    assert len(moved) == 8
    assert (client.list_experiments(), state(home)[1]) == ([], set())
    assert len(import_experiments(SAMPLE)) == 3


@pytest.mark.parametrize("place", [{"project": "p"}, {"workspace": "w", "project": "p"}])
def test_an_archive_need_not_hold_the_default_project(place, tmp_path, monkeypatch):
    store = Store()
    scripts.finish(
        store, scripts.begin(store, {"name": "a", **place}, {}), records.Outcome.COMPLETED
    )
    export_experiments([1], tmp_path / "archive")
    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "other"))
    import_experiments(tmp_path / "archive")
    (found,) = Store().catalog.experiments()
    assert (found.workspace, found.project) == (place.get("workspace", "Uncategorized"), "p")


def read_entries(path):
    """A reader written from the documentation alone."""
    data = path.read_bytes()
    assert hashlib.sha256(data[:-32]).digest() == data[-32:]
    first_line, _, frame = data[:-32].partition(b"\n")
    assert first_line == b"undeterred archive 1"
    stream = zstandard.ZstdDecompressor().stream_reader(frame)
    entries = []
    while length := stream.read(4):
        entry = msgspec.msgpack.decode(stream.read(int.from_bytes(length, "little")))
        entries.append(
            entry | {"content": stream.read(entry["size"])} if "size" in entry else entry
        )
    return entries


def stream_of(entries):
    parts = []
    for entry in entries:
        payload = msgspec.msgpack.encode({k: v for k, v in entry.items() if k != "content"})
        parts += [struct.pack("<I", len(payload)), payload, entry.get("content", b"")]
    return b"".join(parts)


def sealed(stream, version=1):
    data = b"undeterred archive %d\n" % version + zstandard.compress(stream)
    return data + hashlib.sha256(data).digest()


def adding(*extra):
    *entries, end = read_entries(SAMPLE)
    return sealed(stream_of([*entries, *extra, end]))


def changing(table, column, value):
    entries = read_entries(SAMPLE)
    entry = next(entry for entry in entries if entry.get("table") == table)
    entry["rows"][0][entry["columns"].index(column)] = value
    return sealed(stream_of(entries))


def replacing(start, *others):
    entries = read_entries(SAMPLE)
    index = next(i for i, e in enumerate(entries) if e.get("path", b"").startswith(start.encode()))
    entries[index : index + 1] = [other | {"path": entries[index]["path"]} for other in others]
    return sealed(stream_of(entries))


def file(path, content=b"x", **changes):
    entry = {"type": "file", "path": path.encode(), "size": len(content), "content": content}
    return entry | {"executable": False, "modified": 0} | changes


def symlink(path, target):
    return {"type": "link", "path": path.encode(), "target": target.encode()}


def test_a_bad_archive_is_refused_and_changes_nothing(home, tmp_path):
    with script():
        (path := tmp_path / "bad").touch()
    before, good = state(home), SAMPLE.read_bytes()
    for data, reason in [
        (b"", "not an archive"),
        (good[:-1], "truncated or damaged"),
        (good[:500] + bytes([good[500] ^ 1]) + good[501:], "truncated or damaged"),
        (sealed(b"", version=3), "newer Undeterred"),
        (sealed(stream_of([{"type": "header", "catalog": "9999"}])), "newer Undeterred"),
        (sealed(b"\xff" * 4), "claims an entry"),
        (sealed(stream_of(read_entries(SAMPLE)[:-1])), "cannot be decompressed"),
        (adding(file("trials/1/../../../escaped")), "leads outside"),
        (adding(file(str(tmp_path / "escaped"))), "leads outside"),
        (adding(file("trials/1/huge", size=2**62)), "room for"),
        (adding(file("trials/1/work/model.py")), "clashes"),
        (adding(symlink("trials/1/out", str(tmp_path))), "leads out"),
        (adding(symlink("trials/1/work/out", "../..")), "leads out"),
        (adding({"type": "copy", "path": b"trials/1/x", "source": b"../catalog.db"}), "it lacks"),
        (adding(symlink("trials/1/in", "."), symlink("trials/1/in/out", "..")), "leads out"),
        (replacing(f"{BEST}/weights", file("")), "does not match its hash"),
        (replacing(f"{BEST}/weights"), "lacks"),
        (replacing("snapshots/", file("")), "snapshot"),
        (changing("checkpoints", "location", str(tmp_path)), "outside the store"),
        (changing("checkpoints", "files", '{"../a": {"size": 0, "sha256": ""}}'), "leads outside"),
        (changing("experiments", "storage", "../elsewhere"), "outside the store"),
        (changing("experiments", "snapshot", "../catalog"), "invalid name"),
        (changing("experiments", "state", "BORED"), "malformed row"),
        (changing("trials", "experiment_id", 99), "malformed row"),
        (changing("chunks", "data", b"\x04junk"), "malformed row"),
    ]:
        path.write_bytes(data)
        with pytest.raises(UndeterredError, match=f"Cannot import .*bad: .*{reason}"):
            import_experiments(path)
        assert state(home) == before

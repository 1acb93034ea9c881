import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from undeterred.catalog import schema
from undeterred.catalog.database import migrating
from undeterred.catalog.store import Store
from undeterred.errors import NotFoundException, StorageError, UndeterredError
from undeterred.system.home import Home


@pytest.mark.parametrize("kept_in", ["sqlite"], indirect=True)
def test_the_migrations_build_the_same_catalog_as_a_new_store_gets(store):
    with sqlalchemy.create_engine("sqlite://").begin() as migrated, store.database.reading() as new:
        migrating.upgrade(migrated)
        for connection in (migrated, new):
            context = MigrationContext.configure(connection)
            assert context.get_current_revision() == schema.REVISION
            assert compare_metadata(context, schema.tables) == []
        assert new.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_no_migration_imports_code_that_may_change():
    migrations = list(Path(schema.__file__).parent.glob("migrations/versions/*.py"))
    assert len(migrations) == int(schema.REVISION)
    assert [path.name for path in migrations if "undeterred" in path.read_text()] == []


def test_several_processes_can_create_a_store_at_once(request, kept_in):
    if kept_in == "postgres":
        request.getfixturevalue("use_new_database")()  # One with no tables yet.
    code = "from undeterred import core\nwith core.init() as c: print(c.run.id)"
    started = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)
    ]
    assert sorted(int(process.communicate()[0]) for process in started) == [1, 2, 3, 4]


def test_a_store_from_a_newer_release_is_refused(store):
    with store.database.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StorageError, match="newer Undeterred"):
        Store()


def test_a_file_that_is_no_catalog_is_named_and_left_alone(home):
    home.mkdir()
    (home / "catalog.db").write_text("notes " * 100)
    with pytest.raises(StorageError, match=r"catalog\.db"):
        Store()
    assert (home / "catalog.db").read_text() == "notes " * 100


def test_a_store_can_be_moved(trial, tmp_path):
    writer = trial.attempt()
    writer.report(1, 3.0)
    writer.save(1)
    trial.store.database.disconnect()
    moved = Store(Home(trial.store.home.root.rename(tmp_path / "elsewhere, with? odd#name")))
    moved.refresh()
    assert moved.results.series(trial.id, "training", "m").value.tolist() == [3.0]
    (checkpoint,) = moved.checkpoints.of_trial(trial.id)
    assert (moved.home.locate(checkpoint.location) / "weights").read_text() == "1"


@pytest.mark.parametrize("missing", [99, 10**30])
def test_a_missing_id_is_named(store, missing):
    with pytest.raises(NotFoundException, match=f"no trial {missing}"):
        store.catalog.trial(missing)
    with pytest.raises(NotFoundException, match=f"no experiment {missing}"):
        store.catalog.experiment(missing)


@pytest.mark.parametrize("setting", ["UNDETERRED_URL", "UNDETERRED_DATABASE"])
def test_a_setting_for_another_store_is_not_ignored(monkeypatch, setting):
    monkeypatch.setenv(setting, "anything")
    with pytest.raises(UndeterredError, match=setting):
        Store()

import os
import shutil
import signal
import subprocess
import sys
import traceback

import pytest
import sqlalchemy as sa
from services.postgres import PASSWORD
from support import printed, undeterred

from undeterred import client, init
from undeterred.catalog.database import migrating
from undeterred.catalog.store import Store
from undeterred.errors import CatalogUnreachable, StorageError, UndeterredError
from undeterred.system.home import Home
from undeterred.system.masking import MASK, Masker

pytestmark = pytest.mark.cluster
in_postgres = pytest.mark.parametrize("kept_in", ["postgres"], indirect=True)


def refusal(home=None):
    with pytest.raises(UndeterredError) as raised:
        Store(home and Home(home)).refresh()
    return str(raised.value)


def test_the_migrations_build_the_same_catalog_as_a_new_store_gets(postgres, use_new_database):
    from undeterred.catalog.database.postgres import dialect
    from undeterred.catalog.database.postgres.server import Server

    migrated, new = use_new_database(), use_new_database()
    Store()
    engine = sa.create_engine(dialect.URL, creator=Server(migrated, 5).connect)
    with engine.begin() as connection:
        migrating.upgrade(connection)
    engine.dispose()

    def definitions(url):
        """A migration puts its columns last, so the order of a table's lines does not count."""
        dump = postgres.run("pg_dump", "-s", "-T", "store_folder", "-T", "alembic_version", url)
        lines = (line for line in dump.splitlines() if not line.startswith(("--", "\\")))
        statements = "\n".join(lines).split(";")
        return sorted(sorted(one.replace(",\n", "\n").split("\n")) for one in statements)

    assert len(definitions(new)) > 100
    assert definitions(migrated) == definitions(new)
    revision = "SELECT version_num FROM alembic_version"
    assert postgres.execute(revision, migrated) == postgres.execute(revision, new)


@in_postgres
def test_a_folder_opens_with_its_own_catalog_only(
    trial, home, tmp_path, monkeypatch, postgres, use_new_database
):
    own = os.environ["UNDETERRED_DATABASE"]
    writer = trial.attempt()
    writer.report(1, 3.0)
    writer.save(1)
    writer.close()

    assert f"is the catalog of the store {home}" in refusal(tmp_path / "another")
    assert f"is the catalog of the store {home}" in refusal(
        shutil.copytree(home, tmp_path / "copy")
    )
    wrong = use_new_database()
    assert "does not hold the catalog" in refusal()
    assert postgres.execute("SELECT * FROM pg_tables WHERE schemaname = 'public'", wrong) == []
    note = (home / "catalog.db").rename(tmp_path / "note")
    assert "Restore that file" in refusal()
    note.rename(home / "catalog.db")
    Store(Home(tmp_path / "another"))
    assert "does not hold the catalog" in refusal()
    monkeypatch.delenv("UNDETERRED_DATABASE")
    assert "Set UNDETERRED_DATABASE" in refusal()
    Store(Home(tmp_path / "sqlite"))

    monkeypatch.setenv("UNDETERRED_DATABASE", own.replace("postgresql:", "postgres:"))
    assert "has its catalog in SQLite" in refusal(tmp_path / "sqlite")
    assert trial.series().value.tolist() == [3.0] and len(trial.checkpoints()) == 1
    shutil.rmtree(home)
    assert "no longer in" in refusal()


@in_postgres
def test_a_catalog_that_is_replaced_under_an_open_store_takes_no_journal(trial, home, postgres):
    writer = trial.attempt()
    writer.report(1, 3.0)
    writer.close()
    url = os.environ["UNDETERRED_DATABASE"]
    postgres.drop(url)
    postgres.execute(f"CREATE DATABASE {url.rpartition('/')[2]}")
    for _ in ("empty", "another store's"):
        with pytest.raises(UndeterredError, match="does not hold the catalog"):
            trial.store.ingester.ingest()
        Store(Home(home.with_name("another")))
    assert len(list((home / "journals").iterdir())) == 1


def test_a_pairing_that_a_crash_left_half_made_is_finished(home, use_new_database):
    use_new_database()
    Store()
    note = (home / "catalog.db").read_text()
    (home / "catalog.db").unlink()
    Store()
    assert (home / "catalog.db").read_text() == note


def test_an_unfit_database_is_refused(postgres, use_new_database):
    postgres.execute("CREATE TABLE users (name text)", use_new_database())
    assert "needs an empty database" in refusal()
    use_new_database("TEMPLATE template0 ENCODING LATIN1")
    assert "must have encoding UTF8" in refusal()


def test_no_error_shows_the_password(postgres, monkeypatch):
    place = f"127.0.0.1:{postgres.port}"
    causes = {
        f"postgresql://tests:hunter2@{place}/postgres": "password authentication failed",
        f"postgresql://{place}/postgres?user=tests&password=hunter2": "password authentication",
        f"postgresql://tests:a@hunter2@{place}/postgres": "must be a URL",
        f"postgresql://tests:a/hunter2@{place}/postgres": "must be a URL",
        f"postgresql://tests:%hunter2@{place}/postgres": "must be a URL",
        f"mysql://tests:hunter2@{place}/postgres": "must be a URL",
        postgres.url("missing"): 'database "missing" does not exist',
    }
    for url, cause in causes.items():
        monkeypatch.setenv("UNDETERRED_DATABASE", url)
        with pytest.raises(UndeterredError, match=cause) as raised:
            Store()
        told = "".join(traceback.format_exception(raised.value))
        assert "hunter2" not in told and "word-of-tests" not in told
        assert not isinstance(raised.value, CatalogUnreachable) and "\n" not in str(raised.value)
    short = "postgresql://tests:$1@host/name"
    assert Masker({"UNDETERRED_DATABASE": short}).text(f"at {short}") == f"at {MASK}"


def test_nothing_stored_holds_the_password(home, project, postgres, use_new_database):
    url = use_new_database()
    project.write(
        "show.py",
        """
        import os, urllib.parse
        url = os.environ["UNDETERRED_DATABASE"]
        print(url, urllib.parse.unquote(urllib.parse.urlsplit(url).password))
        """,
    )
    output = project.run(entrypoint="python3 show.py").stdout
    with init(hparams={"url": url, "note": PASSWORD}):
        pass
    assert f"{MASK} {MASK}" in printed(1)
    files = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert "word-of-tests" not in output + postgres.run("pg_dump", url) + repr(files)


@in_postgres
def test_a_forked_child_neither_uses_nor_keeps_its_parents_connection(trial, monkeypatch):
    code = """if True:
        import os, sys
        from undeterred.catalog.store import Store
        store = Store()
        backend = "SELECT pg_backend_pid()"
        with store.database.writing() as connection:
            own = connection.exec_driver_sql(backend).scalar()
            done, say_done = os.pipe()
            if not os.fork():
                store.database.disconnect()
                with store.database.reading() as childs:
                    os.write(say_done, b"%d" % childs.exec_driver_sql(backend).scalar())
                sys.stdin.read()
                os._exit(0)
            assert int(os.read(done, 20)) != own == connection.exec_driver_sql(backend).scalar()
            os.kill(os.getpid(), 9)
    """
    monkeypatch.setattr("undeterred.catalog.database.postgres.database.LOCK_WAIT_SECONDS", 20)
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as parent:
        assert parent.wait() == -signal.SIGKILL
        assert Store().catalog.add_trial(trial.experiment_id, 1, {}, 0) == 2


@in_postgres
def test_a_lock_that_stays_held_is_one_line(store, monkeypatch):
    monkeypatch.setattr("undeterred.catalog.database.postgres.database.LOCK_WAIT_SECONDS", 0.05)
    with store.database.writing(), pytest.raises(StorageError, match=r"lock timeout\.$"):
        Store().workspaces.create("late")


def test_a_dump_restores_into_another_database(tmp_path, postgres, use_new_database):
    first = use_new_database()
    with init(name="before", capture=False) as run:
        run.log({"loss": 0.5})
    assert client.get_trial(1).name == "before"
    postgres.run("pg_dump", "--format=custom", "--file=catalog.dump", first)
    postgres.run("pg_restore", "--dbname", use_new_database(), "catalog.dump")
    postgres.drop(first)
    assert "before" in undeterred("experiment", "list").stdout
    assert Store().results.series(1, "training", "loss").value.tolist() == [0.5]
    assert Store().catalog.create_experiment({"name": "after"}) == 2

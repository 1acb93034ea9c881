"""Debian's PostgreSQL on loopback, and a database of its own for each store that a test opens."""

import functools
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import urllib.parse
from pathlib import Path

import pytest

from undeterred.system.home import Home

PASSWORD = "p@ss/word-of-tests"
_PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
# The server refuses to run as root.
_AS_USER = {"user": "postgres", "group": "postgres", "extra_groups": []} if not os.getuid() else {}


class Postgres:
    """Its locale sorts text as a dictionary does, as that of most servers does."""

    def __init__(self, *, fsync):
        if _PROGRAMS is None:
            pytest.skip("PostgreSQL is not installed in /usr/lib/postgresql.")
        pytest.importorskip("psycopg")
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._numbers = itertools.count(1)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (self._folder / "password").write_text(PASSWORD)
        if _AS_USER:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "postgres")
        self.run(
            *("initdb", "-D", "data", "-U", "tests", "--pwfile=password", "--auth=password"),
            *("-E", "UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en", "--no-sync"),
        )
        with (self._folder / "data/postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\n"
                f"unix_socket_directories = ''\nfsync = {fsync}\n"
                "shared_buffers = 16MB\npassword_encryption = md5\n"
            )
        self.start()
        # Hashing a password slowly would cost every connection several milliseconds.
        self.execute(f"ALTER USER tests PASSWORD '{PASSWORD}'")

    def run(self, program, *arguments, check=True):
        command = [_PROGRAMS / program, *arguments]
        ended = subprocess.run(command, cwd=self._folder, capture_output=True, **_AS_USER)
        assert not (check and ended.returncode), ended.stderr.decode()
        return ended.stdout.decode()

    def start(self):
        self.run("pg_ctl", "start", "-D", "data", "-l", "log")

    def stop(self, mode):
        self.run("pg_ctl", "stop", "-D", "data", "-m", mode)

    def close(self):
        self.run("pg_ctl", "stop", "-D", "data", "-m", "immediate", check=False)
        shutil.rmtree(self._folder)

    def url(self, database, password=PASSWORD):
        quoted = urllib.parse.quote(password, safe="")
        return f"postgresql://tests:{quoted}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create(self, options=""):
        """Return the URL of a new, empty database."""
        name = f"store_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    @functools.cached_property
    def template(self):
        """The name of a database that holds a new catalog."""
        from undeterred.catalog.database.postgres.database import PostgresDatabase
        from undeterred.catalog.entities.workspaces import add_defaults

        url, home = self.create(), Home(self._folder / "template")
        home.journals.mkdir(parents=True)
        PostgresDatabase(home, url, add_defaults).disconnect()
        return url.rpartition("/")[2]

    def drop(self, url):
        self.execute(f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(scope="session")
def postgres():
    server = Postgres(fsync=False)
    yield server
    server.close()


@pytest.fixture
def use_new_database(postgres, home, monkeypatch):
    """A function that points UNDETERRED_DATABASE at an empty database, and returns its URL."""
    urls = []

    def use(options=""):
        urls.append(postgres.create(options))
        monkeypatch.setenv("UNDETERRED_DATABASE", urls[-1])
        return urls[-1]

    yield use
    for url in urls:
        postgres.drop(url)


@pytest.fixture
def catalog_in_postgres(postgres, use_new_database, home):
    """A copy of the template, which the test's store takes for a catalog that it began to make."""
    url = use_new_database(f"TEMPLATE {postgres.template}")
    owner = f"uuid = gen_random_uuid(), path = $${home.resolve()}$$"
    postgres.execute(f"UPDATE store_folder SET {owner}", url)

"""Stop a real PostgreSQL in the middle of transactions, and start it again."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest
from server_support import Server
from services.postgres import Postgres
from support import undeterred, wait_until

from undeterred import init
from undeterred.catalog.database import outages
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.errors import CatalogUnreachable
from undeterred.storage import files

pytestmark = pytest.mark.cluster

SCRIPT = """
import sys, undeterred
with undeterred.init(name=sys.argv[1], capture=False) as run:
    print(run.id, flush=True)
    for step, _ in enumerate(sys.stdin):
        run.log({"x": step}, step=step)
        print(step, flush=True)
"""


@pytest.fixture(scope="module")
def postgres():
    server = Postgres(fsync=True)
    yield server
    server.close()


def waits_for(postgres, event):
    return postgres.execute(f"SELECT query FROM pg_stat_activity WHERE wait_event = '{event}'")


@contextlib.contextmanager
def outage(postgres, mode):
    postgres.stop(mode)
    try:
        yield
    finally:
        postgres.start()


@contextlib.contextmanager
def outage_within_a_write(postgres, mode, table, provoke=lambda: None):
    """It begins once a transaction has got as far as to write to `table`."""
    import psycopg

    url = os.environ["UNDETERRED_DATABASE"]
    with contextlib.closing(psycopg.connect(url)) as holder:
        holder.execute(f"LOCK {table} IN EXCLUSIVE MODE")
        provoke()
        wait_until(lambda: waits_for(postgres, "relation"))
        with outage(postgres, mode):
            yield


class Script:
    def __init__(self, name, **variables):
        self.process = subprocess.Popen(
            [sys.executable, "-c", SCRIPT, name],
            env=os.environ | variables,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.trial_id = int(self.process.stdout.readline())

    def log(self, count):
        for _ in range(count):
            print(file=self.process.stdin, flush=True)
            self.process.stdout.readline()

    def check(self, count):
        with self.process:
            self.process.stdin.close()
            assert self.process.wait() == 0, self.process.stderr.read()
        store = Store()
        assert store.catalog.trial(self.trial_id).state is State.COMPLETED
        assert store.results.series(self.trial_id, "training", "x").value.tolist() == [
            *range(count)
        ]


@pytest.mark.parametrize("mode", ["immediate", "fast"])
def test_a_managed_experiment_rides_it_out(mode, home, project, postgres, use_new_database):
    use_new_database()
    store = Store()
    running = project.start(
        hyperparameters={"save_checkpoint_seconds": 0.1, "metrics_base": 0.5},
        scheduling_unit=5,
        min_checkpoint_period={"batches": 5},
    )
    wait_until(lambda: len(store.checkpoints.of_trial(1)) > 1)
    with outage_within_a_write(postgres, mode, "checkpoints"):
        assert any("Waiting for it" in line for line in running.stdout)
    output = running.stdout.read()
    assert running.wait() == 0, output

    trial = store.catalog.trial(1)
    assert (trial.state, trial.restarts) == (State.COMPLETED, 0)
    loss = store.results.series(1, "training", "loss")
    assert loss.step.tolist() == [*range(1, 101)]
    assert loss.value.tolist() == [0.5 ** (1 + batch // 5) for batch in range(100)]
    saved = store.checkpoints.of_trial(1)
    assert [row.step for row in saved] == [*range(5, 101, 5)]
    assert all(files.seal(home / row.location) == row.files for row in saved)
    assert {path.name for path in (home / "checkpoints").iterdir()} == {row.uuid for row in saved}


@pytest.mark.parametrize("mode", ["immediate", "fast"])
def test_a_script_that_is_ending_waits_and_a_command_does_not(mode, postgres, use_new_database):
    use_new_database()
    script = Script("local")
    script.log(5)
    with outage(postgres, mode):
        script.log(5)
        failed = undeterred("experiment", "list", check=False)
        assert failed.returncode == 1 and failed.stderr.count("\n") == 1, failed.stderr
        assert f"Cannot reach the catalog postgresql://127.0.0.1:{postgres.port}/" in failed.stderr
    with outage_within_a_write(postgres, mode, "attempts", script.process.stdin.close):
        assert "Waiting for it" in script.process.stderr.readline()
    script.check(10)


def test_a_server_and_its_scripts_ride_it_out(home, tmp_path, postgres, use_new_database):
    use_new_database()
    with Server(home) as server:
        remote = {"UNDETERRED_URL": server.url, "UNDETERRED_TOKEN": server.token}
        script = Script("remote", UNDETERRED_HOME=str(tmp_path / "laptop"), **remote)
        with outage_within_a_write(postgres, "immediate", "writers", lambda: script.log(5)):
            script.log(5)
            answer = server.http.get("/api/v1/experiments")
            assert answer.is_server_error and "CatalogUnreachable" in answer.json()["kinds"]
        script.check(10)
        server.get("experiments")


def test_a_commit_that_was_stored_but_never_confirmed_is_not_made_twice(postgres, use_new_database):
    use_new_database()
    store = Store()
    # A commit then waits, once it is on disk, for a standby that never comes.
    postgres.execute("ALTER SYSTEM SET synchronous_standby_names = 'nobody'")
    with outage(postgres, "fast"):
        pass
    postgres.execute("ALTER SYSTEM RESET ALL")

    def track():
        with init(name="once", capture=False):
            pass

    starting = threading.Thread(target=track)
    starting.start()
    wait_until(lambda: waits_for(postgres, "SyncRep"))
    with outage(postgres, "immediate"):
        pass
    starting.join()
    assert [(row.id, row.state) for row in store.catalog.experiments()] == [(1, State.COMPLETED)]
    assert len(store.attempts.of_trial(1)) == 1


def test_every_wait_can_end(postgres, use_new_database, monkeypatch):
    use_new_database()
    store = Store()
    store.database.retries_outages = True
    with outage(postgres, "fast"):
        with pytest.raises(CatalogUnreachable):
            store.database.wait_until_reachable(iter([True, False]).__next__)
        with monkeypatch.context() as patch, pytest.raises(CatalogUnreachable):
            patch.setattr(store.database, "keep_waiting", lambda: False)
            store.catalog.experiments()
        with monkeypatch.context() as patch, pytest.raises(CatalogUnreachable):
            patch.setattr(outages, "TIMEOUT_SECONDS", 0)
            store.catalog.experiments()
    assert store.catalog.experiments() == []

"""Who can open a store: its owner, a group, or someone who may only read."""

import contextlib
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
import tempfile
import textwrap
from pathlib import Path

import pytest
from support import local_store

from undeterred import client
from undeterred.errors import StorageError
from undeterred.system import permissions
from undeterred.system.home import Home

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="Only root can act as other users.")
ADA, BO, EVE, LAB = 61001, 61002, 61003, 61000


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.parametrize("made_first", [False, True])
@pytest.mark.parametrize(
    "first", [Home.from_environment, lambda: Home.for_server("http://a"), lambda: Home.for_node(0)]
)
def test_a_new_store_is_private(home, open_umask, made_first, first):
    if made_first:
        home.mkdir()
    permissions.create(first())
    assert mode(home) == 0o700


def test_a_script_makes_a_private_store_and_archive(home, open_umask, tmp_path):
    script = "import undeterred; undeterred.init().close()"
    subprocess.run([sys.executable, "-c", script], check=True)
    client.export_experiments(1, tmp_path / "archive")
    assert (mode(home), mode(tmp_path / "archive")) == (0o700, 0o600)


def test_of_existing_stores_only_the_default_one_is_closed(home, tmp_path, monkeypatch):
    local_store()
    home.chmod(0o755)
    local_store()
    assert mode(home) == 0o755
    monkeypatch.setattr(permissions, "default_root", lambda: home.resolve())
    local_store()
    assert mode(home) == 0o700


@pytest.mark.parametrize("use", ["project", "home", "tmp"])
def test_a_folder_with_another_use_keeps_its_mode(home, open_umask, monkeypatch, use):
    home.mkdir(0o755)
    if use == "project":
        (home / "train.py").touch()
    elif use == "home":
        monkeypatch.setenv("HOME", str(home))
    else:
        home.chmod(0o1777)
    before = mode(home)
    local_store()
    assert mode(home) == before
    added = [path for path in home.iterdir() if path.name != "train.py"]
    assert {"catalog.db", "trials", "snapshots"} <= {path.name for path in added}
    assert not [path for path in added if mode(path) & 0o077]


@pytest.fixture
def public():
    """A folder that other users can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        yield Path(folder)


@pytest.fixture
def python_of(public):
    """Run code as another user, who has only this test's files."""
    packages = [path for path in sys.path if path.endswith(("site-packages", "src"))]
    variables = {"PYTHONPATH": os.pathsep.join(packages), "HOME": str(public), "PATH": os.defpath}
    variables |= {"UNDETERRED_HOME": str(public / "store"), "UNDETERRED_SITE": os.devnull}
    variables |= {"UNDETERRED_SLOTS": str(public / "slots")}

    def start(user, python, code, groups=(LAB,)):
        return subprocess.run(
            [python, "-c", textwrap.dedent(code)],
            user=user,
            group=user,
            extra_groups=groups,
            umask=0o077,
            env=variables,
            cwd=public,
            capture_output=True,
            text=True,
        )

    def works(python):
        with contextlib.suppress(OSError):
            return not start(ADA, python, "import undeterred, msgspec").returncode

    python = next(filter(works, [sys.executable, "/usr/bin/python3"]), None)
    if python is None:
        pytest.skip("Other users cannot run this environment's Python.")

    def run(user, code, **options):
        done = start(user, python, code, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


TRAIN = """
import determined as det
with det.core.init() as context:
    given = det.get_cluster_info().trial.hparams["hf_token"]
    context.train.report_validation_metrics(1, {"loss": len(given)})
    with context.checkpoint.store_path({"steps_completed": 1}) as (folder, _):
        (folder / "weights.bin").touch(0o600)
"""
SUBMIT = """
    from undeterred import client
    config = {{"entrypoint": "python3 train.py", "hyperparameters": {{"hf_token": "{token}"}}}}
    config["searcher"] = {{"name": "single", "metric": "loss"}}
    assert client.create_experiment(config, "code").wait(0.1).name == "COMPLETED"
"""


@needs_root
def test_a_group_shares_a_store_but_not_its_secrets(public, python_of):
    (store := public / "store").mkdir()
    os.chown(store, 0, LAB)
    store.chmod(0o2770)
    (public / "code").mkdir(0o755)
    (public / "code" / "train.py").write_text(TRAIN)

    python_of(ADA, SUBMIT.format(token="adas-7q3z9x"))
    (adas,) = (store / "secrets").iterdir()
    python_of(
        BO,
        SUBMIT.format(token="bos-own-7q3z9x")
        + f"""
    import os
    assert [client.get_trial(n).series("loss", "validation").value[0] for n in (1, 2)] == [11, 14]
    assert not os.access("{adas}", os.R_OK)
    client.get_trial(1).list_checkpoints()[0].download("bos-copy")
    client.export_experiments(1, "archive")
    client.get_experiment(1).delete()
    client.import_experiments("archive")
    """,
    )
    assert [(p.stat().st_uid, mode(p)) for p in (store / "secrets").iterdir()] == [(BO, 0o600)]
    assert not (store / "trials" / "1").exists()
    python_of(
        ADA,
        """
        from undeterred import client
        client.get_trial(3).list_checkpoints()[0].download("adas-copy")
        for experiment in client.list_experiments():
            experiment.delete()
        """,
    )
    assert not [*(store / "trials").iterdir(), *(store / "checkpoints").iterdir()]
    python_of(EVE, "import os; assert not os.access('store', os.R_OK)", groups=())


READ = """
    import socket
    socket.gethostname = lambda: "example"
    from undeterred import client, errors

    killed = client.get_trial(7)
    assert killed.series("loss").value.tolist() == [1, 0.5, 0.25]
    assert killed.state.name == "ERROR"
    assert client.get_experiment(2).notes == "Only in the WAL."
    client.export_experiments([e.id for e in client.list_experiments()], "archive")
    finished = client.get_experiment(2)
    for write in (finished.archive, lambda: client.create_model("m"), finished.delete):
        try:
            write()
        except errors.StorageError as error:
            print(error)
"""


@needs_root
def test_a_read_only_store_opens_whole(public, python_of, tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "released" / "0004.tar.gz") as tar:
        tar.extractall(tmp_path / "live", filter="data")
    with contextlib.closing(sqlite3.connect(tmp_path / "live/store/catalog.db")) as writer:
        writer.execute("UPDATE experiments SET notes = 'Only in the WAL.'")
        writer.commit()
        shutil.copytree(
            tmp_path / "live/store",
            store := public / "store",
            ignore=shutil.ignore_patterns("*-shm"),
        )
    subprocess.run(["chmod", "-R", "a+rX,go-w", store], check=True)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    assert store / "catalog.db-wal" in before

    refusals = python_of(BO, READ).splitlines()
    assert len(refusals) == 3
    assert all(line.startswith(f"The store {store} is read-only.") for line in refusals)
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before
    assert len(client.import_experiments(public / "archive")) == 6
    assert client.get_trial(7).series("loss").value.tolist() == [1, 0.5, 0.25]


def test_a_read_only_server_follows_the_store_and_keeps_its_sessions(home, monkeypatch):
    owners = local_store()
    owners.catalog.create_experiment({"name": "first"})
    monkeypatch.setattr("undeterred.catalog.store.is_read_only", lambda _: True)
    store = local_store()
    token = store.users.admit_owner("ada", None)
    session = store.users.begin_session(store.users.authenticate(token))
    owners.catalog.create_experiment({"name": "second"})
    store.refresh()
    assert [row.name for row in store.masked.catalog.experiments()] == ["first", "second"]
    assert store.users.authenticate(session).user == "ada"
    assert owners.users.all() == []
    with pytest.raises(StorageError, match="read-only"):
        store.users.issue_token("ada")


@needs_root
def test_anothers_private_store_is_refused_and_stops_no_script(public, python_of):
    (public / "store").mkdir(0o700)
    code = """
        import undeterred
        undeterred.init().log({"x": 1})
        try:
            undeterred.client.list_experiments()
        except undeterred.errors.StorageError as error:
            print(error)
    """
    assert python_of(EVE, code).startswith("You have no permission to open the store")
    code = """
        import sys
        from undeterred.cli import main
        sys.argv[1:], sys.stderr = ["sync"], sys.stdout
        try:
            main()
        except SystemExit as exit:
            assert exit.code == 1
    """
    assert "You have no permission to open the store" in python_of(EVE, code)

import os
import shutil

from support import undeterred

from undeterred import client, core
from undeterred.archive import exporting, importing
from undeterred.catalog.results import integrity
from undeterred.catalog.store import Store
from undeterred.system.home import Home

DATA = os.urandom(3_000_000)  # More than the archive's compressor remembers.
TRIAL = """
    from undeterred import Callback
    from undeterred.harness import noop

    with open("notes.txt", "a") as notes:
        notes.write("trial\\n")

    class Signing(Callback):
        def on_after_save_checkpoint(self, trainer, folder):
            with open(folder / "code/notes.txt", "a") as notes:
                notes.write(folder.name)

    class Controller(noop.NoOpController):
        def save(self, path):
            super().save(path)
            self.context._core._attempt.link.extract_code(path / "code")

    class Trial(noop.NoOpTrial):
        trial_controller_class = Controller
"""


def copies(*folders):
    """How many times the disk holds the data, unpacked."""
    found = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    # Reading the catalog's files would drop this process's locks on them.
    sized = (path for path in found if path.stat().st_size == len(DATA))
    return len({path.stat().st_ino for path in sized if path.read_bytes() == DATA})


def test_a_search_stores_its_code_once_and_no_write_reaches_another_copy(project, home, tmp_path):
    project.write("mine.py", TRIAL)
    project.write("notes.txt", "submitted\n")
    (project.folder / "data.bin").write_bytes(DATA)
    shared = tmp_path / "shared"
    settings = {
        "entrypoint": "mine:Trial",
        "min_checkpoint_period": {"batches": 50},
        "checkpoint_storage": {"type": "shared_fs", "host_path": str(shared)},
    }
    project.run(**settings, searcher={"name": "random", "max_trials": 3})
    project.run(**settings, callbacks=["mine:Signing"])
    client.get_trial(1).fork(step=50, activate=False)

    store = Store()
    rows = [row for trial in range(1, 6) for row in store.checkpoints.of_trial(trial)]
    assert len(rows) == 9
    assert (copies(shared), copies(home)) == (1, 1)
    for row in rows:
        signature = row.uuid if row.trial_id == 4 else ""
        assert (shared / row.uuid / "code/notes.txt").read_text() == f"submitted\n{signature}"
        assert (shared / row.uuid / "code/data.bin").read_bytes() == DATA
    for trial in range(1, 5):
        assert (home / f"trials/{trial}/work/notes.txt").read_text() == "submitted\ntrial\n"
        assert (home / f"trials/{trial}/work/data.bin").read_bytes() == DATA
    undeterred("doctor")

    archive, elsewhere = tmp_path / "a.undeterred", tmp_path / "elsewhere"
    exporting.export(store, [1, 2, 3], archive)
    importing.import_archive(Store(Home(elsewhere)), archive)
    assert archive.stat().st_size < 3.5 * len(DATA)  # With the snapshot.
    assert (copies(elsewhere / "checkpoints"), copies(elsewhere / "trials")) == (1, 1)
    assert copies(elsewhere) == 2

    with core.init() as context, context.checkpoint.restore_path(rows[2].uuid) as folder:
        assert (folder / "code/data.bin").stat().st_nlink == 1
    assert copies(shared) == 1
    client.get_experiment(4).delete()

    # An edit of one checkpoint's code costs no trial its resume, and is undone for all.
    (shared / rows[0].uuid / "code/data.bin").write_text("edited")
    assert integrity.flaw_in(store.home, rows[1]) is None
    undeterred("doctor", "--repair")
    assert all((shared / row.uuid / "code/data.bin").read_bytes() == DATA for row in rows)
    assert [path.read_text() for path in home.glob("lost+found/*/code/*")] == ["edited"]
    shutil.rmtree(home / "lost+found")

    for experiment in (3, 2, 1):
        client.get_experiment(experiment).delete()
    assert not [*shared.iterdir(), *(home / "snapshots").iterdir()]


def test_a_later_attempt_writes_only_to_its_own_folder(project, home):
    project.write("notes.txt", "submitted\n")
    project.write(
        "train.sh",
        """
        if [ -e tried ]; then echo again >> notes.txt; else touch tried; exit 1; fi
        """,
    )
    settings = {"entrypoint": "sh train.sh", "searcher": {"max_length": 1}}
    project.run(**settings, check=False)
    project.run(**settings, max_restarts=1)
    first, second = (home / f"trials/{trial}/work" for trial in (1, 2))
    assert (first / "train.sh").samefile(second / "train.sh")
    assert (first / "notes.txt").read_text() == "submitted\n"
    assert (second / "notes.txt").read_text() == "submitted\nagain\n"

    # An edit through one idle folder must not be what another trial goes on with.
    (second / "train.sh").write_text("echo edited > notes.txt")
    undeterred("experiment", "continue", 1)
    client.get_experiment(1).wait(0.1)
    assert (first / "notes.txt").read_text() == "submitted\nagain\n"
    assert [p.read_text() for p in home.glob("lost+found/*/*")] == ["echo edited > notes.txt"]

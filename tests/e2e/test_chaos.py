"""A short campaign of `python -m chaos`, and proof that each of its checks can fail."""

import hashlib
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from undeterred.catalog import schema as t
from undeterred.catalog.store import Store
from undeterred.journal.records import FileDigest
from undeterred.system.home import Home

ROOT = Path(__file__).parents[2]

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)
    from chaos import checks, disk
    from chaos.ledger import Ledger
    from chaos.scenarios import SCENARIOS
    from chaos.stage import Stage
    from chaos.trials import witness

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the command needs Linux")


def chaos(*arguments, folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folder))
    without = [] if disk.can_be_made() else ["--without-full-disk"]
    command = [sys.executable, "-m", "chaos", "--seed", "1", *arguments, *without]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@on_linux
@pytest.mark.timeout(660)
def test_a_short_campaign_loses_nothing(tmp_path, monkeypatch):
    options = ("--scenarios", "served", "--faults", "6", "--seconds", "600")
    result = chaos(*options, folder=tmp_path, monkeypatch=monkeypatch)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = dict(re.findall(r"^  (\S.*?) +(\d+)$", result.stdout.replace(",", ""), re.M))
    assert int(counts["all"]) == 6
    assert int(counts["points acknowledged"]) >= 4 * 99


@on_linux
def test_a_campaign_that_runs_out_of_time_fails(tmp_path, monkeypatch):
    result = chaos("--seconds", "0", folder=tmp_path, monkeypatch=monkeypatch)
    assert result.returncode == 1
    assert "Time ran out" in result.stdout


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("twin"), SCENARIOS["random"], time.monotonic() + 170)
    stage.scenario.write(stage.folder / "code", 1, keeps_all=True)
    stage.finish()
    return stage


class Doctored:
    """A copy of a finished search's store, to be changed and then judged against the original."""

    def __init__(self, unbroken, folder):
        shutil.copytree(unbroken.home.root, folder, symlinks=True)
        self.store, self.ledger = Store(Home(folder)), Ledger()
        self.acknowledged = witness.acknowledged(unbroken.folder)
        self.twin = checks.results(self.store, self.ledger)
        (self.attempt,) = self.store.attempts.of_trial(1)
        self.saved = self.store.checkpoints.of_trial(1)[-1]
        self.weights = self.store.home.locate(self.saved.location) / "weights.bin"

    def execute(self, statement):
        with self.store.database.writing() as connection:
            connection.execute(statement)

    def change(self, table, **values):
        self.execute(table.update().filter_by(id=1).values(values))

    def change_checkpoint(self, **values):
        self.execute(t.checkpoints.update().filter_by(uuid=self.saved.uuid).values(values))

    def claim_a_cut(self):
        self.ledger.cut[self.attempt.uuid] = {p[2:] for p in self.acknowledged if p.writer == "1"}

    def violations(self):
        return " ".join(checks.violations(self.store, self.ledger, self.acknowledged, self.twin))


@pytest.fixture
def search(unbroken, tmp_path):
    return Doctored(unbroken, tmp_path / "doctored")


def lose_points(search):
    search.execute(t.chunks.delete().filter_by(attempt_id=search.attempt.id))


def reseal_other_weights(search):
    search.weights.write_bytes(b"other")
    digest = FileDigest(5, hashlib.sha256(b"other").hexdigest())
    search.change_checkpoint(files={**search.saved.files, "weights.bin": digest})


def seal_too_early(search):
    search.change_checkpoint(files={"weights.bin": search.saved.files["weights.bin"]})


def resume_from_corruption(search):
    search.change(t.attempts, checkpoint_uuid=search.saved.uuid)
    search.ledger.corrupted[search.saved.uuid] = search.attempt.started - 1


def pass_off_as_a_script(search):
    search.change(t.experiments, managed=False, name="script-1")
    search.ledger.finished_scripts.append("script-1")


DOCTORINGS = {
    "99 acknowledged points are lost": lose_points,
    "99 points were cut, yet are there": Doctored.claim_a_cut,
    "is listed, but is not whole": lambda s: s.weights.write_bytes(s.weights.read_bytes()[:-1]),
    "of trial 1 is listed": lambda s: s.weights.unlink(),
    "resumed from corrupt checkpoint": resume_from_corruption,
    "though it was left alone": lambda s: s.change_checkpoint(state="ERROR"),
    "and its twin 3": lambda s: s.twin.pop(3),
    "other hyperparameters": lambda s: s.change(t.trials, hparams={"rate": 1}),
    "another training loss curve": lambda s: s.execute(t.chunks.update().values(hidden=True)),
    "its twin's checkpoint at step 90": reseal_other_weights,
    "number 0 does not have its twin's checkpoint": seal_too_early,
    "does not have its twin's checkpoint": lambda s: s.change_checkpoint(hidden=True),
    "is left ERROR": lambda s: s.change(t.trials, state="ERROR"),
    "1 restarts for 0 kills": lambda s: s.change(t.trials, restarts=1),
    "script-1 finished, but is not": lambda s: s.ledger.finished_scripts.append("script-1"),
    "script-1 has another curve": pass_off_as_a_script,
}


def test_a_store_that_was_left_alone_passes(search):
    assert search.violations() == ""


@pytest.mark.parametrize("complaint", DOCTORINGS)
def test_a_doctored_store_is_found_out(search, complaint):
    DOCTORINGS[complaint](search)
    assert complaint in search.violations()


def test_points_that_were_cut_are_forgiven_but_not_their_curve(search):
    lose_points(search)
    search.claim_a_cut()
    assert "points" not in search.violations()
    assert "another training loss curve" in search.violations()

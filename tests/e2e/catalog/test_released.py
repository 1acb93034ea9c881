"""What a release stored opens in every later one. The files in released/ are never made again."""

import math
import socket
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from support import printed, undeterred

from undeterred import client
from undeterred.client import import_experiments

RELEASED = Path(__file__).parents[2] / "released"
REVISIONS = sorted(path.name.partition(".")[0] for path in RELEASED.glob("*.tar.gz"))


@pytest.fixture(params=REVISIONS)
def revision(request, home, monkeypatch):
    with tarfile.open(RELEASED / f"{request.param}.tar.gz") as tar:
        tar.extractall(home.parent, filter="data")
    # Only on the host that ran it can the killed script be known to have ended.
    monkeypatch.setattr(socket, "gethostname", lambda: "example")
    return request.param


def query(home, statement):
    with closing(sqlite3.connect(home / "catalog.db")) as connection:
        return connection.execute(statement).fetchall()


def check_the_first_three_experiments(tmp_path):
    assert [(e.name, e.state.name) for e in map(client.get_experiment, (1, 2, 3))] == [
        ("paused search", "PAUSED"),
        ("finished", "COMPLETED"),
        ("plain", "COMPLETED"),
    ]
    assert client.get_trial(2).hparams == {"metrics_base": 0.25}
    assert (
        client.get_trial(2).series("loss").value.tolist()
        == [1 / 4, 1 / 4, 1 / 16, 1 / 16] + [1 / 64] * 2
    )

    experiment, trial = client.get_experiment(2), client.get_trial(3)
    (project,) = client.get_workspace("lab").list_projects()
    assert (project.name, project.id) == ("vision", experiment.project_id)
    assert (set(experiment.labels), experiment.notes) == ({"baseline"}, "The one to beat.")
    with tarfile.open(experiment.download_code(tmp_path)) as code:
        assert code.getnames() == ["config.yaml", "train.py"]
    assert trial.hparams == {
        "optimizer": {"name": "sgd", "lr": 0.1},
        "layers": [8, 4],
        "bias": True,
    }
    assert trial.series("loss").step.tolist() == [1, 2, 3]
    assert str(trial.series("loss").value.tolist()) == "[2.0, nan, 0.5]"
    assert math.isnan(list(trial.iter_metrics("training"))[1].metrics["loss"])
    assert trial.series("accuracy").value.tolist() == [0.25, 0.5, 0.75]
    assert trial.splits() == {"train": [0, 1, 2], "validation": ["a", "b"]}
    assert printed(3) == ["step 1", "step 2", "step 3"]
    assert trial.list_files() == {"result.txt": 4}
    assert sorted(c.metadata["steps_completed"] for c in trial.list_checkpoints()) == [2, 3]

    version = client.get_model("classifier").get_version()
    assert (version.model_version, version.comment) == (1, "first")
    assert version.checkpoint.uuid == trial.top_checkpoint().uuid
    assert (
        Path(version.checkpoint.download(tmp_path / "best"), "weights").read_text() == "weights 3"
    )
    assert [report.metrics for report in version.iter_metrics("test")] == [{"accuracy": 0.625}]
    assert client.get_trial(4).metadata == {"data": {"version": 3}}


def check_the_fork_and_the_reproduction():
    fork, reproduction = client.get_trial(5), client.get_trial(6)
    assert fork.provenance["fork"]["trial"] == 1
    undeterred("resume", fork.experiment_id)
    assert fork.series("loss").value.tolist() == [0.125 ** (1 + batch // 2) for batch in range(12)]
    assert reproduction.provenance["reproduces"]["trial_id"] == 1
    curves = reproduction.diff(1).curves
    assert curves.points >= 8
    assert curves.parting is None


def test_a_released_store_opens_whole_and_resumes(revision, home, tmp_path):
    assert query(home, "SELECT * FROM alembic_version") == [(revision,)]
    last = 7 if revision >= "0004" else 5
    assert query(home, f"SELECT * FROM series WHERE trial_id = {last}") == []

    check_the_first_three_experiments(tmp_path)
    if revision >= "0003":
        plain = client.get_trial(4)
        assert plain.image("samples", "worst", step=3).tobytes() == bytes([200] * 6)
        assert plain.artifact("vocab").load() == {"a": 1}
        assert query(home, "SELECT name, role FROM users") == [("bo", "viewer")]
    killed = client.get_trial(last)
    assert (killed.state.name, printed(last)) == ("ERROR", ["last words"])
    assert killed.series("loss").value.tolist() == [1, 0.5, 0.25]
    assert query(home, "SELECT * FROM hparams WHERE trial_id < 5 ORDER BY trial_id, name") == [
        (1, "metrics_base", 0.125, None),
        (2, "metrics_base", 0.25, None),
        (3, "bias", 1.0, None),
        (3, "layers", None, "[8, 4]"),
        (3, "optimizer.lr", 0.1, None),
        (3, "optimizer.name", None, "sgd"),
    ]
    latest = "SELECT name, last_value FROM series JOIN chunks ON series.id = series_id"
    assert dict(query(home, f"{latest} WHERE trial_id = 3")) == {
        "loss": 0.5,
        "accuracy": 0.75,
        "diverged": None,
    }

    undeterred("resume", 1)
    assert client.get_experiment(1).state.name == "COMPLETED"
    for trial_id, base in ((1, 0.125), (2, 0.25), (last + 1, 0.5)):
        loss = client.get_trial(trial_id).series("loss").value.tolist()
        assert loss == [base ** (1 + batch // 2) for batch in range(8)]
    assert [r.trial_run_id for r in client.get_trial(2).iter_metrics("training")] == [1, 1, 1, 2]
    if revision >= "0004":
        check_the_fork_and_the_reproduction()


def test_the_first_version_of_the_archive_opens_whole(tmp_path):
    import_experiments(RELEASED / "version-1.undeterred")
    check_the_first_three_experiments(tmp_path)

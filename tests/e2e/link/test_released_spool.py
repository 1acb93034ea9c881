"""What a release could not deliver is delivered by every later one."""

import socket
import tarfile
from pathlib import Path
from urllib.parse import quote

from server_support import Server
from typer.testing import CliRunner

from undeterred import client
from undeterred.cli.app import app

SPOOL = Path(__file__).parents[2] / "released/spool.tgz"


def test_a_released_spool_is_delivered_whole(home, tmp_path, monkeypatch):
    with tarfile.open(SPOOL) as tar:
        tar.extractall(tmp_path, filter="data")
    # Only on the host that ran it can the killed script be known to have ended.
    monkeypatch.setattr(socket, "gethostname", lambda: "example")
    with Server(tmp_path / "served") as server:
        spool = home / "servers" / quote(server.url, safe="")
        spool.parent.mkdir(parents=True)
        (tmp_path / "spool").rename(spool)
        monkeypatch.setenv("UNDETERRED_URL", server.url)
        monkeypatch.setenv("UNDETERRED_TOKEN", server.token)

        synced = CliRunner().invoke(app, ["sync"])

        assert synced.exit_code == 0, synced.output
        finished, killed = client.get_trial(1), client.get_trial(2)
        assert (finished.state.name, killed.state.name) == ("COMPLETED", "ERROR")
        assert finished.series("loss", "validation").value.tolist() == [1, 0.5]
        assert finished.artifact("vocab").load() == {"a": 1}
        folders = [one.download(tmp_path / one.uuid) for one in finished.list_checkpoints()]
        assert {Path(one, "weights").read_text() for one in folders} == {"weights 1", "weights 2"}
        assert killed.hparams == {"lr": 0.5}
        assert killed.series("loss").value.tolist() == [1, 0.5, 0.25]
        assert "last words" in "".join(killed.logs())
        assert not any((spool / "journals").iterdir())

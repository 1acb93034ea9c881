import shlex
import sys

import pytest
from store_contract import reached_by, served, server_in_thread  # noqa: F401

from undeterred import cli


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run a command, check its status, and return its output: stderr's if it failed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["undeterred", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return run

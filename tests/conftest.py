import os

import pytest
from support import Project

# Tests run side by side, and threads that spin on shared cores slow every one of them.
os.environ["OMP_NUM_THREADS"] = "1"
# An empty site file, in place of the one that this machine may have.
os.environ["UNDETERRED_SITE"] = os.devnull


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has a store of its own, and none of the settings of whoever runs it."""
    folder = tmp_path / "store"
    monkeypatch.setenv("UNDETERRED_HOME", str(folder))
    monkeypatch.setenv("UNDETERRED_SLOTS", str(tmp_path / "slots"))
    for name in ("UNDETERRED_URL", "UNDETERRED_DATABASE", "UNDETERRED_ATTEMPT", "DET_MASTER"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "code")
    yield made
    made.close()

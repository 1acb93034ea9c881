import os
import signal

import pytest
from support import Project

from undeterred.system import masking

pytest_plugins = [
    "services.postgres",
    "services.ray",
    "services.s3",
    "services.slurm",
    "store_support",
]

# Tests run side by side, and threads that spin on shared cores slow every one of them.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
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


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    """A process masks every secret that it has seen, and a test's are short and common."""
    monkeypatch.setattr(masking, "_remembered", frozenset())


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "code")
    yield made
    made.close()


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips",
        action="store_true",
        help="Fail what would be skipped, in an environment that was built to run it.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item.config)


def _failed_if_skipped(report, config):
    if report.skipped and config.getoption("forbid_skips"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped: {report.longrepr}"
    return report

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from undeterred import core


@pytest.fixture
def context():
    """The context of a plain script, which is recorded as trial 1."""
    with core.init() as opened:
        yield opened


@pytest.fixture
def on_ranks(tmp_path, monkeypatch):
    """Call a function with each rank's `DistributedContext`. A rank's error is its result."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("undeterred.runtime.collectives._CONNECT_TIMEOUT_SECONDS", 60)

    def run(size, function, nodes=1, **options):
        each = size // nodes

        def one(rank):
            ranks = core.DistributedContext(
                rank=rank,
                size=size,
                local_rank=rank % each,
                local_size=each,
                cross_rank=rank // each,
                cross_size=nodes,
                **options,
            )
            try:
                return function(ranks)
            finally:
                ranks.close()

        with ThreadPoolExecutor(size) as pool:
            futures = [pool.submit(one, rank) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]

    return run


@pytest.fixture
def script(project):
    """Run text as a plain Python script."""

    def run(text, *arguments):
        command = [sys.executable, project.write("plain.py", text), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run

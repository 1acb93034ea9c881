"""Run experiments as a user does: a folder of code, a config, and the real command."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from undeterred.catalog.store import Store
from undeterred.system.home import Home

COMMAND = [sys.executable, "-m", "undeterred"]
NO_OP = "undeterred.harness.noop:NoOpTrial"


def undeterred(*arguments, check=True, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=170, **options
    )
    if check:
        assert result.returncode == 0, result.stdout + result.stderr
    return result


def wait_until(condition, seconds=60):
    """Return the condition's first true value. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)
    return value


def local_store():
    """The test's store itself, even while the client reaches it through a server."""
    return Store(Home(Path(os.environ["UNDETERRED_HOME"]).resolve()))


def printed(trial_id):
    """The lines that a trial wrote to stdout."""
    return [row.text for row in Store().results.logs(trial_id) if row.stream == "stdout"]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both_are_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = (
            merged(base[key], value) if both_are_sections and key != "max_length" else value
        )
    return result


class Project:
    """A code folder. Unless told otherwise, its config runs the no-op trial for 100 batches."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self._started = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def config(self, **settings):
        defaults = {
            "entrypoint": NO_OP,
            "searcher": {
                "name": "single",
                "metric": "validation_error",
                "max_length": {"batches": 100},
            },
            "reproducibility": {"experiment_seed": 7},
            "max_restarts": 0,
            "checkpoint_storage": {"save_trial_latest": 1000},
        }
        path = self.folder.parent / f"{self.folder.name}-{time.monotonic_ns()}.yaml"
        path.write_text(json.dumps(merged(defaults, settings), indent=2))
        return path

    def run(self, *arguments, check=True, env=None, **settings):
        """Run to the end. Experiments and trials are numbered from 1 in each test."""
        config = self.config(**settings)
        return undeterred("run", config, self.folder, *arguments, check=check, env=env)

    def start(self, *arguments, **settings):
        return self.start_command("run", self.config(**settings), self.folder, *arguments)

    def start_command(self, *arguments):
        process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            process.stdout.close()

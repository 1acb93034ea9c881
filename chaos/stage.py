"""One search, and a user who starts again whatever has stopped."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from chaos.disk import Disk
from chaos.ledger import Ledger
from chaos.scenarios import Scenario
from chaos.trials import witness
from undeterred.catalog.rows import AttemptRow, ExperimentRow, State
from undeterred.catalog.store import Store
from undeterred.system.home import Home

_TICK_SECONDS = 0.05
_TENDING_SECONDS = 0.2
_INHERITED_SETTINGS = ("UNDETERRED_", "DET_")


class OutOfTime(Exception):
    pass


class Stage:
    """In its folder, only `disk/` is ever filled. Tracked scripts have their spool beside it."""

    def __init__(self, folder: Path, scenario: Scenario, deadline: float) -> None:
        self.folder = folder
        self.scenario = scenario
        self.deadline = deadline
        self.home = Home(folder / "disk/store")
        self.disk: Disk | None = None
        self.ledger = Ledger()
        self.server: subprocess.Popen[bytes] | None = None
        self.is_over = False
        self._command: subprocess.Popen[bytes] | None = None
        self._script: subprocess.Popen[bytes] | None = None
        self._scripts_started = 0
        self._tended = 0.0
        self._token = secrets.token_hex()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        for name in ("disk", "tmp"):
            (folder / name).mkdir(parents=True)
        (folder / witness.POINTS_FILE).touch()

    @contextlib.contextmanager
    def store(self) -> Iterator[Store]:
        """As it is: nothing is ingested, and no connection stays open to ease a recovery."""
        with Store.for_one_call(self.home) as store:
            yield store

    def experiment(self) -> ExperimentRow | None:
        if not self.home.catalog.exists():
            return None
        with self.store() as store:
            return next((row for row in store.catalog.experiments() if row.managed), None)

    def open_attempts(self) -> list[AttemptRow]:
        if not (experiment := self.experiment()):
            return []
        with self.store() as store:
            running = store.catalog.trials(experiment.id, [State.RUNNING])
            return [store.attempts.of_trial(trial.id)[-1] for trial in running]

    def progress(self) -> int:
        """It grows with each point that is acknowledged to the search's trials."""
        noted = (self.folder / witness.POINTS_FILE).read_bytes()
        return noted.count(b"\n") - noted.count(b"script-")

    def wait(self, until: Callable[[], object]) -> None:
        """Keep things going until then, or until the search has ended."""
        while not (self.is_over or until()):
            self._tend()

    def idle(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > end)

    def finish(self) -> None:
        (self.folder / witness.DAWDLE_FILE).unlink(missing_ok=True)
        self.wait(lambda: False)
        while _runs(self._command) or self._script or not self._server_listens():
            self._tend()
        if self.scenario.is_served:
            syncing = self._undeterred("sync", is_remote=True)
            while _runs(syncing):
                self._tend()

    def note(self, text: str) -> None:
        with (self.folder / "commands.log").open("a") as log:
            print(f"=== {time.time():.3f} {text}", file=log)

    def _tend(self) -> None:
        time.sleep(_TICK_SECONDS)
        if (now := time.monotonic()) > self.deadline:
            raise OutOfTime
        if now - self._tended < _TENDING_SECONDS:
            return
        self._tended = now
        if self.scenario.is_served and not _runs(self.server):
            self.server = self._undeterred("serve", "--port", str(self._port))
        if self._server_listens() and not (self.is_over or _runs(self._command)):
            self._tend_search()
        if self.scenario.is_served and not _runs(self._script):
            self._tend_scripts()

    def _tend_search(self) -> None:
        is_remote = self.scenario.is_served
        detach = ["--detach"] if is_remote else []
        if (experiment := self.experiment()) is None:
            config = ["config.yaml", "--slots", "2"]
            self._command = self._undeterred("run", *config, *detach, is_remote=is_remote)
        elif experiment.state.is_final:
            self.is_over = True
        elif not (experiment.supervisor and experiment.supervisor.runs_here()):
            number = str(experiment.id)
            self._command = self._undeterred("resume", number, *detach, is_remote=is_remote)

    def _tend_scripts(self) -> None:
        if self._script and self._script.returncode == 0:
            self.ledger.finished_scripts.append(f"script-{self._scripts_started}")
        self._script = None
        if not self.is_over and (self.folder / witness.DAWDLE_FILE).exists():
            self._scripts_started += 1
            name = f"script-{self._scripts_started}"
            self._script = self._start("chaos.trials.tracked", name, is_remote=True)

    def _server_listens(self) -> bool:
        """True too where none is needed."""
        with socket.socket() as probe:
            return not (self.scenario.is_served and probe.connect_ex(("127.0.0.1", self._port)))

    def _undeterred(self, *arguments: str, is_remote: bool = False) -> subprocess.Popen[bytes]:
        return self._start("undeterred", *arguments, is_remote=is_remote)

    def _start(self, *arguments: str, is_remote: bool) -> subprocess.Popen[bytes]:
        variables = {k: v for k, v in os.environ.items() if not k.startswith(_INHERITED_SETTINGS)}
        variables |= {
            "UNDETERRED_HOME": str(self.folder / "client" if is_remote else self.home.root),
            "UNDETERRED_URL": f"http://127.0.0.1:{self._port}" if is_remote else "",
            "UNDETERRED_TOKEN": self._token,
            "UNDETERRED_SLOTS": str(self.folder / "slots"),
            "UNDETERRED_SITE": os.devnull,
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.folder / "tmp"),
            witness.FOLDER_VARIABLE: str(self.folder),
        }
        self.note(" ".join(arguments))
        with (self.folder / "commands.log").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=self.folder / "code",
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )


def _runs(process: subprocess.Popen[bytes] | None) -> bool:
    return process is not None and process.poll() is None

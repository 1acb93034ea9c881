"""What a spool holds for one attempt, besides its journals.

```text
beginning, ending    what the server is to be told; the heartbeat touches the first
agent                the process that delivers for a managed attempt, which has no beginning
begun, ended         the server has been told
mirrored             what the server has of folder/
folder/              the trial's folder, with artifacts/ until they are delivered
checkpoints/         those not delivered yet, and the latest one
restored/            checkpoints that the attempt has read
snapshots/           its code
```
"""

import contextlib
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any, TypeVar

from undeterred.journal.files import JournalFile
from undeterred.journal.records import Outcome
from undeterred.journal.spec import AttemptSpec
from undeterred.link.http.messages import FinishRequest, StartRequest
from undeterred.system import packing, stop_signals
from undeterred.system.disk import atomic_write, writing_to
from undeterred.system.home import Home

# Another host's process cannot be checked, and a job may be suspended for a long while.
_PRESUMED_DEAD_SECONDS = 24 * 3600

_Note = TypeVar("_Note")


class AttemptSpool:
    """One attempt's part of `home`, the folder in which results wait for their server."""

    def __init__(self, home: Home, attempt_uuid: str) -> None:
        self.home = home
        # Only a managed attempt has one.
        self.token: str | None = None
        self.is_mirrored = True
        self.uuid = attempt_uuid
        self.root = home.attempt_spool(attempt_uuid)
        self.trial_folder = self.root / "folder"
        self.artifacts = self.trial_folder / "artifacts"
        self.checkpoints = self.root / "checkpoints"
        self.restored = self.root / "restored"
        self.code = Home(self.root)

    @classmethod
    def of(cls, spec: AttemptSpec) -> "AttemptSpool":
        assert spec.server is not None
        # A script's spec may have come from another host.
        is_here = spec.managed or Path(spec.home).is_dir()
        home = Home(Path(spec.home), spec.server) if is_here else Home.for_server(spec.server)
        spool = cls(home, spec.uuid)
        spool.token = spec.token
        spool.is_mirrored = spec.placement is None or spec.placement.node == 0
        return spool

    @classmethod
    def all_in(cls, home: Home) -> list["AttemptSpool"]:
        """Return them in the order that their runs began, in which they must get their ids."""
        names = {file.attempt for file in JournalFile.all_in(home.journals)}
        names |= {path.name for path in home.attempt_spool("*").parent.glob("*")}
        spools = [cls(home, name) for name in sorted(names)]
        starts = {one.uuid: start for one in spools if (start := one.start_request)}
        # Only the wall clock can compare two boots, or two machines that share a spool.
        by_time = sorted(starts.values(), key=lambda start: start.time)
        machines = [*dict.fromkeys(start.process.machine for start in by_time)]

        def order(spool: "AttemptSpool") -> tuple[float, ...]:
            if (start := starts.get(spool.uuid)) is None:
                return ()
            return machines.index(start.process.machine), start.stamp, start.time

        return sorted(spools, key=order)

    @property
    def start_request(self) -> StartRequest | None:
        """The request is kept only where the attempt began, not where its run was unpickled."""
        return self.read("beginning", StartRequest)

    @property
    def begun(self) -> AttemptSpec | None:
        return self.read("begun", AttemptSpec)

    def has(self, note: str) -> bool:
        return (self.root / note).exists()

    def read(self, note: str, kind: type[_Note]) -> _Note | None:
        try:
            return packing.decode((self.root / note).read_bytes(), kind)
        except FileNotFoundError:
            return None

    def write(self, note: str, value: Any) -> None:
        with writing_to(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.root / note, sync=True, sync_parent=True) as partial:
                partial.write_bytes(packing.encode(value))

    def journals(self) -> list[JournalFile]:
        return JournalFile.all_in(self.home.journals, self.uuid)

    def heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.root / "beginning")

    def is_abandoned(self) -> bool:
        """Whether the script that began the attempt has gone."""
        start = self.start_request
        if start and (start.process.runs_here() or not start.process.may_be_alive()):
            return not start.process.runs_here()
        return self._last_alive() < time.time() - _PRESUMED_DEAD_SECONDS

    def finish_request(self) -> FinishRequest | None:
        """Return the script's own request, or one on behalf of a script that has gone."""
        is_abandoned = self.is_abandoned()  # Asked first: it may end and exit in between.
        if ending := self.read("ending", FinishRequest):
            return ending
        if is_abandoned and self.has("beginning"):
            stop = stop_signals.cause(self.home.root, self.uuid)
            return FinishRequest(Outcome.KILLED if stop else Outcome.LOST, stop, self._last_alive())
        return None

    def is_delivered(self) -> bool:
        return not self.journals() and (self.has("ended") or not self.has("beginning"))

    def release(self, folder_name: str) -> None:
        """Delete a delivered folder. A callback may still be reading the latest checkpoint."""
        if (self.checkpoints / folder_name).exists():
            if (earlier := self.read("latest", str)) not in (None, folder_name):
                # Renamed first, so that a reader can tell whether it has seen the whole.
                going = self.root / f".{uuid.uuid4().hex}"
                with contextlib.suppress(FileNotFoundError):
                    (self.checkpoints / str(earlier)).rename(going)
                shutil.rmtree(going, ignore_errors=True)
            self.write("latest", folder_name)
        else:
            shutil.rmtree(self.artifacts / folder_name, ignore_errors=True)

    def remove(self) -> None:
        # First, so that what a crash leaves is never taken for a run that has yet to begin.
        (self.root / "beginning").unlink(missing_ok=True)
        for file in self.journals():
            file.path.unlink(missing_ok=True)
        stop_signals.remove_notes(self.home.root, self.uuid)
        shutil.rmtree(self.root, ignore_errors=True)

    def _last_alive(self) -> float:
        for path in (self.root / "beginning", self.root):
            with contextlib.suppress(FileNotFoundError):
                return path.stat().st_mtime
        return time.time()

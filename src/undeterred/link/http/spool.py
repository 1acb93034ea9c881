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
from undeterred.system.disk import sync_path, writing_to
from undeterred.system.home import Home

# Another host's process cannot be checked, and a job may be suspended for a long while.
_PRESUMED_DEAD_SECONDS = 24 * 3600

_Note = TypeVar("_Note")


class AttemptSpool:
    def __init__(self, spool: Home, attempt_uuid: str) -> None:
        self.spool = spool
        # Only a managed attempt has one.
        self.token: str | None = None
        self.is_mirrored = True
        self.uuid = attempt_uuid
        self.root = spool.attempt_spool(attempt_uuid)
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
        spool = Home(Path(spec.home), spec.server) if is_here else Home.for_server(spec.server)
        outbox = cls(spool, spec.uuid)
        outbox.token = spec.token
        outbox.is_mirrored = spec.placement is None or spec.placement.node == 0
        return outbox

    @classmethod
    def all_in(cls, spool: Home) -> list["AttemptSpool"]:
        """In the order that their runs began, which is the order in which they get their ids."""
        names = {file.attempt for file in JournalFile.all_in(spool.journals)}
        names |= {path.name for path in spool.attempt_spool("*").parent.glob("*")}
        outboxes = [cls(spool, name) for name in sorted(names)]
        wishes = {box.uuid: wish for box in outboxes if (wish := box.beginning)}
        # Only the wall clock can compare two boots, or two machines that share a spool.
        by_time = sorted(wishes.values(), key=lambda wish: wish.time)
        machines = [*dict.fromkeys(wish.process.machine for wish in by_time)]

        def place(box: "AttemptSpool") -> tuple[float, ...]:
            if (wish := wishes.get(box.uuid)) is None:
                return ()
            return machines.index(wish.process.machine), wish.stamp, wish.time

        return sorted(outboxes, key=place)

    @property
    def beginning(self) -> StartRequest | None:
        """Only where the attempt was begun, and not where a copy of its run has travelled to."""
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
        partial = self.root / f".{uuid.uuid4().hex}"
        with writing_to(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(packing.encode(value))
            sync_path(partial)
            partial.replace(self.root / note)
            sync_path(self.root)

    def journals(self) -> list[JournalFile]:
        return JournalFile.all_in(self.spool.journals, self.uuid)

    def show_life(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.root / "beginning")

    def is_abandoned(self) -> bool:
        """Whether the script that began the attempt has gone."""
        beginning = self.beginning
        if beginning and (beginning.process.runs_here() or not beginning.process.may_be_alive()):
            return not beginning.process.runs_here()
        return self._last_alive() < time.time() - _PRESUMED_DEAD_SECONDS

    def ending(self) -> FinishRequest | None:
        """The script's own, or the one for a script that has gone without a word."""
        is_abandoned = self.is_abandoned()  # Asked first: it may end and exit in between.
        if ending := self.read("ending", FinishRequest):
            return ending
        if is_abandoned and self.has("beginning"):
            stop = stop_signals.cause(self.spool.root, self.uuid)
            return FinishRequest(Outcome.KILLED if stop else Outcome.LOST, stop, self._last_alive())
        return None

    def is_delivered(self) -> bool:
        return not self.journals() and (self.has("ended") or not self.has("beginning"))

    def let_go_of(self, folder_name: str) -> None:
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
        stop_signals.remove_notes(self.spool.root, self.uuid)
        shutil.rmtree(self.root, ignore_errors=True)

    def _last_alive(self) -> float:
        for path in (self.root / "beginning", self.root):
            with contextlib.suppress(FileNotFoundError):
                return path.stat().st_mtime
        return time.time()

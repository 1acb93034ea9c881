"""The queue through which all a machine's users and stores share its slots.

Each holder keeps one small file that says what it holds and what it is waiting for. There is no
scheduler: under a lock, a holder works out from all the files whose turn it is. A file counts only
while its owner keeps it locked, so a dead process's slots are free at once.
"""

import contextlib
import fcntl
import os
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from undeterred.system import gpus
from undeterred.system.disk import writing_to
from undeterred.system.processes import user_name

FOLDER_VARIABLE = "UNDETERRED_SLOTS"
SHARING_VARIABLE = "UNDETERRED_SHARE_GPUS"
DEFAULT_PRIORITY = 42
# Amounts are whole thousandths of a slot, so that four quarters make exactly one.
WHOLE = 1000
# A supervisor that is suspended, as by Ctrl-Z, stops asking and so loses its place.
_STALE_SECONDS = 5


@dataclass(frozen=True)
class Terms:
    """The slots that an experiment's trials need, and its priority among the others."""

    candidates: Sequence[str]  # The slots that it can use.
    slots_per_trial: float
    most: float  # The most slots that it may hold.
    priority: int = DEFAULT_PRIORITY
    weight: float = 1.0
    most_for_user: int | None = None


class Claim(msgspec.Struct):
    """The slots that one process holds and waits for.

    Other users' releases read this too, so a new field needs a default.
    """

    user: str
    pid: int
    purpose: str
    terms: Terms
    held: dict[str, int] = {}
    waiting_since: float | None = None
    last_asked: float = 0.0

    @property
    def share(self) -> int:
        """How much of each of its slots a trial takes."""
        return min(max(int(self.terms.slots_per_trial * WHOLE), 1), WHOLE)

    @property
    def count(self) -> int:
        return max(int(self.terms.slots_per_trial), 1)

    @property
    def is_waiting(self) -> bool:
        return self.waiting_since is not None and time.time() - self.last_asked < _STALE_SECONDS

    def place_in_queue(self) -> tuple[int, float, float]:
        holding = sum(self.held.values()) / self.terms.weight
        return self.terms.priority, holding, self.waiting_since or 0

    def fit(self, used: Counter[str]) -> list[str] | None:
        """The fullest slots that have room, which leaves whole ones for those who need them."""
        roomy = [slot for slot in self.terms.candidates if used[slot] + self.share <= WHOLE]
        fullest = sorted(roomy, key=lambda slot: -used[slot])[: self.count]
        return fullest if len(fullest) == self.count else None


class SlotQueue:
    """One process's place in the queue."""

    def __init__(self, purpose: str, terms: Terms) -> None:
        self._claim = Claim(user_name(), os.getpid(), purpose, terms)
        self._name = f"{uuid.uuid4().hex}.json"
        self._fd: int | None = None
        # Those whom it last found in its way.
        self.waiting_for: list[str] = []

    def set_terms(self, terms: Terms) -> None:
        self._claim.terms = terms

    def try_to_take(self) -> list[str] | None:
        """Take one trial's slots, or return None. Ask again within seconds to keep the place."""
        claim, terms = self._claim, self._claim.terms
        if not terms.slots_per_trial:
            return []
        computing = computing_on(terms.candidates)  # Slow, so not under the lock.
        with _locked_folder() as folder:
            others = _read_claims(folder, but=self._name)
            after = sum(claim.held.values()) + claim.share * claim.count
            same_user = sum(sum(c.held.values()) for c in others if c.user == claim.user)
            is_capped = after > terms.most * WHOLE or (
                terms.most_for_user is not None and after + same_user > terms.most_for_user * WHOLE
            )
            claim.last_asked = time.time()
            # Behind all who wait already, even if the clock has been set back since they came.
            arrival = max([claim.last_asked, *((c.waiting_since or 0) + 1e-6 for c in others)])
            claim.waiting_since = None if is_capped else claim.waiting_since or arrival
            outsiders = [s for s in computing if all(s not in c.held for c in (claim, *others))]
            slots = None if is_capped else _slots_for(claim, others, outsiders)
            if slots is None:
                self.waiting_for = sorted(self._describe(other) for other in others if other.held)
                self.waiting_for += [f"a process outside the queue, on {gpu}" for gpu in outsiders]
            else:
                claim.held = dict(Counter(claim.held) + Counter(dict.fromkeys(slots, claim.share)))
                claim.waiting_since, self.waiting_for = None, []
            self._save(folder)
        return slots

    def release(self, slots: Sequence[str]) -> None:
        claim = self._claim
        if slots:
            claim.held = dict(Counter(claim.held) - Counter(dict.fromkeys(slots, claim.share)))
            with _locked_folder() as folder:
                self._save(folder)

    def stop_waiting(self) -> None:
        self.waiting_for = []
        if self._claim.waiting_since is not None:
            self._claim.waiting_since = None
            with _locked_folder() as folder:
                self._save(folder)

    def keep_fresh(self) -> None:
        """Touch the claim. Call this now and then, as /tmp is swept of files that are days old."""
        if self._fd is not None:
            os.utime(self._fd)

    def close(self) -> None:
        if self._fd is not None:
            (_folder() / self._name).unlink(missing_ok=True)
            os.close(self._fd)
            self._fd = None

    def _describe(self, other: Claim) -> str:
        return other.purpose + ("" if other.user == self._claim.user else f" of {other.user}")

    def _save(self, folder: Path) -> None:
        if self._fd is None:
            self._fd = os.open(folder / self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(self._fd, 0o644)  # Whatever the umask: every user has to read it.
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        os.ftruncate(self._fd, os.pwrite(self._fd, msgspec.json.encode(self._claim), 0))


def claims() -> list[Claim]:
    with _locked_folder() as folder:
        return _read_claims(folder)


def computing_on(slots: Sequence[str]) -> list[str]:
    """The GPUs that are in use. If nobody holds one of them, that is by an outsider."""
    return [] if os.environ.get(SHARING_VARIABLE) else gpus.in_use(slots)


def _folder() -> Path:
    # Not TMPDIR, which differs between users.
    return Path(os.environ.get(FOLDER_VARIABLE) or "/tmp/undeterred-slots")


@contextlib.contextmanager
def _locked_folder() -> Iterator[Path]:
    """Lock the queue's folder itself, as Linux may refuse to open another user's file in /tmp."""
    folder = _folder()
    with writing_to(folder):
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield folder
        finally:
            os.close(fd)


def _read_claims(folder: Path, but: str | None = None) -> list[Claim]:
    found = []
    for path in folder.glob("*.json"):
        # A file may go as it is read, and only its owner may remove a dead one.
        with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found += [] if path.name == but else [msgspec.json.decode(file.read(), type=Claim)]
            else:
                path.unlink()
    return found


def _slots_for(own: Claim, others: Sequence[Claim], unusable: Sequence[str]) -> list[str] | None:
    """Serve the waiting in order. One that does not fit keeps all it could use from those behind
    it, or a stream of small trials would starve it."""
    used = Counter(dict.fromkeys(unusable, WHOLE))
    for claim in (own, *others):
        used.update(claim.held)
    ahead = [c for c in others if c.is_waiting and c.place_in_queue() <= own.place_in_queue()]
    for claim in sorted(ahead, key=Claim.place_in_queue):
        if slots := claim.fit(used):
            used.update(dict.fromkeys(slots, claim.share))
        elif len(set(claim.terms.candidates) - set(unusable)) >= claim.count:
            used.update(dict.fromkeys(claim.terms.candidates, WHOLE))
    return own.fit(used)

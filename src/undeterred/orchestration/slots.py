"""The queue through which experiments share a machine's slots.

Each supervisor keeps one small file that says what it holds and what it is waiting for. There is no
scheduler: under a lock, a supervisor works out from all the files whose turn it is. The file of a
dead process counts for nothing, so its slots are free at once.
"""

import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import msgspec

from undeterred.store.disk import writing_to
from undeterred.store.liveness import Process

DEFAULT_PRIORITY = 42
# Amounts are whole thousandths of a slot, so that four quarters make exactly one.
WHOLE = 1000
# A supervisor that is suspended, as by Ctrl-Z, stops asking and so loses its place.
_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Terms:
    """What an experiment's trials need, and its standing among the others."""

    candidates: Sequence[str]  # The slots that it can use.
    slots_per_trial: float
    most: float  # The most slots that it may hold.
    priority: int = DEFAULT_PRIORITY
    weight: float = 1.0


class _Claim(msgspec.Struct):
    process: Process
    experiment_id: int
    terms: Terms
    held: dict[str, int] = {}
    waiting_since: float | None = None
    last_asked: float = 0.0

    @property
    def share(self) -> int:
        """How much of each of its slots a trial takes."""
        return min(max(int(self.terms.slots_per_trial * WHOLE), 1), WHOLE)

    def place_in_queue(self) -> tuple[int, float, float]:
        return (
            self.terms.priority,
            sum(self.held.values()) / self.terms.weight,
            self.waiting_since or 0,
        )

    def fit(self, used: Counter[str]) -> list[str] | None:
        """The fullest slots that have room, which leaves whole ones for those who need them."""
        count = max(int(self.terms.slots_per_trial), 1)
        roomy = [slot for slot in self.terms.candidates if used[slot] + self.share <= WHOLE]
        return sorted(roomy, key=lambda slot: -used[slot])[:count] if len(roomy) >= count else None


class SlotQueue:
    def __init__(self, folder: Path, experiment_id: int, terms: Terms) -> None:
        self._folder = folder
        self._path = folder / f"{uuid.uuid4().hex}.json"
        self._claim = _Claim(Process.current(), experiment_id, terms)
        self._lock = filelock.FileLock(folder / "lock")
        # The experiments that it last found in its way.
        self.waiting_for: list[int] = []
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def set_terms(self, terms: Terms) -> None:
        self._claim.terms = terms

    def try_to_take(self) -> list[str] | None:
        """One trial's slots, or None. Ask again within a few seconds to keep the place."""
        claim = self._claim
        if not claim.terms.slots_per_trial:
            return []
        wanted = claim.share * max(int(claim.terms.slots_per_trial), 1)
        if sum(claim.held.values()) + wanted > claim.terms.most * WHOLE:
            self.stop_waiting()
            return None
        with writing_to(self._folder), self._lock:
            claim.last_asked = time.time()
            claim.waiting_since = claim.waiting_since or claim.last_asked
            others = self._other_claims()
            slots = _turn_of(claim, others)
            self.waiting_for = sorted(other.experiment_id for other in others if other.held)
            if slots is not None:
                claim.held = dict(Counter(claim.held) + Counter(dict.fromkeys(slots, claim.share)))
                claim.waiting_since, self.waiting_for = None, []
            self._save()
        return slots

    def give_back(self, slots: Sequence[str]) -> None:
        claim = self._claim
        claim.held = dict(Counter(claim.held) - Counter(dict.fromkeys(slots, claim.share)))
        self._save()

    def stop_waiting(self) -> None:
        if self._claim.waiting_since is not None:
            self._claim.waiting_since, self.waiting_for = None, []
            self._save()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)

    def _save(self) -> None:
        partial = self._path.with_suffix(".partial")
        with writing_to(self._folder):
            partial.write_bytes(msgspec.json.encode(self._claim))
            partial.replace(self._path)

    def _other_claims(self) -> list[_Claim]:
        claims = []
        for path in self._folder.glob("*.json"):
            # A file may go as it is read, and a power cut may have left one empty.
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                claim = msgspec.json.decode(path.read_bytes(), type=_Claim)
                if not claim.process.may_be_alive():
                    path.unlink()
                elif path != self._path and claim.process.runs_here():
                    claims.append(claim)
        return claims


def _turn_of(own: _Claim, others: Sequence[_Claim]) -> list[str] | None:
    """Serve the waiting in order. One that does not fit keeps all it could use from those behind
    it, or a stream of small trials would starve it."""
    used: Counter[str] = Counter()
    for claim in (own, *others):
        used.update(claim.held)
    recently = own.last_asked - _PATIENCE_SECONDS
    waiting = [c for c in others if c.waiting_since is not None and c.last_asked > recently]
    for claim in sorted(waiting, key=_Claim.place_in_queue):
        if claim.place_in_queue() > own.place_in_queue():
            break
        slots = claim.fit(used)
        used.update(
            dict.fromkeys(slots, claim.share)
            if slots
            else dict.fromkeys(claim.terms.candidates, WHOLE)
        )
    return own.fit(used)

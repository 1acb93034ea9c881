"""Number the fits of one script, so that a restart gives each of them its own checkpoint.

A restarted script runs from its first line. A fit that had ended takes the state that it ended
with and trains no more, and nothing is recorded until the script reaches the fit that was cut
short. So a checkpoint's metadata lists the fits so far, and names the checkpoints that they need.
"""

import dataclasses
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from undeterred.core import Context
from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness.bridge import Bridge
from undeterred.journal.records import VALIDATION

logger = logging.getLogger("undeterred.core")


class _Fit(msgspec.Struct):
    # What it trains, and on which data. Unknown in a checkpoint that has no list of fits.
    identity: str | None
    # The latest that it can go on from exactly.
    checkpoint: str | None = None
    # Others that it may read, such as its best.
    spared: list[str] = []
    # Added to the trainer's own steps.
    offset: int = 0
    has_ended: bool = False


class _History(msgspec.Struct):
    """What a checkpoint's metadata holds under `fits`."""

    fits: list[_Fit] = []
    # Whether the last fit can go on from the checkpoint that holds this.
    is_exact: bool = True
    reported: dict[str, tuple[int, list[str]]] = {}
    # Whether a validation has reached the searcher's `max_time`.
    is_at_max_time: bool = False
    # A warm start's checkpoint, and how the first model that took it had been built.
    source: str | None = None
    first_build: str | None = None


@dataclasses.dataclass(frozen=True)
class Resume:
    """The checkpoint that a fit goes on from."""

    uuid: str
    folder: Path
    # Whether the fit had ended there and another had begun, so that it must not train.
    is_followed: bool
    # Whether the user has forked or continued the trial from there, perhaps with new settings.
    is_continued: bool


class FitBridge(Bridge):
    """A `Bridge` for all the fits of one attempt. It takes each trainer's own steps."""

    _of_attempt: ClassVar[dict[str, "FitBridge"]] = {}

    @classmethod
    def of(cls, core: Context) -> "FitBridge":
        """The attempt's one bridge, which writes through `core` from now on."""
        new = cls(core)
        bridge = cls._of_attempt.setdefault(new.spec.uuid, new)
        bridge.core, bridge.preempt = core, new.preempt
        if bridge is new:
            bridge.read_history()
        return bridge

    def __init__(self, core: Context) -> None:
        super().__init__(core)
        self._history = _History()
        # The fits of earlier attempts that the script has yet to reach.
        self._ahead: list[_Fit] = []
        self.is_fitting = False
        self._last_step = 0
        self._fitted: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def is_catching_up(self) -> bool:
        """Whether the script is repeating what an earlier attempt has recorded."""
        return bool(self._ahead)

    def only_checkpoint(self) -> str | None:
        """The checkpoint that the script's first fit will go on from, if it has begun no other."""
        is_only = len(self._ahead) == 1 and not self._history.fits
        return self._ahead[0].checkpoint if is_only else None

    def upcoming(self, identity: str) -> Resume | None:
        """Where the next fit goes on from, or None if it starts at its beginning."""
        place = self._place_of(identity)
        if place is None or (uuid := self._ahead[place].checkpoint) is None:
            return None
        try:
            folder = self.attempt.link.checkpoint_folder(uuid)
        except CheckpointNotFound:
            if uuid == self.spec.latest_checkpoint:
                raise
            return None
        is_continued = self.spec.is_continued and uuid == self.spec.latest_checkpoint
        is_followed = self._ahead[place].has_ended and place + 1 < len(self._ahead)
        return Resume(uuid, folder, is_followed, is_continued)

    def begin_fit(self, identity: str, resume: Resume | None, step: int) -> None:
        """Start a fit from what `upcoming` gave. Without that, its trainer is at `step`."""
        if self.spec.is_judged and self._history.is_at_max_time and not resume:
            raise InvalidExperimentException(
                "An earlier fit has reached searcher.max_time, where the searcher ends a trial, so "
                "this one would be cut short. Give the callback to the last fit alone, or log a "
                "time_metric of your own that runs on through all the fits."
            )
        place = self._place_of(identity)
        if self._ahead and not (resume and resume.is_followed):
            self._explain_going_back(identity, place, resume)
        if resume and place is not None:
            self._history.fits += self._ahead[: place + 1]
            self._history.fits[-1].identity = identity
            self._history.fits[-1].has_ended = False
            self._ahead = self._ahead[place + 1 :] if resume.is_followed else []
            metadata = self.core.checkpoint.get_metadata(resume.uuid)
            saved = _history_in(metadata)
            reported, self._history.is_at_max_time = saved.reported, saved.is_at_max_time
            self._latest = {group: (at, set(names)) for group, (at, names) in reported.items()}
            self._last_step = metadata["steps_completed"]
        else:
            self._history.fits.append(_Fit(identity, offset=max(self._last_step - step, 0)))
            self._ahead = []
        self._history.is_exact = resume is not None
        self.is_fitting = True

    def end_fit(self, step: int, *, has_ended: bool) -> None:
        """End a fit at its trainer's `step`. One that `has_ended` has just been saved."""
        if self.is_fitting:
            self._last_step = self.trial_step(step)
            self._history.fits[-1].has_ended = has_ended and self._history.is_exact
            self.is_fitting = False

    def trial_step(self, step: int) -> int:
        """A trainer's step among the trial's, which run on from one fit to the next."""
        if self.is_fitting:
            return self._history.fits[-1].offset + step
        return self._last_step if self._history.fits else step

    def report(self, group: str, step: int, epochs: float, metrics: Mapping[str, Any]) -> None:
        """Report at the trial's step. `batches` and `epochs` stay the trainer's own."""
        if self.is_catching_up:
            return
        timed = {"batches": step, "epochs": epochs, **metrics}
        super().report(group, self.trial_step(step), epochs, timed)
        time = timed.get(self._searcher.get("time_metric", ""))
        if group == VALIDATION and time is not None and self._searcher.get("max_time"):
            self._history.is_at_max_time |= bool(time >= self._searcher["max_time"])

    def has_validated(self, step: int) -> bool:
        return super().has_validated(self.trial_step(step))

    def save(
        self,
        step: int,
        store: Callable[[dict[str, Any]], str],
        *,
        is_exact: bool,
        spared: Iterable[str] = (),
    ) -> str:
        """Call `store` with a checkpoint's metadata, on every rank. It returns the UUID.

        If the fit could not go on exactly from this checkpoint, a restart uses the one before.
        """
        history, fit = self._history, self._history.fits[-1]
        history.is_exact = all(self.core.distributed.allgather(is_exact))
        history.reported = {group: (at, sorted(seen)) for group, (at, seen) in self._latest.items()}
        if history.is_exact:
            fit.checkpoint, fit.spared = None, list(spared)
        needed = (uuid for each in history.fits for uuid in (each.checkpoint, *each.spared))
        own = {"fits": msgspec.to_builtins(history), "depends_on": list(filter(None, needed))}
        uuid = store(
            self.checkpoint_metadata(self.trial_step(step)) | (own if self.is_chief else {})
        )
        if history.is_exact:
            fit.checkpoint = uuid
        return uuid

    def warm_start_for(self, model: Any, build: str, *, is_fit: bool = True) -> Path | None:
        """The source checkpoint's folder, if the model that is about to be fitted should take it.

        The first model does, and so does a new one with the same `build`, such as the next fold's.
        One that carries on from an earlier fit must keep what it has learned. A tuner's trial
        run is no fit.
        """
        history = self._history
        history.first_build = history.first_build or build
        is_new = not history.fits or (model not in self._fitted and build == history.first_build)
        if is_fit:
            self._fitted.add(model)
        if history.source is None or not is_new:
            return None
        try:
            return self.attempt.link.checkpoint_folder(history.source)
        except CheckpointNotFound:
            if self._ahead:  # The trial's own checkpoint has all that came of it.
                return None
            raise

    def signature(self, started_from: str | None) -> dict[str, Any]:
        """What marks a file that the script's trainer writes by itself in the current fit."""
        return {
            "trial": [self.spec.trial_id, self.spec.seed],
            "attempt": self.spec.uuid,
            "fit": len(self._history.fits) - 1,
            "started_from": started_from,
        }

    def is_done_again(self, signature: Mapping[str, Any] | None) -> bool:
        """Whether a file is an earlier attempt's, from the next fit or a later one.

        A script that resumes by itself finds such a file. Its trainer alone would not be exact.
        """
        return bool(
            signature
            and self.spec.managed
            and signature["trial"] == [self.spec.trial_id, self.spec.seed]
            and signature["attempt"] != self.spec.uuid
            and signature["fit"] >= len(self._history.fits)
        )

    def cannot_continue(self, reason: str) -> InvalidExperimentException:
        return InvalidExperimentException(
            f"{reason} So the trial cannot be forked or continued there. Use a warm start."
        )

    def read_history(self) -> None:
        uuid = self.spec.latest_checkpoint
        if uuid is None or self.spec.is_warm_start:
            self._history.source = uuid
            return
        saved = _history_in(self.core.checkpoint.get_metadata(uuid))
        self._history = _History(source=saved.source, first_build=saved.first_build)
        self._ahead = saved.fits or [_Fit(None)]
        if saved.is_exact:
            self._ahead[-1].checkpoint = uuid

    def _place_of(self, identity: str) -> int | None:
        """Find a fit among those ahead. A script may pass over fits that it knows to be done."""
        places = (i for i, fit in enumerate(self._ahead) if fit.identity in (None, identity))
        # Other data may be what the user continued the trial for.
        return next(places, 0 if self._ahead and self.spec.is_continued else None)

    def _explain_going_back(self, identity: str, place: int | None, resume: Resume | None) -> None:
        differs = (
            "This fit's model or data is not that of the checkpoint. If the data is drawn or "
            "split at random, seed it."
        )
        if resume and resume.uuid == self.spec.latest_checkpoint:
            if self._ahead[-1].identity not in (None, identity) and self.is_chief:
                logger.warning("%s The trial goes on from it as asked.", differs)
            return
        if place is None:
            reason = differs
        elif self._ahead[place].checkpoint and not resume:
            reason = f"Checkpoint {self._ahead[place].checkpoint}, of an earlier fit, is gone."
        else:
            reason = "This fit cannot go on exactly from its latest checkpoint."
        if self.spec.is_continued:
            raise self.cannot_continue(reason)
        if self.is_chief:
            start = f"checkpoint {resume.uuid}" if resume else "its beginning"
            logger.warning("%s The fit starts again from %s.", reason, start)


def _history_in(metadata: Mapping[str, Any]) -> _History:
    return msgspec.convert(metadata.get("fits", {}), _History)

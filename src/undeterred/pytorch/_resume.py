"""Put a trial back where its own checkpoint left it, and say what a checkpoint needs for that."""

import logging
from pathlib import Path
from typing import Any

from undeterred.harness import Trainer
from undeterred.harness.context import state_of
from undeterred.harness.found.pickling import fingerprint
from undeterred.harness.found.state import Restored
from undeterred.pytorch import _found, _legacy, _state
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._data import is_indexed
from undeterred.pytorch._feed import Feed
from undeterred.pytorch._settings import Settings
from undeterred.pytorch._training import Training
from undeterred.pytorch._validation import Validation

logger = logging.getLogger("undeterred.pytorch")


class Resume:
    """Puts a trial back where its own checkpoint left it.

    A resume has two stages. `load` comes before the hooks that every attempt begins with, and
    `finish` after them, since they would reset the state that it restores.
    """

    def __init__(
        self,
        context: PyTorchTrialContext,
        trainer: Trainer,
        feed: Feed,
        found: _found.FoundState,
        training: Training,
        validation: Validation,
        settings: Settings,
    ) -> None:
        self._context = context
        self._trainer = trainer
        self._feed = feed
        self._found = found
        self._training = training
        self._validation = validation
        self._settings = settings
        self._is_fork = state_of(context).attempt.spec.is_continued
        # This rank's entry in the file of found state, until the data has taken its place.
        self._entry: dict[str, Any] | None = None
        self._changes: Restored | None = None

    def entry(self) -> dict[str, Any]:
        """This rank's entry for a new checkpoint, less the found state. It never changes."""
        if self._entry is not None:
            return {key: value for key, value in self._entry.items() if key != "found"}
        stream, flags = self._training.stream, self._found.finder.raised_flags()
        ranks = self._context.distributed
        of_validation = self._found.finder.raised_flags(_found.VALIDATION)
        raised = ranks.allgather((bool(flags), bool(of_validation)))
        needs_sample, needs_validation = map(any, zip(*raised, strict=True))
        has_sample = needs_sample and all(ranks.allgather(bool(fingerprint(stream.sample(), {}))))
        return {
            "data": stream.state(self._trainer.global_step),
            "is_data_changed": stream.change.state(),
            "eval_layers": sorted(self._training.eval_layers),
            "flags": flags + of_validation,
            "needs_validation": needs_validation,
            "sample": stream.sample() if has_sample else None,
        }

    def load(self, path: Path, state: dict[str, Any]) -> dict[str, Any] | None:
        """Load the models and optimizers, and return this rank's random state."""
        context, ranks = self._context, self._context.distributed
        if (entry := _found.read(path, ranks.rank)) is not None:
            self._changes = self._found.finder.read(entry["found"], is_fork=self._is_fork)
            self._found.restore_structure(self._changes)
        shared = _legacy.upgraded(state, context.models)
        _state.load_shared_state(
            context, self._settings.retuned(shared) if self._is_fork else shared
        )
        if self._trainer.global_step:
            self._training.stand_at(self._trainer.global_step - 1)
        if (exact := state.get(_state.EXACT_KEY)) is None:
            self._entry = {}
            self._warn_inexact("The checkpoint does not say where in its data the trial was")
            return state.get("rng_state")
        saved, length = exact["ranks"], self._feed.epoch_length
        own = saved[ranks.rank % len(saved)]
        self._entry, self._feed.seed = entry or {"data": own.get("data")}, exact["data_seed"]
        if len(saved) != ranks.size:
            _state.load_gradients(context, _state.mean_gradients(saved))
            self._entry["data"] = None
            self._warn_inexact(
                f"The checkpoint is from {len(saved)} ranks, and now there are {ranks.size}"
            )
        else:
            _state.load_gradients(context, own["gradients"])
            if (was := exact.get("epoch_length", length)) != length:
                if is_indexed(self._trainer.controller.train_dataloader):
                    self._entry["data"] = None
                self._warn_inexact(f"An epoch had {was} batches, and now it has {length}")
        return dict(own["rng_state"])

    def set_up_again(self) -> bool:
        """Run the first training or validation batch once more if it raised a flag, and return
        whether one has run. The caller then loads the checkpoint over what that changed.

        Such a flag may stand for a download, which a new machine needs again, or for weights
        scaled to that batch, which must not be. Nothing tells which, and this is right for both.
        """
        entry, finder = self._entry or {}, self._found.finder
        if self._changes is None or not (entry.get("sample") or entry.get("needs_validation")):
            return False
        self._tell("The first batch runs once more, to redo its set-up, and is then undone.")
        self._changes.expect()
        as_built = finder.mark()
        finder.lower(entry["flags"])
        with state_of(self._context).attempt.recorder.muted():
            if entry["sample"]:
                self._training.repeat_first_batch(entry["sample"])
            if entry["needs_validation"]:
                watched = self._found.first_validation_call
                self._validation.repeat_first_batch(self._feed.validation_batches, watched)
        # The data's marks hold only what had changed by their time.
        finder.rewind(as_built, as_built)
        return True

    def finish(self) -> None:
        """Find the place in the data, unless nothing is left to train, and restore the rest."""
        if (entry := self._entry) is None:
            return
        step, stream = self._trainer.global_step, self._training.stream
        if has_more := step < self._trainer.loop.max_steps:
            epoch_end = self._training.epoch_end(step - 1) if step else 0
            with self._found.data.replaying(entry.get("found"), self._is_fork):
                stream.resume(step, epoch_end, self._feed.seed, entry.get("data"))
            if step and stream.resumes_by:
                self._tell(f"The training data finds its place again by {stream.resumes_by}.")
        if self._changes is not None:
            self._found.restore_the_rest(self._changes)
        self._training.eval_layers = set(entry.get("eval_layers", ()))
        if has_more:
            stream.change.resume(entry.get("is_data_changed"))
            self._entry = None
        self._changes = None

    def _tell(self, message: str) -> None:
        if self._context.distributed.rank == 0:
            logger.info("%s", message)

    def _warn_inexact(self, reason: str) -> None:
        if self._context.distributed.rank == 0:
            logger.warning("%s, so this resume is not exact.", reason)

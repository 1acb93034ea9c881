"""Checkpoint one call of `Trainer.train`, and take it up again exactly.

The trainer loads the weights, the optimizer and its own state. The rest is put back after
`on_train_begin`, where no hook can undo it, and the loop is entered at the very place of the save:
within an epoch, before its last hooks, or after them.
"""

# Transformers has no public way to save or load a checkpoint within a fit.
# ruff: noqa: SLF001

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.trainer_utils import get_last_checkpoint

from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness import script_state
from undeterred.harness.bridge import wrapped
from undeterred.harness.fingerprint import data_digest
from undeterred.harness.fits import FitBridge
from undeterred.harness.torch import fit_state
from undeterred.harness.torch.optimizers import group_names, regroup
from undeterred.harness.torch.persistent_workers import Workers
from undeterred.transformers import _checkpoints
from undeterred.transformers._found import find_state
from undeterred.transformers._loaders import Loaders
from undeterred.transformers._optimizer import Optimizer, is_sharded, steppers

logger = logging.getLogger("undeterred.transformers")

_SIGNATURE_FILE = "written_by.json"
# What the trainer averages `loss` and `train_loss` from.
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


class Fit:
    """One call of `Trainer.train`, which it checkpoints, stops and resumes."""

    def __init__(
        self, bridge: FitBridge, trainer: Any, trial: Any, user_data: Mapping[str, Any] | None
    ) -> None:
        self._bridge = bridge
        self._trainer = trainer
        self._trial = trial
        self._user_data = user_data
        self._stack = contextlib.ExitStack()
        # What lasts from `on_train_begin`.
        self._since_begin = contextlib.ExitStack()
        data = data_digest(trainer.train_dataset, trainer.eval_dataset)
        searched = "" if trial is None else f" {getattr(trial, 'params', trial)}"
        data = bridge.core.distributed.broadcast(data + searched)
        self._identity = f"{type(trainer.model).__name__} {data}"
        self._resume = bridge.upcoming(self._identity)
        self._saved: dict[str, Any] | None = None
        self._source: Path | None = None
        self._started_from: str | None = None
        self._has_begun = False
        self._epoch = 0
        self._is_epoch_over = False
        self._goes_on_within_epoch = False
        self._must_stop = False
        self._is_saved = False
        # The gradient's norm and the rate of the latest step, which the epoch's end may log.
        self._last_step: tuple[Any, Any] = None, None
        # By folder name. And the steps that only a pause had saved.
        self._uuids: dict[str, str] = {}
        self._paused_at: list[int] = []

    def run(self, train: Callable[[Any], Any], asked: Any) -> Any:
        """Call `train` with the checkpoint to resume, which `asked` is only for want of our own."""
        trainer = self._trainer
        folder = self._fetch(asked)
        with self._stack, self._since_begin:
            self._wrap(trainer, "_load_from_checkpoint", self._load_weights)
            self._wrap(trainer, "_init_training_state", self._find_place)
            self._wrap(trainer, "create_scheduler", self._note_optimizer)
            self._wrap(trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
            self._wrap(trainer, "_run_epoch", self._run_epoch)
            self._wrap(trainer, "_maybe_log_save_evaluate", self._after_step)
            self._wrap(trainer, "_save_checkpoint", self._write)
            self._wrap(trainer.callback_handler, "on_train_begin", self._begin)
            self._wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
            self._wrap(trainer.callback_handler, "on_epoch_end", self._end_epoch)
            self._wrap(trainer.callback_handler, "on_save", self._after_save)
            if self._saved:  # The callbacks' states are found, so they need not be replaced.
                self._wrap(trainer, "_load_callback_state", lambda _: None)
            has_ended = False
            try:
                output = train(folder)
                has_ended = self._is_saved and not self._bridge.is_preempted
            finally:
                self._bridge.end_fit(trainer.state.global_step, has_ended=has_ended)
        return output

    @property
    def has_summary(self) -> bool:
        """Whether `train_loss` covers any step. A checkpoint may lack the sums."""
        return bool(self._saved) or not self._must_stop

    def note_change(self) -> None:
        """Call this after a step or an evaluation, which moves generators and schedulers."""
        self._is_saved = False

    def _wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(wrapped(owner, method, wrapper))

    def _output_dir(self) -> str:
        return str(self._trainer._get_output_dir(self._trial))

    def _folder(self) -> Path:
        return Path(self._output_dir(), f"checkpoint-{self._trainer.state.global_step}")

    def _is_within_epoch(self) -> bool:
        return bool((self._trainer.state.epoch or 0) % 1)

    def _fetch(self, asked: Any) -> Any:
        if not (resume := self._resume):
            return self._first_start(asked)
        stored = _checkpoints.trainers_folder(resume.folder)
        self._saved = script_state.read(stored, self._trainer.args.process_index)
        self._started_from = (self._saved and self._saved["started_from"]) or None
        self._uuids[stored.name] = resume.uuid
        if self._saved and (best := self._saved["best"]) and best[0] != stored.name:
            self._fetch_best(*best)
        if self._saved and self._trainer.args.ignore_data_skip and self._bridge.is_chief:
            logger.warning("ignore_data_skip is not followed, as a restart must be exact.")
        # Not the last in `output_dir`, where a crash may have left a later one half written.
        return _checkpoints.fetch(self._bridge, resume.uuid, self._output_dir())

    def _first_start(self, asked: Any) -> str | None:
        """What the script asks to resume, unless an earlier attempt of this fit wrote that."""
        asked = asked.replaces if isinstance(asked, _checkpoints.Fetched) else asked
        if asked is True:  # With no folder there, the trainer says so.
            asked = get_last_checkpoint(self._trainer.args.output_dir) or True  # type: ignore[no-untyped-call]
        if isinstance(asked, str | Path):
            file = Path(asked, _SIGNATURE_FILE)
            signature = json.loads(file.read_text()) if file.exists() else {}
            is_own = self._bridge.is_done_again(signature)
            asked = self._started_from = signature["started_from"] if is_own else str(asked)
        return asked  # type: ignore[no-any-return]

    def _fetch_best(self, name: str, uuid: str | None) -> None:
        """Without its folder, the trainer would take its last model for its best."""
        with contextlib.suppress(CheckpointNotFound):
            if uuid:
                _checkpoints.fetch(self._bridge, uuid, self._output_dir())
                self._uuids[name] = uuid
        is_there = Path(self._output_dir(), name).is_dir()
        if self._trainer.args.load_best_model_at_end and not is_there:
            raise CheckpointNotFound(f"load_best_model_at_end needs {name}, which is gone.")

    def _load_weights(self, load: Callable[..., None], folder: str, *model: Any) -> None:
        """A model may be saved under its original names, which only `from_pretrained` maps."""

        def check(warn: Callable[[Any], None], result: Any) -> None:
            own = self._trainer.model
            if result.missing_keys and result.unexpected_keys and isinstance(own, PreTrainedModel):
                random = fit_state.capture_random_state()
                saved = type(own).from_pretrained(folder, config=own.config, dtype=own.dtype)
                fit_state.restore_random_state(random)
                result = own.load_state_dict(saved.state_dict(), strict=False)
            warn(result)

        with wrapped(self._trainer, "_issue_warnings_after_load", check):
            load(folder, *model)

    def _find_place(self, find: Callable[..., tuple[int, int]], *arguments: Any) -> tuple[int, int]:
        """Return the epoch to begin with, and how many batches it has had."""
        trainer, saved = self._trainer, self._saved
        place = find(*arguments)
        if not self._has_begun:
            self._start_warm()
        state = trainer.state
        self._must_stop = bool(self._resume) and state.global_step >= state.max_steps
        if not (saved and self._resume):
            return place
        goes_on = saved["max_steps"] != state.max_steps
        self._must_stop |= self._resume.is_followed or (saved["stopped"] and not goes_on)
        was_cut_short = saved["stopped"] and not self._must_stop and self._is_within_epoch()
        self._goes_on_within_epoch = not saved["is_epoch_over"] or was_cut_short
        if self._goes_on_within_epoch:
            return saved["epoch"], saved["loaders"]["batches"]
        return sys.maxsize if self._must_stop else saved["epoch"] + 1, 0

    def _start_warm(self) -> None:
        model = self._trainer.model
        source = self._bridge.warm_start_for(model, fit_state.build_of(model))
        if source and not self._resume:
            if is_sharded(self._trainer):
                raise InvalidExperimentException(
                    "A warm start cannot load a model under DeepSpeed or FSDP. Download the "
                    "checkpoint, and build the model with from_pretrained."
                )
            self._source = _checkpoints.trainers_folder(source)
            self._trainer._load_from_checkpoint(str(self._source))

    def _note_optimizer(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scheduler = create(*args, **kwargs)
        if not self._has_begun:
            self._optimizer = Optimizer(self._trainer)
            if self._source:
                self._optimizer.take_moments(self._source)
        return scheduler

    def _load_optimizer(self, load: Callable[[str], None], folder: str) -> None:
        trainer, resume = self._trainer, self._resume
        if self._saved and not is_sharded(trainer):
            regroup(trainer.model, [trainer.optimizer], self._saved["groups"])
        if not (resume and resume.is_continued):
            load(folder)
            return
        rate = self._bridge.core.checkpoint.get_metadata(resume.uuid).get("learning_rate")
        own_way = functools.partial(load, folder)
        self._optimizer.load_for_a_fork(own_way, Path(folder), rate, is_chief=self._bridge.is_chief)

    def _begin(self, begin: Callable[..., Any], *arguments: Any) -> Any:
        """With `auto_find_batch_size`, the trainer begins again when it runs out of memory."""
        trainer = self._trainer
        if not self._has_begun:
            self._bridge.begin_fit(self._identity, self._resume, trainer.state.global_step)
        self._has_begun = True
        self._since_begin.close()
        control = begin(*arguments)
        self._finder = find_state(trainer)
        self._structure = fit_state.Structure(trainer.model, steppers(trainer))
        self._loaders = Loaders(trainer, self._finder, Workers(self._since_begin))
        self._since_begin.enter_context(self._loaders.watching())
        if self._resume:
            self._is_saved = True
            control.should_training_stop |= self._must_stop
            self._since_begin.enter_context(
                wrapped(trainer, "get_batch_samples", self._unless_done)
            )
            self._since_begin.enter_context(wrapped(trainer, "_evaluate", self._unless_on_start))
        if self._saved and self._resume:
            self._restore(self._saved, control, is_fork=self._resume.is_continued)
        return control

    def _restore(self, saved: dict[str, Any], control: Any, *, is_fork: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        self._loaders.restore(saved["loaders"], saved["found"], is_fork=is_fork)
        self._finder.restore(saved["found"], is_fork=is_fork)
        fit_state.restore_switches(trainer.model, saved["switches"])
        vars(trainer).update(saved["sums"])
        trainer._tr_loss += saved["loss"].to(trainer._tr_loss.device)
        self._last_step, self._paused_at = saved["last_step"], saved["paused_at"]
        state.best_global_step = saved["best_step"]
        if saved["best"] and (best := Path(self._output_dir(), saved["best"][0])).is_dir():
            state.best_model_checkpoint = str(best)
        control.should_epoch_stop = saved["ends_epoch"]
        if self._goes_on_within_epoch:
            resumed = wrapped(trainer, "get_resumed_dataloader", self._loaders.rest_of_epoch)
            self._since_begin.enter_context(resumed)
        if "passes" in saved["loaders"] or not self._goes_on_within_epoch:
            self._since_begin.enter_context(wrapped(trainer, "_load_rng_state", lambda *_: None))
        fit_state.restore_random_state(saved["random"])

    def _unless_done(self, fetch: Callable[..., Any], *arguments: Any) -> Any:
        """Within an epoch the trainer looks at its limits only after a step."""
        control = self._trainer.control
        is_done = control.should_training_stop or control.should_epoch_stop
        return ([], None) if is_done and self._is_saved else fetch(*arguments)

    def _unless_on_start(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only `eval_on_start` skips the scheduler, and the fit has had that evaluation."""
        return None if kwargs.get("skip_scheduler") else evaluate(*args, **kwargs)

    def _begin_epoch(self, begin: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        return control if self._goes_on_within_epoch else begin(args, state, control)

    def _run_epoch(self, run: Callable[..., None], **arguments: Any) -> None:
        self._epoch, self._is_epoch_over = arguments["epoch"], False
        if not self._goes_on_within_epoch:
            folder = arguments["resume_from_checkpoint"]
            is_first = folder and self._epoch == arguments["epochs_trained"]
            skipped = arguments["steps_trained_in_current_epoch"] if is_first else 0
            if is_first and not skipped:  # As the trainer is about to, so that the pass sees it.
                self._trainer._load_rng_state(folder)
            self._loaders.begin_epoch(self._epoch, skipped)
        self._goes_on_within_epoch = False
        run(**arguments)

    def _end_epoch(self, end: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """The trainer comes here even when it is paused in the middle of an epoch."""
        self._is_epoch_over = True
        return control if self._bridge.is_preempted else end(args, state, control)

    def _after_step(
        self,
        attend: Callable[..., None],
        loss: Any,
        norm: Any,
        *rest: Any,
        learning_rate: Any = None,
    ) -> None:
        """After the trainer has logged, evaluated and saved, save or stop if that is due."""
        trainer, state = self._trainer, self._trainer.state
        if learning_rate is not None:
            self._last_step = norm, learning_rate
        attend(loss, self._last_step[0], *rest, learning_rate=self._last_step[1])
        if self._bridge.is_preempted:
            return
        is_last_epoch = self._epoch + 1 >= state.num_train_epochs
        if trainer.control.should_training_stop or (self._is_epoch_over and is_last_epoch):
            if self._is_epoch_over and not self._is_saved:
                trainer._save_checkpoint(trainer.model_wrapped, self._trial)
                trainer.control = trainer.callback_handler.on_save(
                    trainer.args, state, trainer.control
                )
        # An epoch that has had its last step is left to end.
        elif (self._is_epoch_over or self._is_within_epoch()) and self._bridge.should_stop():
            self._save_for_a_pause()
            trainer.control.should_training_stop = True

    def _save_for_a_pause(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        if self._is_saved and not args.save_only_model:
            return
        if self._folder().name not in self._uuids:
            self._paused_at.append(trainer.state.global_step)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, args, "save_only_model", args.save_only_model)
            args.save_only_model = False
            trainer._save_checkpoint(trainer.model_wrapped, self._trial)
        self._store(is_whole=True)

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        state = self._trainer.state
        if self._trainer.args.should_save:
            self._folder().mkdir(parents=True, exist_ok=True)
            signature = self._bridge.signature(self._started_from)
            (self._folder() / _SIGNATURE_FILE).write_text(json.dumps(signature))
        # A folder that only a pause wrote must not become the best.
        best = state.best_global_step
        state.best_global_step = None if best in self._paused_at else best
        try:
            write(*arguments)
        finally:
            state.best_global_step = best

    def _after_save(self, tell: Callable[..., Any], *arguments: Any) -> Any:
        self._trainer.control = control = tell(*arguments)
        self._store(is_whole=not self._trainer.args.save_only_model)
        return control

    def _store(self, *, is_whole: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        folder = self._folder()
        stopped = trainer.control.should_training_stop
        best = Path(state.best_model_checkpoint).name if state.best_model_checkpoint else None
        best_uuid = None if best in (None, folder.name) else self._uuids.get(str(best))
        is_between = self._is_epoch_over and not (stopped and self._is_within_epoch())
        saved: dict[str, Any] = {
            "random": fit_state.capture_random_state(),
            "started_from": self._started_from,
            "epoch": self._epoch,
            "is_epoch_over": self._is_epoch_over,
            "ends_epoch": trainer.control.should_epoch_stop,
            "stopped": stopped,
            "max_steps": state.max_steps,
            "loss": trainer._tr_loss.cpu(),
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "last_step": self._last_step,
            "best": best and (best, best_uuid),
            "best_step": state.best_global_step,
            "paused_at": self._paused_at,
            "groups": group_names(trainer.model, [trainer.optimizer]),
            "switches": fit_state.capture_switches(trainer.model),
            "loaders": self._loaders.capture(is_between_epochs=is_between),
            "found": script_state.capture(self._finder),
        }
        folder.mkdir(parents=True, exist_ok=True)
        script_state.write(folder, trainer.args.process_index, saved)
        if self._bridge.is_chief:
            self._optimizer.write_settings(folder)
            _checkpoints.mask_arguments(folder, trainer.args)
            if self._user_data is not None:
                (folder / "my_data.json").write_text(json.dumps(self._user_data))
        is_lost = saved["loaders"] is None or saved["found"]["lost"]
        structure = self._structure
        is_as_built = structure.has_same_model() and structure.has_same_steppers(steppers(trainer))
        self._uuids[folder.name] = self._bridge.save(
            state.global_step,
            functools.partial(_checkpoints.store, self._bridge, folder),
            is_exact=is_whole and is_as_built and not is_lost,
            spared=filter(None, [best_uuid]),
        )
        self._is_saved = True

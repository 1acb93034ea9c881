"""Checkpoint one call of `Trainer.fit`, and take it up again exactly.

Every hook fires with part of a step or an epoch still to do: the module's own hook, validation,
a scheduler, logging. A checkpoint taken there loses that part, so ours are taken between them.

A restarted fit starts as the first did, through `on_train_start`, and so builds the same objects.
Only then is the checkpoint put into them, where no hook can undo it.
"""

# Lightning has no public way to steer how a fit loads its checkpoint.
# ruff: noqa: SLF001

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.errors import CheckpointNotFound
from undeterred.harness import script_state, state_secrets, unpickling
from undeterred.harness.bridge import wrapped
from undeterred.harness.fingerprint import data_digest
from undeterred.harness.fits import FitBridge, Resume
from undeterred.harness.found.state import StateFinder
from undeterred.harness.torch import fit_state
from undeterred.harness.torch.optimizers import group_names
from undeterred.harness.torch.persistent_workers import Workers
from undeterred.lightning import _loop
from undeterred.lightning._framework import TrialStopped
from undeterred.lightning._loaders import TrainingLoaders, ValidationLoaders
from undeterred.lightning._model_checkpoints import BestModels
from undeterred.lightning._optimizers import Optimizers

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_STATE_FILE = "lightning.ckpt"
# In checkpoints that have no file for each rank.
_DRAWS_FILE = "random_state.pkl"
_SIGNATURE = "undeterred"
# Callbacks that only display or write files, and Lightning's own bookkeeping on a module.
_UNENTERED = frozenset(
    ("DetCallback", "ModelCheckpoint", "ProgressBar", "ModelSummary", "Timer", "ThroughputMonitor")
)
_EXCLUDED = (
    "_trainer",
    "_current_fx_name",
    "_device",
    "_metric_attributes",
    "_restarting",
    "_get_iterator",
)


class Fit:
    """One call of `Trainer.fit`, which it checkpoints, stops and resumes."""

    def __init__(self, bridge: FitBridge, trainer: "Trainer") -> None:
        self._bridge = bridge
        self._trainer = trainer
        self._model = trainer.lightning_module
        self._stack = contextlib.ExitStack()
        self._resume: Resume | None = None
        self._saved: dict[str, Any] = {}
        # A warm start's checkpoint, and the optimizers' states in it.
        self._moments: tuple[Path, list[dict[str, Any]]] | None = None
        self._workers = Workers(self._stack)
        self._validation = ValidationLoaders(trainer, self._workers)
        self._has_begun = False
        # Whether the checkpoint was taken within an epoch, or when the fit had ended.
        self._goes_on_within_epoch = False
        self._had_ended = False
        self._has_validated = False
        self._has_unsaved_validation = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Hold this from the callback's `setup` to its `teardown`."""
        with self._stack:
            self._wrap(
                self._trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load
            )
            self._wrap(self._trainer, "_run_stage", self._run)
            self._wrap(self._trainer.strategy, "process_dataloader", self._follow_workers)
            self._wrap(self._trainer.strategy, "load_checkpoint", _load_with_moved_classes)
            try:
                yield
            finally:
                self._bridge.end_fit(self._trainer.global_step, has_ended=False)

    def note_optimizers(self) -> None:
        """Call this once they are built, and before any checkpoint is loaded into them."""
        self._optimizers = Optimizers(self._trainer)

    def note_validation(self) -> None:
        self._has_validated = self._has_unsaved_validation = True

    def sign(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_SIGNATURE] = self._bridge.signature(self._start["path"])

    def _wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(wrapped(owner, method, wrapper))

    def _follow_workers(self, process: Callable[[Any], Any], loader: Any) -> Any:
        """Not those of reloaded loaders, which would then be kept alive."""
        loader = process(loader)
        is_reloaded = self._has_begun if self._trainer.training else self._validation.loaders
        if not is_reloaded:
            self._workers.follow(loader)
        return loader

    def _load(self, load: Callable[..., None], path: Any = None, *options: Any) -> None:
        """Find the fit's checkpoint, as Lightning is about to load the script's `ckpt_path`."""
        trainer = self._trainer
        # A tuner's call of `fit` leaves before it trains.
        is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if not is_tuning:
            self._identity = self._identify()
            self._resume = self._bridge.upcoming(self._identity)
        if self._resume:
            self._saved = _read(self._resume, trainer.global_rank)
            start = self._saved.get("start", {})
            fit_state.restore_random_state(start.get("random", {}))
            path = path if start.get("path") else None
        if path and self._bridge.spec.number > 1:
            path = self._first_path(path, *options)
        random = fit_state.capture_random_state()
        self._start: dict[str, Any] = {"random": random, "path": path and str(path)}
        build = fit_state.build_of(self._model)
        source = self._bridge.warm_start_for(self._model, build, is_fit=not is_tuning)
        load(path, *options)
        if source:
            state = trainer.strategy.load_checkpoint(_state_file(source), weights_only=False)
            trainer.strategy.load_model_state_dict(state, strict=self._model.strict_loading)
            self._moments = source, state.get("optimizer_states", [])

    def _first_path(self, path: Any, weights_only: bool | None = None) -> Any:
        """The `ckpt_path` that the fit first had, if the script now names one of its own files."""
        state = self._trainer.strategy.load_checkpoint(path, weights_only=weights_only)
        signature = state.get(_SIGNATURE)
        return signature["started_from"] if self._bridge.is_done_again(signature) else path  # type: ignore[index]

    def _identify(self) -> str:
        trainer = self._trainer
        loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop)
        sources = [loop._data_source.instance for loop in loops]
        data = self._bridge.core.distributed.broadcast(data_digest(*sources))
        return f"{type(self._model).__name__} {data}"

    def _run(self, run: Callable[[], Any]) -> Any:
        """Tuners have had their turn with the loop by now."""
        if self._moments:
            self._optimizers.take_moments(*self._moments)
            self._moments = None
        self._stack.enter_context(self._validation.watching())
        self._wrap(self._trainer, "_run_sanity_check", self._check_sanity)
        self._wrap(self._trainer.fit_loop, "on_run_start", self._begin)
        return run()

    def _check_sanity(self, check: Callable[[], None]) -> None:
        """With the weights as they were built, a hook could overwrite the best model's file."""
        if not self._saved.get("has_validated"):
            check()
            return
        loop = self._trainer.fit_loop.epoch_loop.val_loop
        with wrapped(loop, "run", lambda _: loop.setup_data()):
            check()

    def _begin(self, begin: Callable[[], None]) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        self._bridge.begin_fit(self._identity, self._resume, trainer.global_step)
        self._has_begun = True
        begin()
        self._training = TrainingLoaders(trainer)
        self._finder = self._find_state()
        self._structure = fit_state.Structure(self._model, _loop.steppers(trainer))
        self._best = BestModels(trainer)
        self._settings = _loop.settings(trainer)
        self._limits = [trainer.max_epochs, trainer.max_steps]
        self._total_steps = trainer.estimated_stepping_batches
        self._stack.enter_context(self._training.watching(self._finder, self._workers))
        if self._resume:
            self._restore(self._resume, self._saved)
            self._saved = {}
        self._visited_step = trainer.global_step
        self._wrap(loop, "on_advance_start", self._start_epoch)
        self._wrap(loop.epoch_loop, "reset", self._unless_within_epoch)
        self._wrap(loop.epoch_loop, "on_run_start", self._unless_within_epoch)
        self._wrap(loop.epoch_loop, "advance", self._train_batch)
        self._wrap(loop, "on_run_end", self._end)

    def _find_state(self) -> StateFinder:
        trainer = self._trainer
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        entered = [each for each in callbacks if not _is_a(each, _UNENTERED)]
        roots = {
            "model": self._model,
            "datamodule": trainer.datamodule,  # type: ignore[attr-defined]
            "callbacks": entered,
            "val_dataloaders": self._validation.loaders
            or trainer.fit_loop.epoch_loop.val_loop._data_source.instance,
            "optimizers": _loop.steppers(trainer),
            "trainer": trainer,
        }
        known = (
            *(trainer, trainer.strategy, *trainer.loggers, *_loop.steppers(trainer)),
            *(each for each in callbacks if _is_a(each, _UNENTERED)),
            *(*self._model.parameters(), *self._training.stateful),
        )
        return StateFinder(
            roots,
            data={"train_dataloaders": self._training.loaders},
            known=known,
            declared=(roots["datamodule"], *entered),
            excluded=_EXCLUDED,
            views=script_state.views(),
            is_quiet=True,
        )

    def _restore(self, resume: Resume, saved: dict[str, Any]) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        is_over = saved.get("has_ended", False) and saved["limits"] == self._limits
        self._had_ended = resume.is_followed or is_over
        own_path = connector._ckpt_path
        connector.resume_start(resume.folder / _STATE_FILE, weights_only=False)
        state = connector._loaded_checkpoint
        connector.restore_model()
        self._best.move(state.get("callbacks", {}))
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        with contextlib.ExitStack() as stack:
            if self._had_ended:  # A fork may have shortened it.
                stack.callback(setattr, trainer.fit_loop, "max_epochs", trainer.max_epochs)
                trainer.fit_loop.max_epochs = -1
            connector.restore_loops()
        if saved.get("has_same_optimizers", True):
            self._optimizers.restore(resume, saved.get("groups"), is_chief=self._bridge.is_chief)
        elif not self._had_ended:
            raise self._bridge.cannot_continue("The fit replaced its optimizers or schedulers.")
        _loop.forget_restart(trainer)
        self._goes_on_within_epoch = not _loop.is_between_epochs(trainer)

        found = saved.get("found")
        if not self._had_ended:
            if "start" not in saved:
                saved["training"] = self._training.from_draws(saved)
            elif saved["training"] is None or saved["validation"] is None:
                raise self._bridge.cannot_continue("The fit's loaders have been reloaded.")
            else:
                self._validation.restore(saved["validation"])
            self._training.restore(saved["training"], found, is_fork=resume.is_continued)
        elif "states" in (saved["training"] or {}):  # The next fit may read the same loaders.
            self._training.restore(saved["training"], found, is_fork=resume.is_continued)
        connector.restore_datamodule()
        if found:
            self._finder.restore(found, is_fork=resume.is_continued)
            fit_state.restore_switches(self._model, saved["switches"])
            _loop.change_settings(trainer, saved["settings"])
            trainer.should_stop &= self._had_ended or not saved["has_ended"]
            if saved["logged"]:
                _loop.load_logged(trainer, saved["logged"])
            self._best.restore(saved["best"], resume.uuid, self._file_of)
            self._has_validated = saved["has_validated"]
        connector.resume_end()
        connector._ckpt_path = own_path
        fit_state.restore_random_state(saved["now"])

    def _file_of(self, uuid: str) -> Path:
        return self._bridge.attempt.link.checkpoint_folder(uuid) / _STATE_FILE

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if self._had_ended:
            raise StopIteration  # Lightning's own way to leave the loop.
        if not self._goes_on_within_epoch:
            self._visit_once()
            start()

    def _unless_within_epoch(self, prepare: Callable[..., None], *arguments: Any) -> None:
        if not self._goes_on_within_epoch:
            prepare(*arguments)

    def _train_batch(self, train: Callable[[Any], None], fetcher: Any) -> None:
        self._goes_on_within_epoch = False
        self._visit_once()
        train(fetcher)

    def _visit_once(self) -> None:
        """After each optimizer step that another follows, save or stop if that is due."""
        trainer = self._trainer
        if trainer.global_step == self._visited_step:
            return
        self._visited_step = trainer.global_step
        self._bridge.report_progress(max(trainer.global_step / self._total_steps, 0))
        stops = self._bridge.should_stop()
        # Within an epoch whose loaders were reloaded, a restart goes back to its start.
        ends_epoch = _loop.is_between_epochs(trainer) and (
            not trainer.enable_validation or trainer.fit_loop._should_reload_train_dl
        )
        if stops or self._has_unsaved_validation or ends_epoch:
            self._save(has_ended=False)
        if stops:
            # `trainer.should_stop` would validate and end the epoch, and yields to `min_epochs`.
            raise TrialStopped(0)

    def _end(self, end: Callable[[], None]) -> None:
        """The last checkpoint follows `on_train_end`, in which averaged weights take over."""
        trainer = self._trainer
        if not self._had_ended:
            end()
            self._save(has_ended=True)
        elif trainer.progress_bar_callback:
            trainer.progress_bar_callback.on_train_end(trainer, self._model)
        self._bridge.end_fit(trainer.global_step, has_ended=True)
        self._bridge.require_searched_metrics()
        self._bridge.report_progress(1)

    def _save(self, *, has_ended: bool) -> None:
        trainer = self._trainer
        is_manual = not self._model.automatic_optimization
        settings = _loop.settings(trainer)
        state: dict[str, Any] = {
            "start": self._start,
            "now": fit_state.capture_random_state(),
            "has_ended": has_ended,
            "has_validated": self._has_validated,
            "limits": self._limits,
            "settings": {k: v for k, v in settings.items() if v != self._settings.get(k, ())},
            "has_same_optimizers": self._structure.has_same_steppers(_loop.steppers(trainer)),
            "groups": group_names(self._model, trainer.optimizers),
            "switches": fit_state.capture_switches(self._model, with_gradients=is_manual),
            "training": self._training.capture(),
            "validation": self._validation.capture(),
            "logged": _loop.save_logged(trainer),
            "best": self._best.capture(),
            "found": script_state.capture(self._finder),
        }
        is_whole = all(state[part] is not None for part in ("training", "validation", "logged"))
        can_train_on = is_whole and state["has_same_optimizers"] and not state["found"]["lost"]
        uuid = self._bridge.save(
            trainer.global_step,
            functools.partial(self._store, state),
            is_exact=self._structure.has_same_model() and (has_ended or can_train_on),
            spared=filter(None, state["best"].values()),
        )
        self._best.note_saved(uuid)
        self._has_unsaved_validation = False

    def _store(self, state: dict[str, Any], metadata: dict[str, Any]) -> str:
        checkpoints = self._bridge.core.checkpoint
        with checkpoints.store_path(metadata, shard=True, _by_script=False) as (folder, uuid):
            script_state.write(folder, self._trainer.global_rank, state)
            with wrapped(self._trainer.strategy, "save_checkpoint", _save_without_secrets):
                self._trainer.save_checkpoint(folder / _STATE_FILE, weights_only=False)
            if self._bridge.is_chief:
                self._optimizers.write_settings(folder)
        return uuid


def _save_without_secrets(
    save: Callable[..., None], checkpoint: dict[str, Any], *rest: Any, **options: Any
) -> None:
    for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
        checkpoint[key] = state_secrets.masked(checkpoint[key])
    save(checkpoint, *rest, **options)


def _state_file(folder: Path) -> Path:
    if not (folder / _STATE_FILE).exists():
        raise CheckpointNotFound(f"Checkpoint {folder.name} has no {_STATE_FILE}.")
    return folder / _STATE_FILE


def _read(resume: Resume, rank: int) -> dict[str, Any]:
    _state_file(resume.folder)
    if (saved := script_state.read(resume.folder, rank)) is not None:
        return saved
    by_rank = pickle.loads((resume.folder / _DRAWS_FILE).read_bytes())
    return dict(by_rank[rank % len(by_rank)])


def _load_with_moved_classes(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Have Lightning's `torch.load` use our unpickler, as hyperparameters may hold a `Task`."""

    def torch_load(own: Callable[..., Any], *given: Any, **options: Any) -> Any:
        if options.get("weights_only") is False:
            options.setdefault("pickle_module", unpickling)
        return own(*given, **options)

    with wrapped(sys.modules["torch"], "load", torch_load):
        return load(*args, **kwargs)


def _is_a(callback: Any, names: frozenset[str]) -> bool:
    """Check a callback's class by name, as Lightning is published twice with separate classes."""
    return any(base.__name__ in names for base in type(callback).__mro__)

"""Read where Lightning's fit loop is, and save what its checkpoints leave out of the trainer."""

# Lightning keeps its loops' progress and logged sums in private attributes.
# ruff: noqa: SLF001

import io
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# These describe one process's own start and clock.
_TRANSIENT = frozenset(
    (
        *("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint", "_restart_stage"),
        *("_train_start_time", "_last_val_time"),
    )
)
_LOGGED = (
    *("_callback_metrics", "_logged_metrics", "_progress_bar_metrics"),
    *("_first_loop_iter", "_current_fx"),
)


def is_between_epochs(trainer: "Trainer") -> bool:
    return bool(_epochs(trainer).started == _epochs(trainer).processed)


def epochs_completed(trainer: "Trainer") -> float:
    whole = float(_epochs(trainer).processed)
    if is_between_epochs(trainer):
        return whole
    batches = trainer.fit_loop.epoch_loop.batch_progress
    done = 1 if batches.is_last_batch else batches.current.completed / trainer.num_training_batches
    return whole + done


def steppers(trainer: "Trainer") -> list[Any]:
    """The optimizers and the schedulers."""
    return [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]


def settings(trainer: "Trainer") -> dict[tuple[str, str], Any]:
    """The plain values that callbacks may change, such as `accumulate_grad_batches`."""
    return {
        (owner, name): value
        for owner, part in _parts(trainer).items()
        for name, value in vars(part).items()
        if isinstance(value, int | float | str | None) and name not in _TRANSIENT
    }


def change_settings(trainer: "Trainer", changes: Mapping[tuple[str, str], Any]) -> None:
    for (owner, name), value in changes.items():
        vars(_parts(trainer)[owner])[name] = value


def forget_restart(trainer: "Trainer") -> None:
    """Keep Lightning from making its amends for a restart, since no step is half done."""
    for name, part in _parts(trainer).items():
        if name != "trainer":
            part.on_iteration_done()
    trainer.fit_loop._combined_loader_states_to_load = []


def save_logged(trainer: "Trainer") -> bytes | None:
    """What `self.log` has summed in this epoch, and the values that callbacks monitor.

    None if that cannot be pickled, as with a process group of the user's own.
    """
    logged = {name: getattr(trainer._logger_connector, name) for name in _LOGGED}
    names = {id(thing): name for name, thing in _rebuilt(trainer).items()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> str | None:
            return names.get(id(thing))

    results = trainer.fit_loop.epoch_loop._results
    # A sum that is over, or that refers to an object of its own, is made again when it is logged.
    sums = {
        key: metric
        for key, metric in results.items()
        if not metric.has_reset and (metric.is_tensor or id(metric.value) in names)
    }
    file = io.BytesIO()
    try:
        Pickler(file).dump((logged, sums))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return None
    return file.getvalue()


def load_logged(trainer: "Trainer", saved: bytes) -> None:
    rebuilt = _rebuilt(trainer)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return rebuilt[name]

    logged, sums = Unpickler(io.BytesIO(saved)).load()
    vars(trainer._logger_connector).update(logged)
    trainer.fit_loop.epoch_loop._results.update(sums)


def _rebuilt(trainer: "Trainer") -> dict[str, Any]:
    """The objects that a logged value refers to, and that a new process has too."""
    modules = {f"module {name}": each for name, each in trainer.lightning_module.named_modules()}
    return {"strategy": trainer.strategy, **modules}


def _parts(trainer: "Trainer") -> dict[str, Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return {
        "trainer": trainer,
        "fit": trainer.fit_loop,
        "epoch": epoch_loop,
        "validation": epoch_loop.val_loop,
        "optimization": epoch_loop.automatic_optimization,
    }


def _epochs(trainer: "Trainer") -> Any:
    """Unlike `current_epoch`, `processed` counts an epoch before its means are logged."""
    return trainer.fit_loop.epoch_progress.current

"""Everything that exists for Determined's older checkpoints and its `build_model` trials.

It turns them into today's form, so that the loop knows only that one.
"""

import json
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness import unpickling
from undeterred.harness.load_data import LOAD_DATA_FILE
from undeterred.harness.position import Position
from undeterred.pytorch._callback import PyTorchCallback
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._parallel import unwrapped
from undeterred.pytorch._state import STATE_FILE
from undeterred.pytorch._validation import defines
from undeterred.system.importing import is_qualified_name

_STATE_FILES = (STATE_FILE, f"determined/{STATE_FILE}", f"pedl/{STATE_FILE}", "checkpoint.pt")
_SINGULAR_KEYS = {
    "model_state_dict": "models_state_dict",
    "optimizer_state_dict": "optimizers_state_dict",
    "lr_scheduler": "lr_schedulers_state_dict",
}
_DDP_PREFIX = "module."


def read_state(folder: Path, **options: Any) -> dict[str, Any]:
    """Unpickle a checkpoint's state, which is trusted: callbacks may have saved any object."""
    for name in _STATE_FILES:
        if (folder / name).exists():
            settings = {"map_location": "cpu", "weights_only": False, **options}
            if settings["weights_only"] is False:
                settings.setdefault("pickle_module", unpickling)
            return dict(torch.load(folder / name, **settings))
    raise CheckpointNotFound(f"{folder} is no PyTorch trial's checkpoint: it has no {STATE_FILE}.")


def upgraded(state: Mapping[str, Any], models: Sequence[torch.nn.Module]) -> dict[str, Any]:
    current = dict(state)
    for old, new in _SINGULAR_KEYS.items():
        if state.get(old) is not None and new not in state:
            current[new] = [state[old]]
    if "models_state_dict" not in current:
        raise CheckpointNotFound("The checkpoint's state holds no models_state_dict.")
    saved = current["models_state_dict"]
    if len(saved) == len(models):
        current["models_state_dict"] = list(map(_fitting_prefix, saved, models))
    return current


def _fitting_prefix(saved: Mapping[str, Any], model: torch.nn.Module) -> Mapping[str, Any]:
    """Add or remove DDP's prefix, where that alone makes the keys the model's."""
    expected = unwrapped(model).state_dict().keys()
    if saved.keys() == expected:
        return saved
    without = {key.removeprefix(_DDP_PREFIX): value for key, value in saved.items()}
    added = {_DDP_PREFIX + key: value for key, value in saved.items()}
    return next((keys for keys in (without, added) if keys.keys() == expected), saved)


def read_position(folder: Path) -> Position | None:
    path = folder / "workload_sequencer.pkl"
    if not path.exists():
        return None
    saved = pickle.loads(path.read_bytes())
    batches = saved.get("steps_completed", saved.get("latest_batch", 0))
    return Position.from_saved({**saved, "batches_trained": batches})


def load_data(folder: Path) -> dict[str, Any]:
    """What `load_data.json` would say, from the `metadata.json` that used to say it."""
    path = folder / "metadata.json"
    metadata = json.loads(path.read_bytes()) if path.exists() else {}
    if "experiment_config" not in metadata:
        raise CheckpointNotFound(
            f"{folder} does not describe its trial: it has no {LOAD_DATA_FILE}, and no "
            "metadata.json with an experiment_config."
        )
    entrypoint = metadata["experiment_config"].get("entrypoint") or ""
    words = entrypoint.split() if isinstance(entrypoint, str) else entrypoint
    return {**metadata, "trial_cls_spec": next(filter(is_qualified_name, reversed(words)), ":")}


def modernised(trial: Any, context: PyTorchTrialContext) -> Any:
    """The trial itself, or if it is written around `build_model`, an adapter for it."""
    is_old = not context.models and hasattr(trial, "build_model") and hasattr(trial, "optimizer")
    return _BuildModelTrial(trial, context) if is_old else trial


class _BuildModelTrial:
    def __init__(self, trial: Any, context: PyTorchTrialContext) -> None:
        self._trial = trial
        self._context = context
        self._model = context.wrap_model(trial.build_model())
        self._optimizer = context.wrap_optimizer(trial.optimizer(self._model))
        create_scheduler = getattr(trial, "create_lr_scheduler", None)
        if create_scheduler and (scheduler := create_scheduler(self._optimizer)) is not None:
            context.lr_schedulers.append(scheduler)
        if defines(trial, "evaluate_batch"):
            self.evaluate_batch = lambda batch: trial.evaluate_batch(batch=batch, model=self._model)
        if defines(trial, "evaluate_full_dataset"):
            self.evaluate_full_dataset = lambda data_loader: trial.evaluate_full_dataset(
                data_loader=data_loader, model=self._model
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Mapping[str, Any]:
        outputs = self._trial.train_batch(
            batch=batch, model=self._model, epoch_idx=epoch_idx, batch_idx=batch_idx
        )
        metrics = {"loss": outputs} if isinstance(outputs, torch.Tensor) else outputs
        if not isinstance(metrics, Mapping) or "loss" not in metrics:
            raise InvalidExperimentException("train_batch must return the loss, or a dict with it.")
        self._context.backward(metrics["loss"])
        self._context.step_optimizer(self._optimizer)
        return metrics


class ClipGradsL2Norm(PyTorchCallback):
    """A callback that clips the gradients' L2 norm to `clip_value` before each step."""

    def __init__(self, clip_value: float) -> None:
        self._clip_value = clip_value

    def on_before_optimizer_step(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, self._clip_value)


class ClipGradsL2Value(PyTorchCallback):
    """A callback that clips each gradient to within `clip_value` of 0 before each step."""

    def __init__(self, clip_value: float) -> None:
        self._clip_value = clip_value

    def on_before_optimizer_step(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        torch.nn.utils.clip_grad_value_(parameters, self._clip_value)


def reset_parameters(model: torch.nn.Module) -> None:
    """Initialise afresh every layer of `model` that has a `reset_parameters` method."""
    for module in model.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()

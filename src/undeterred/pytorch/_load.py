"""Build a trial again from a downloaded checkpoint."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undeterred.errors import CheckpointNotFound
from undeterred.harness import load_data
from undeterred.pytorch import _legacy, _state
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.storage.code_copies import CODE_FOLDER
from undeterred.system.importing import import_from_path, load_qualified


class CheckpointLoadContext(PyTorchTrialContext):
    """The context of a trial that will not train, built from its `hparams` and `exp_conf`.

    Models stay as they are, and nothing is recorded.
    """

    def __init__(
        self, hparams: Mapping[str, Any] | None = None, exp_conf: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(None, hparams, exp_conf)

    def get_tensorboard_path(self) -> Path:
        return self._scratch

    @functools.cached_property
    def _scratch(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="tensorboard-"))


def load_trial_from_checkpoint_path(
    path: str | os.PathLike[str],
    trial_class: type | None = None,
    trial_kwargs: Mapping[str, Any] | None = None,
    torch_load_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Build a checkpoint's trial on the CPU, and load its models' weights.

    This runs the checkpoint's code and unpickles its state, so load only checkpoints you trust.

    Args:
        path: The checkpoint's folder.
        trial_class: The class to build, in place of the one in the checkpoint's code.
        trial_kwargs: Further arguments for that class.
        torch_load_kwargs: Arguments for `torch.load`.
        **kwargs: More of those.
    """
    folder = Path(path)
    if not folder.is_dir():
        raise CheckpointNotFound(f"There is no checkpoint folder {folder}.")
    if (data := load_data.read(folder)) is None:
        data = _legacy.load_data(folder)
    context = CheckpointLoadContext(data.get("hparams"), data.get("experiment_config"))
    load_data.identify(context, data)

    code = folder / CODE_FOLDER
    if trial_class is None and not code.is_dir():
        raise CheckpointNotFound(f"{folder} holds no code. Pass the trial's class as trial_class.")
    if trial_class is None:
        code = load_data.true_code(folder, data)
    with contextlib.nullcontext() if trial_class else import_from_path(code):
        trial = load_data.rebuild(
            data,
            lambda: trial_class or load_qualified(data["trial_cls_spec"]),
            context,
            **(trial_kwargs or {}),
        )
        runnable = _legacy.modernised(trial, context)
        state = _legacy.read_state(folder, **{**kwargs, **(torch_load_kwargs or {})})
    _state.load_models(context, _legacy.upgraded(state, context.models))
    return trial if runnable is trial else context.get_model()

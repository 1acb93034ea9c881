"""Build a trial's model again from a downloaded checkpoint."""

import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import keras

from undeterred.errors import CheckpointNotFound
from undeterred.harness import load_data
from undeterred.keras import _state
from undeterred.keras._context import TFKerasTrialContext
from undeterred.storage.code_copies import CODE_FOLDER
from undeterred.system.importing import import_from_path, load_qualified

logger = logging.getLogger("undeterred.keras")


def load_model_from_checkpoint_path(
    path: str | os.PathLike[str], tags: Sequence[str] | None = None
) -> keras.Model:
    """Return the model of the `TFKerasTrial` checkpoint in `path`, with its weights loaded.

    This runs the checkpoint's code, so load only checkpoints you trust. `tags` is ignored.
    """
    if tags is not None:
        logger.warning("tags is ignored: a checkpoint is not a SavedModel.")
    folder = Path(path)
    code, data = folder / CODE_FOLDER, load_data.read(folder)
    _state.require_weights(folder / _state.WEIGHTS_FILE)
    if data is None or not code.is_dir():
        raise CheckpointNotFound(
            f"{folder} holds no code. Build the model, and give its load_weights the file "
            f"{_state.WEIGHTS_FILE}."
        )
    context = TFKerasTrialContext(None, data["hparams"], data["experiment_config"])
    load_data.identify(context, data)
    with import_from_path(load_data.true_code(folder, data)):
        trial = load_data.rebuild(data, lambda: load_qualified(data["trial_cls_spec"]), context)
        model = trial.build_model()
        if not model.built:
            model.build_from_config(keras.saving.deserialize_keras_object(data["build_config"]))
    state = _state.read_pickle(folder / _state.STATE_FILE)
    # How it was compiled again in training does not bear on its predictions.
    saved = {**state.get("model", {}), "compiled": None}
    read = functools.partial(model.load_weights, folder / _state.WEIGHTS_FILE)
    _state.ModelState(model).load(read, saved, _state.Start.RESUME)
    return model

"""Load the SavedModel that a checkpoint holds."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from undeterred.errors import CheckpointNotFound, suggestion
from undeterred.estimator._checkpoints import exports_in


def load_estimator_from_checkpoint_path(
    path: str | os.PathLike[str], tags: Sequence[str] | None = None, *, name: str | None = None
) -> Any:
    """Load a checkpoint's SavedModel, and return what `tf.saved_model.load` does.

    Args:
        path: The checkpoint's folder.
        tags: Passed to `tf.saved_model.load`.
        name: The export to load, if there are several.
    """
    folder = Path(path)
    if not folder.is_dir():
        raise CheckpointNotFound(f"There is no checkpoint folder {folder}.")
    exports = exports_in(folder)
    if not exports:
        raise CheckpointNotFound(
            f"{folder} holds no SavedModel. Define build_serving_input_receiver_fns in the trial, "
            "or give the folder to your Estimator as its model_dir."
        )
    if name is None:
        if len(exports) > 1:
            raise ValueError(f"{folder} holds several SavedModels. Give name= one of {[*exports]}.")
        (name,) = exports
    if name not in exports:
        raise CheckpointNotFound(
            f"{folder} holds no SavedModel {name!r}. {suggestion(name, exports)}"
        )
    return tf.saved_model.load(str(exports[name]), tags)

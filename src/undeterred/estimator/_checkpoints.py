"""A checkpoint's layout, which is Determined's: a `model_dir`, with a folder for each export."""

import json
import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness.load_data import LOAD_DATA_FILE
from undeterred.storage.code_copies import CODE_FOLDER

_STATE_FILE = "checkpoint"
_OWN_STATE_FILE = "estimator_state.pkl"


def describe(folder: Path, prefix: str) -> None:
    """Name the variables by a relative path, so that the folder can be moved."""
    tf.compat.v1.train.update_checkpoint_state(str(folder.absolute()), Path(prefix).name)
    (folder / LOAD_DATA_FILE).write_text(json.dumps({"trial_type": "EstimatorTrial"}))


def write_state(folder: Path, state: dict[str, Any]) -> None:
    (folder / _OWN_STATE_FILE).write_bytes(pickle.dumps(state))


def read_state(folder: Path | None) -> dict[str, Any]:
    """Empty for a checkpoint that holds only TensorFlow's variables."""
    if folder is None or not (folder / _OWN_STATE_FILE).exists():
        return {}
    return dict(pickle.loads((folder / _OWN_STATE_FILE).read_bytes()))


def variables_in(folder: Path) -> str:
    state = tf.train.get_checkpoint_state(str(folder.absolute()))
    if state is None or not Path(f"{state.model_checkpoint_path}.index").is_file():
        raise CheckpointNotFound(f"The checkpoint {folder.name} holds no Estimator's variables.")
    return str(state.model_checkpoint_path)


def point_at(model_dir: Path, prefix: str | None) -> None:
    """Say which variables an Estimator with this `model_dir` is to load, if any."""
    if prefix is None:
        (model_dir / _STATE_FILE).unlink(missing_ok=True)
    else:
        tf.compat.v1.train.update_checkpoint_state(str(model_dir), prefix)


def check_export_names(names: Iterable[str]) -> None:
    for name in names:
        if not re.fullmatch(r"\w[\w .-]*", name) or name in (CODE_FOLDER, _STATE_FILE):
            raise InvalidExperimentException(
                f"build_serving_input_receiver_fns returned the name {name!r}, which must be a "
                f"plain folder name other than {CODE_FOLDER!r} and {_STATE_FILE!r}."
            )


def exports_in(folder: Path) -> dict[str, Path]:
    """TensorFlow puts each export one level down, in a folder named after the time."""
    models = (file.parent for file in sorted(folder.glob("*/*/saved_model.pb")))
    return {model.parent.name: model for model in models if model.parent.name != CODE_FOLDER}

"""Keras 3: subclass `TFKerasTrial`, or hand a `DeterminedCallback` to your own call of `fit`."""

# ruff: noqa: E402

from undeterred.keras._backend import require_keras

require_keras()

from undeterred.keras import callbacks
from undeterred.keras._context import TFKerasTrialContext
from undeterred.keras._load import load_model_from_checkpoint_path
from undeterred.keras._script import DeterminedCallback, TensorBoard
from undeterred.keras._trial import InputData, TFKerasTrial
from undeterred.keras.callbacks import TensorBoard as TFKerasTensorBoard

__all__ = [
    "DeterminedCallback",
    "InputData",
    "TFKerasTensorBoard",
    "TFKerasTrial",
    "TFKerasTrialContext",
    "TensorBoard",
    "callbacks",
    "load_model_from_checkpoint_path",
]

"""What a checkpoint holds of a model."""

from pathlib import Path

import keras

from undeterred.errors import CheckpointNotFound

# Keras 3 insists on this ending.
WEIGHTS_ENDING = ".weights.h5"
WEIGHTS_FILE = f"determined-keras-model-weights{WEIGHTS_ENDING}"
STATE_FILE = "keras_state.pkl"


def require_weights(path: Path) -> None:
    if not path.is_file():
        raise CheckpointNotFound(
            f"The checkpoint {path.parent} has no {path.name}. Keras 3 cannot read the weights "
            "that Keras 2 saved."
            if any(path.parent.glob("*.index"))
            else f"The checkpoint {path.parent} has no {path.name}."
        )


def load_weights(model: keras.Model, path: Path) -> None:
    """With the optimizer's state, which Keras skips unless the optimizer has been built."""
    require_weights(path)
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    model.load_weights(path)

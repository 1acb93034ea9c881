"""Import Keras, and say what to do if it or its backend is missing or cannot use a GPU."""

import sys

from undeterred.errors import InvalidExperimentException
from undeterred.harness import tensorflow
from undeterred.system.extras import MissingExtra, advice, require


def require_keras() -> None:
    require("keras", "undeterred.keras")
    try:
        import keras
    except ModuleNotFoundError as error:
        backend = (error.name or "").partition(".")[0]
        if backend not in ("tensorflow", "torch", "jax"):
            raise
        raise MissingExtra(
            f"Keras is set to run on {backend}, which is not installed. Install it, or name "
            "another backend in the variable KERAS_BACKEND, such as KERAS_BACKEND=torch.",
            name=backend,
        ) from None
    if keras.__version__.startswith("2."):
        raise MissingExtra(
            f"undeterred.keras needs Keras 3, not {keras.__version__}. {advice('keras')}",
            name="keras",
        )


def require_gpu() -> None:
    """Raise unless Keras can use a GPU. It would quietly train on the CPU."""
    if sys.modules["keras"].backend.backend() == "tensorflow":
        tensorflow.require_gpu()
    elif not (torch := sys.modules["torch"]).cuda.is_available():
        reason = "finds no device that it can use" if torch.version.cuda else "has no CUDA support"
        raise InvalidExperimentException(
            f"The trial holds a GPU, but PyTorch {torch.__version__} {reason}. Install a build "
            "that suits the driver, or set resources.slots_per_trial to 0 to train on the CPU."
        )

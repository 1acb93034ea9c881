"""Import Keras, and say what to do if it or its backend is missing."""

from undeterred._extras import MissingExtra, advice, require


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

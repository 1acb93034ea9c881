"""Keep a checkpoint from silently undoing the learning rate that a model was compiled with.

Keras saves the rate among the optimizer's variables. A schedule, and every other setting, is not
saved, and so stays as compiled.
"""

import logging

import keras

logger = logging.getLogger("undeterred.keras")


def rate_of(model: keras.Model) -> float | None:
    rate = getattr(getattr(model, "optimizer", None), "learning_rate", None)
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None


def warn_if_replaced(model: keras.Model, compiled: float | None) -> None:
    if (loaded := rate_of(model)) != compiled:
        logger.warning(
            "The checkpoint's learning_rate, %g, replaces the %g that the model was compiled with.",
            loaded,
            compiled,
        )


def retune(model: keras.Model, then: float | None, now: float | None) -> None:
    """For a fork or a continued trial. A rate that callbacks have changed keeps its share.

    `then` is what the checkpoint's model was compiled with, which an older one does not say.
    """
    loaded = rate_of(model)
    if then is None or now is None or loaded is None:
        warn_if_replaced(model, now)
    elif then != now:
        model.optimizer.learning_rate = now * (loaded / then) if then else now
        logger.info("The trial's new learning_rate replaces the checkpoint's.")

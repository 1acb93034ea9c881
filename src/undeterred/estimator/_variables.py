"""Decide which of a training graph's variables come from a checkpoint, and which are its own."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from undeterred.errors import InvalidExperimentException
from undeterred.harness.tensorflow import expose_random_state

logger = logging.getLogger("undeterred.estimator")

_v1 = tf.compat.v1
# Scalars that describe the weights or their moments: bias corrections, and moving averages.
_STATISTIC = re.compile(r"beta_?\d_power|local_step|ExponentialMovingAverage|moving_")


class Variables:
    """The variables of the default graph, whose `model_fn` has just returned.

    A setting is a scalar that starts at a constant and is not trained: a Keras optimizer's rate
    and betas, a loss's weight, a counter, the global step.
    """

    def __init__(self, fetches: Any) -> None:
        self._random: list[Any] = []
        expose_random_state(ancestors(tf.group(fetches)), self._add_random_state)
        self._global = {variable.op.name: variable for variable in _v1.global_variables()}
        self._weights = {variable.op.name for variable in _v1.trainable_variables()}
        self._unsaved = {v.op.name: v for v in (*_v1.local_variables(), *self._random)}
        self._settings = self._find_settings()
        # Kept, as `load_shared` gives the variables others.
        self._resets = {name: self._global[name].initializer for name in self._settings}

    def state(self, session: Any) -> dict[str, Any]:
        """What TensorFlow's own checkpoint lacks."""
        local = session.run(self._unsaved)
        return {"settings": self._settings, "weights": sorted(self._weights), "local": local}

    def initialize(self, session: Any) -> None:
        session.run([variable.initializer for variable in self._random])

    def restore(self, session: Any, state: Mapping[str, Any]) -> None:
        for name, value in state.get("local", {}).items():
            variable = self._unsaved.get(name)
            if variable is not None and variable.shape.is_compatible_with(value.shape):
                variable.load(value, session)

    def load_shared(self, prefix: str) -> bool:
        """Initialize from a checkpoint that lacks some variables, such as another optimizer's.

        Returns False, and does nothing, if the checkpoint is one for the graph's saver to restore.
        """
        saved = {name for name, _ in tf.train.list_variables(prefix)}
        shared = {name: v for name, v in self._global.items() if _saved_name(v) in saved}
        if len(shared) == len(self._global) or "_CHECKPOINTABLE_OBJECT_GRAPH" in saved:
            return False
        if missing := sorted(self._weights - shared.keys()):
            raise InvalidExperimentException(
                f"The warm start's checkpoint lacks these weights: {', '.join(missing)}."
            )
        _v1.train.warm_start(prefix, [*shared.values()])
        fresh = sorted(self._global.keys() - shared.keys())
        logger.info("These variables are not in the checkpoint, and start afresh: %s.", fresh)
        return True

    def reset_settings(self, session: Any, source: Mapping[str, Any]) -> None:
        """For a warm start. A weight that its source trained is no setting, though frozen now."""
        trained = source.get("weights", ())
        session.run([reset for name, reset in self._resets.items() if name not in trained])

    def retune(self, session: Any, source: Mapping[str, Any]) -> None:
        """For a fork or a continued trial: a setting that now starts elsewhere takes that value."""
        then = source.get("settings", {})
        for name, value in self._settings.items():
            if (
                not source
                and "global_step" not in name
                and session.run(self._global[name]) != value
            ):
                logger.warning(
                    "The checkpoint's %s replaces the %s that it starts at.", name, value
                )
            elif then.get(name, value) != value:
                session.run(self._resets[name])
                logger.info("The trial's new %s replaces the checkpoint's.", name)

    def _find_settings(self) -> dict[str, Any]:
        statistics = (*_v1.model_variables(), *_v1.moving_average_variables())
        learnt = self._weights | {variable.op.name for variable in statistics}
        settings = {}
        for name, variable in self._global.items():
            if variable.shape.rank != 0 or name in learnt or _STATISTIC.search(name):
                continue
            is_slot = any(f"/{weight}/" in f"/{name}" for weight in self._weights)
            if not is_slot and (value := tf.get_static_value(variable.initial_value)) is not None:
                settings[name] = value
        return settings

    def _add_random_state(self, value: list[int]) -> Any:
        # In no collection, as a scaffold of the user's own would not initialize it.
        options = {"trainable": False, "collections": [], "use_resource": True}
        self._random.append(_v1.Variable(value, dtype=tf.int64, name="random_state", **options))
        return self._random[-1]


def ancestors(operation: Any) -> list[Any]:
    """The operations that one depends on, in the order in which they were made."""
    found, waiting = set(), [operation]
    while waiting:
        if (current := waiting.pop()) not in found:
            found.add(current)
            waiting += [*(tensor.op for tensor in current.inputs), *current.control_inputs]
    return [made for made in operation.graph.get_operations() if made in found]


def _saved_name(variable: Any) -> str:
    """The parts of a partitioned variable are saved under the name of the whole."""
    part = variable._save_slice_info  # noqa: SLF001
    return str(part.full_name if part else variable.op.name)

"""Take charge of an Estimator's settings, and name those that cannot be carried out."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from undeterred.errors import InvalidExperimentException

logger = logging.getLogger("undeterred.estimator")

_SAVING = "the config says when to checkpoint, and what to keep"
_VALIDATING = "the config says when to validate"
# For each kind of object: a field, the values that ask for nothing, and why others have no effect.
_WITHOUT_EFFECT: dict[type, list[tuple[str, tuple[Any, ...], str]]] = {
    tf.estimator.TrainSpec: [
        ("max_steps", (None,), "the searcher says how long to train"),
        ("saving_listeners", ((),), "use RunHook.on_checkpoint_end"),
    ],
    tf.estimator.EvalSpec: [
        ("exporters", ((),), "define build_serving_input_receiver_fns"),
        ("start_delay_secs", (120, 0), _VALIDATING),
        ("throttle_secs", (600, 0), _VALIDATING),
    ],
    tf.estimator.RunConfig: [
        ("save_checkpoints_steps", (None,), _SAVING),
        ("save_checkpoints_secs", (600, None), _SAVING),
        ("keep_checkpoint_max", (5,), _SAVING),
        ("keep_checkpoint_every_n_hours", (10000,), _SAVING),
    ],
}


def refuse_aggregation(optimizations: Mapping[str, Any]) -> None:
    if optimizations.get("aggregation_frequency", 1) > 1:
        raise InvalidExperimentException(
            "An EstimatorTrial cannot aggregate gradients. Set "
            "optimizations.aggregation_frequency to 1, and raise global_batch_size instead."
        )


def warn_of_idle_fields(settings: object) -> None:
    for name, reason in _idle_fields(settings):
        logger.warning("%s.%s has no effect: %s.", type(settings).__name__, name, reason)


def managed_config(
    config: tf.estimator.RunConfig, model_dir: Path, seed: int, threads: int | None
) -> tf.estimator.RunConfig:
    """The user's seed and thread count win over the trial's."""
    for name in ("train_distribute", "eval_distribute", "cluster_spec"):
        if getattr(config, name):
            raise InvalidExperimentException(
                f"RunConfig.{name} is set, but an EstimatorTrial trains on one slot."
            )
    warn_of_idle_fields(config)
    session = config.session_config
    session.intra_op_parallelism_threads = session.intra_op_parallelism_threads or threads or 0
    return config.replace(
        model_dir=str(model_dir),
        tf_random_seed=seed if config.tf_random_seed is None else config.tf_random_seed,
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        session_config=session,
    )


def _idle_fields(settings: Any) -> Iterator[tuple[str, str]]:
    for kind, fields in _WITHOUT_EFFECT.items():
        for name, neutral, reason in fields if isinstance(settings, kind) else ():
            if getattr(settings, name) not in neutral:
                yield name, reason
    if isinstance(settings, tf.estimator.RunConfig) and not _is_made_up(Path(settings.model_dir)):
        yield "model_dir", "checkpoints go to the store, and summaries to the TensorBoard folder"


def _is_made_up(folder: Path) -> bool:
    """Return whether this is the temporary folder of an Estimator that was given no `model_dir`."""
    is_temporary = folder.parent == Path(tempfile.gettempdir())
    return is_temporary and folder.name.startswith(tempfile.gettempprefix())

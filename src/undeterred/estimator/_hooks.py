"""Session hooks: the one that users subclass, and those that the controller listens through."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import tensorflow as tf

from undeterred.harness import TrialContext


class RunHook(tf.estimator.SessionRunHook):  # type: ignore[misc]
    """A hook for either spec that can keep files of its own in checkpoints."""

    def on_checkpoint_load(self, checkpoint_dir: str) -> None:
        """Called before any session exists, if the trial starts from a checkpoint."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """Called once the model is written. Files added to the folder are stored."""

    def on_trial_close(self) -> None:
        """Called last, even after an error."""


class Listener(Protocol):
    """What a `TrainingHook` tells. Training goes on for as long as the answer is True."""

    def on_session(self, session: Any) -> bool: ...

    def on_batch(self, metrics: dict[str, Any]) -> bool: ...

    def on_session_end(self) -> None: ...


class SetupHook(tf.estimator.SessionRunHook):  # type: ignore[misc]
    """Comes first, so that other hooks find the variables as training will."""

    def __init__(self, on_graph: Callable[[], None], on_session: Callable[[Any], None]) -> None:
        self._on_graph = on_graph
        self._on_session = on_session

    def begin(self) -> None:
        self._on_graph()

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._on_session(session)


class TrainingHook(tf.estimator.SessionRunHook):  # type: ignore[misc]
    """Hands over between batches. It must come last, to see the other hooks' stop requests."""

    def __init__(
        self, listener: Listener, context: TrialContext, spec: tf.estimator.EstimatorSpec
    ) -> None:
        self._listener = listener
        self._context = context
        self._scaffold = spec.scaffold
        self._metrics = {**_scalar_summaries(), "loss": spec.loss}
        self._session: Any = None

    def save(self, folder: Path) -> str:
        """Write all variables, and return the prefix of their files' paths."""
        step = tf.compat.v1.train.get_global_step(self._session.graph)
        # A saver that writes the state file also deletes the checkpoints that it wrote earlier.
        saved = self._scaffold.saver.save(
            self._session,
            str(folder / "model.ckpt"),
            step,
            write_meta_graph=False,
            write_state=False,
        )
        return str(saved)

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._session is not None:  # The new one would silently go back to older weights.
            raise RuntimeError("TensorFlow lost its session in the middle of training.")
        self._session, self._coordinator = session, coord
        if not self._listener.on_session(session):
            coord.request_stop()

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        return tf.estimator.SessionRunArgs(self._metrics)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if run_context.stop_requested:
            # The session has to outlive the request, to finish the workload and be saved.
            run_context._stop_requested = False  # noqa: SLF001
            self._context.set_stop_requested(True)
        if not self._listener.on_batch(run_values.results):
            self._coordinator.request_stop()

    def end(self, session: Any) -> None:
        self._listener.on_session_end()


class ValidationHook(tf.estimator.SessionRunHook):  # type: ignore[misc]
    """Counts a validation's batches, and passes on the stop requests of the hooks before it."""

    def __init__(self, context: TrialContext) -> None:
        self._context = context
        self.batches = 0

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.batches += 1
        if run_context.stop_requested:
            self._context.set_stop_requested(True)


def _scalar_summaries() -> Mapping[str, tf.Tensor]:
    """The tensors behind the default graph's `tf.compat.v1.summary.scalar` calls, by tag."""
    summaries = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
    scalars = (summary.op.inputs for summary in summaries if summary.op.type == "ScalarSummary")
    return {tf.get_static_value(tag).item().decode(): value for tag, value in scalars}

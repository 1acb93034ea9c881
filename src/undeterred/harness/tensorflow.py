"""What Keras and Estimator trials both need of TensorFlow: its GPU, and state that it hides.

The callers have imported TensorFlow; this package imports no framework.
"""

# TensorFlow has no public way to read or rewire a graph's functions.
# ruff: noqa: SLF001

import contextlib
import inspect
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from undeterred.errors import InvalidExperimentException

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomShuffle": "StatelessShuffle",
    "Multinomial": "StatelessMultinomial",
}
_PHILOX = 1
# TensorFlow's kernels move their counter on by this much for each number that they draw.
_STRIDE = 256


def require_gpu() -> None:
    """Raise unless TensorFlow can use a GPU. It would quietly train on the CPU."""
    tf = sys.modules["tensorflow"]
    if not tf.config.list_physical_devices("GPU"):
        has_cuda = tf.test.is_built_with_cuda()
        reason = "finds no device that it can use" if has_cuda else "has no CUDA support"
        raise InvalidExperimentException(
            f"The trial holds a GPU, but TensorFlow {tf.__version__} {reason}. Install "
            "tensorflow[and-cuda], or set resources.slots_per_trial to 0 to train on the CPU."
        )


@contextlib.contextmanager
def deterministic_input(dataset: Any) -> Iterator[None]:
    """Have iterators made inside run a dataset's Python and random functions in order.

    TensorFlow rewrites only the stages that have state. A dataset whose options say
    `deterministic = False` has asked for speed instead.
    """
    config = sys.modules["tensorflow.python.framework.config"]
    with contextlib.ExitStack() as stack:
        if dataset.options().deterministic is not False and not config.is_op_determinism_enabled():
            config.enable_op_determinism()
            stack.callback(config.disable_op_determinism)
        yield


@contextlib.contextmanager
def python_inputs() -> Iterator[list[Any]]:
    """Collect the Python that pipelines built inside will call, with what it has closed over.

    A dataset does not refer to the generator that it was made from, so no search would reach it.
    """
    found: list[Any] = []
    before = set(_registered_functions())
    yield found
    waiting = [f for token, f in _registered_functions().items() if token not in before]
    seen: dict[int, Any] = {}
    while waiting:
        if id(thing := waiting.pop(0)) in seen:
            continue
        seen[id(thing)] = thing
        is_function = inspect.isfunction(thing)
        module = thing.__globals__.get("__name__", "") if is_function else type(thing).__module__
        if not module.startswith("tensorflow."):
            found.append(thing)
        if is_function:
            for cell in thing.__closure__ or ():
                with contextlib.suppress(ValueError):  # Its variable is not set yet.
                    waiting.append(cell.cell_contents)
        elif module.startswith("tensorflow."):
            waiting += [getattr(thing, name, None) for name in ("_generator", "_func")]


def opaque_classes() -> tuple[type, ...]:
    """TensorFlow's objects that hold no Python state of a trial's."""
    if (tf := sys.modules.get("tensorflow")) is None:
        return ()
    graphs = (tf.Tensor, tf.Operation, tf.Graph, tf.TypeSpec, type(tf.function(len)))
    return (*graphs, tf.data.Dataset, tf.data.Iterator, tf.summary.SummaryWriter)


def _registered_functions() -> dict[str, Any]:
    module = sys.modules.get("tensorflow.python.ops.script_ops")
    return {} if module is None else dict(module._py_funcs._funcs)


def expose_random_state(
    operations: Iterable[Any], variable_for: Callable[[list[int]], Any]
) -> None:
    """Move the state of a graph's random operations, outside loops and branches, into variables.

    Each keeps a Philox counter inside its kernel, out of reach. Its stateless twin draws the same
    numbers from a counter that it is given, and so takes its place. `variable_for` returns an int64
    variable for each, given the value that it starts with.
    """
    tf = sys.modules["tensorflow"]
    for operation in operations:
        if operation.type not in _STATELESS or operation._get_control_flow_context():
            continue
        seeds = [operation.get_attr("seed2"), operation.get_attr("seed")]
        variable = variable_for([0, *(seeds if any(seeds) else (0, secrets.randbits(63)))])
        advance = tf.stack([_advance_of(tf, operation), 0, 0])
        replacement = _stateless(tf, operation, variable.assign_add(advance) - advance)
        (drawn,) = operation.outputs
        replacement.set_shape(drawn.shape)
        for consumer in drawn.consumers():
            for index in [i for i, given in enumerate(consumer.inputs) if given is drawn]:
                consumer._update_input(index, replacement)


def _advance_of(tf: Any, operation: Any) -> Any:
    first = operation.inputs[0]
    if operation.type == "RandomShuffle":  # 32 bits for each swap, and four of those to a count.
        return (tf.shape(first, tf.int64)[0] + 2) // 4
    if operation.type == "Multinomial":
        return tf.constant(1, tf.int64)
    return _STRIDE * tf.reduce_prod(tf.cast(first, tf.int64))


def _stateless(tf: Any, operation: Any, state: Any) -> Any:
    """`state` is the two halves of the counter, and the key."""
    draw, inputs = getattr(tf.raw_ops, _STATELESS[operation.type]), operation.inputs
    dtype = operation.outputs[0].dtype
    if operation.type == "Multinomial":  # Its twin takes no counter, and so draws other numbers.
        seed = tf.stack([state[0], tf.bitwise.bitwise_xor(state[1], state[2])])
        return draw(logits=inputs[0], num_samples=inputs[1], seed=seed, output_dtype=dtype)
    bits = tf.bitcast(state, tf.uint64)
    philox = {"counter": bits[:2], "key": bits[2:], "alg": _PHILOX}
    if operation.type == "RandomShuffle":
        return draw(value=inputs[0], **philox)
    if operation.type == "RandomUniformInt":
        return draw(shape=inputs[0], minval=inputs[1], maxval=inputs[2], **philox)
    return draw(shape=inputs[0], dtype=dtype, **philox)

"""Say where a Transformers script may keep state that the trainer does not save."""

import dis
import functools
import inspect
from typing import Any

from transformers import Trainer

from undeterred.harness import script_state
from undeterred.harness.found.state import StateFinder
from undeterred.transformers._optimizer import steppers

# Callbacks that only display or report.
_UNENTERED = ("transformers.integrations", "transformers.utils", "undeterred.transformers")
_HELD = ("model", "args", "data_collator", "eval_dataset", "compute_metrics", "compute_loss_func")


def find_state(trainer: Any) -> StateFinder:
    handler = trainer.callback_handler
    unentered = [each for each in handler.callbacks if _only_reports(each)]
    roots = {
        **{name: getattr(trainer, name) for name in _HELD},
        "callbacks": [each for each in handler.callbacks if not _only_reports(each)],
        "trainer": trainer,
        "optimizer": steppers(trainer),
    }
    own = (trainer.state, trainer.control, trainer.accelerator, handler)
    return StateFinder(
        roots,
        data={"train_dataloader": handler.train_dataloader},
        known=(*own, *unentered, *steppers(trainer), *trainer.model.parameters()),
        declared=[handler.train_dataloader],  # Accelerate's has the methods, and no state.
        excluded=("gradient_state", "distributed_state", "_get_iterator"),
        bookkeeping=lambda thing: _trainers_own() if isinstance(thing, Trainer) else (),
        views=script_state.views(),
        is_quiet=True,
    )


def _only_reports(callback: Any) -> bool:
    kind = type(callback)
    return kind.__module__.startswith(_UNENTERED) or kind.__name__ == "ProgressCallback"


@functools.cache
def _trainers_own() -> frozenset[str]:
    """`Trainer`'s methods and the attributes that they set. Any others are a subclass's state."""
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(Trainer).values()))
    steps = (step for method in methods for step in dis.get_instructions(method))
    return frozenset(
        {step.argval for step in steps if step.opname == "STORE_ATTR"} | {*vars(Trainer)}
    )

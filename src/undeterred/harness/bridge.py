"""What the callbacks of trainers that keep their own loop and length have in common."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from undeterred.core import Context, PreemptContext, PreemptMode
from undeterred.errors import InvalidExperimentException
from undeterred.journal.records import VALIDATION
from undeterred.runtime.attempt import Attempt, attempt_of

_COUNTS = ("batches", "epochs")


class _ConfigMismatch(InvalidExperimentException, ValueError):
    """The script cannot serve its config, however often it is restarted."""


class Bridge:
    """Carries a trainer's events to its trial. Every rank makes the same calls."""

    def __init__(self, core: Context) -> None:
        if not isinstance(core, Context):
            raise TypeError(f"core_context must be the result of core.init(), not {core!r}.")
        self.core = core
        self.spec = self.attempt.spec
        self.is_chief = core.distributed.rank == 0
        self.is_preempted = False
        self._searcher = self.spec.config["searcher"] if self.spec.managed else {}
        # The names that the searcher reads in a validation.
        self.searched = self.attempt.reporter.take_over_search() if self.spec.managed else set()
        # Ranks must stop at the same step, whichever mode the script chose for itself.
        self.preempt = PreemptContext(
            self.attempt.link, core.distributed, PreemptMode.WorkersAskChief
        )
        self._latest: dict[str, tuple[int, set[str]]] = {}
        self._percent = 0

    @property
    def attempt(self) -> Attempt:
        return attempt_of(self.core)

    def require_ranks(self, count: int) -> None:
        if count != self.core.distributed.size:
            raise ValueError(
                f"The trainer has {count} processes and the Core API context has "
                f"{self.core.distributed.size}. Start one process for each, and give core.init "
                "distributed=DistributedContext.from_torch_distributed()."
            )

    def require_length(self, lengths: Mapping[str, float], arguments: str) -> None:
        """Raise unless the trainer's `lengths`, set by `arguments`, match the config's."""
        length: Any
        if self._searcher.get("time_metric") in _COUNTS:
            key, length = "max_time", {self._searcher["time_metric"]: self._searcher["max_time"]}
        else:
            key, length = "max_length", self._searcher.get("max_length")
        if isinstance(length, dict):
            agrees = length.items() <= lengths.items()
        else:
            agrees = length is None or length in lengths.values()
        if not agrees:
            raise _ConfigMismatch(
                f"searcher.{key} is {length}, but the trainer is set to run for {dict(lengths)}. "
                f"Change the config, or {arguments}."
            )

    def report(self, group: str, step: int, epochs: float, metrics: Mapping[str, Any]) -> None:
        """Report metrics. Of several values for one name and step, the first stands."""
        latest_step, seen = self._latest.get(group, (step, set()))
        seen = seen if step == latest_step else set()
        timed = {"batches": step, "epochs": epochs, **metrics}
        new = {name: value for name, value in timed.items() if name not in seen}
        self._latest[group] = (step, seen | new.keys())
        if new and self.is_chief:
            self.core.train.report_metrics(group, step, new)

    def report_progress(self, fraction: float) -> None:
        if self.is_chief and (percent := min(int(100 * fraction), 100)) > self._percent:
            self._percent = percent
            self.core.train.report_progress(percent / 100)

    def has_validated(self, step: int) -> bool:
        return VALIDATION in self._latest and self._latest[VALIDATION][0] == step

    def unreported(self) -> list[str]:
        """What the searcher needs and the latest validation lacks."""
        _, seen = self._latest.get(VALIDATION, (0, self.searched))
        return sorted(self.searched - seen)

    def require_searched_metrics(self) -> None:
        if self.is_chief and (missing := self.unreported()):
            raise _ConfigMismatch(
                f"The config's searcher needs the validation metric {missing[0]!r}, but there "
                f"are only: {', '.join(sorted(self._latest[VALIDATION][1]))}."
            )

    def should_stop(self) -> bool:
        """Return whether to stop. After a validation, this waits for the searcher's decision."""
        self.require_searched_metrics()
        self.is_preempted = self.is_preempted or self.preempt.should_preempt()
        return self.is_preempted

    def checkpoint_metadata(self, step: int) -> dict[str, Any]:
        return {"steps_completed": step, "trial_id": self.spec.trial_id}


@contextlib.contextmanager
def wrapped(owner: object, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of one object's method to `wrapper`, with the original as the first argument.

    This steps into a trainer's loop at the places that have no hook.
    """
    own = vars(owner).get(method)
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from undeterred.store import records
from undeterred.store.link import Link
from undeterred.tracking.values import checked_group, checked_step, plain


class Run:
    """Records values for one trial. Each survives `kill -9` once its call has returned.

    Only rank 0 is given a link to write through, so every rank may make the same calls. `id` is
    the trial's, as `client.get_trial` takes it.
    """

    def __init__(self, trial_id: int, link: Link | None) -> None:
        self.id = trial_id
        self._link = link
        self._next_steps: dict[str, int] = {}
        # Set where a training loop knows the current step.
        self._clock: Callable[[], int] | None = None

    def log(
        self, values: Mapping[str, Any], step: int | None = None, group: str = records.TRAINING
    ) -> None:
        """Add a point to each named series.

        The default step is the number of batches completed in a class-based trial, and
        otherwise one more than the group's last.
        """
        if step is None:
            step = self._clock() if self._clock else self._next_steps.get(group, 0)
        numbers = {str(name): _number(name, value) for name, value in values.items()}
        point = records.Scalars(checked_group(group), checked_step(step), time.time(), numbers)
        self._append(point)
        self._next_steps[group] = point.step + 1

    def log_split(self, name: str, ids: Iterable[int | str]) -> None:
        """Record which samples a part of the data holds, in place of any earlier record."""
        listed = plain(ids if hasattr(ids, "tolist") else list(ids))
        if isinstance(ids, str) or not all(type(sample) in (int, str) for sample in listed):
            raise TypeError(f"The ids of split {name!r} must be whole numbers or strings.")
        self._append(records.Splits({str(name): records.Split(listed)}, automatic=False))

    def log_text(self, text: str) -> None:
        """Add lines to the trial's log."""
        self._append(records.LogLines(time.time(), 0, "stdout", str(text).splitlines()))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Set these keys of the trial's metadata, and keep the others."""
        self._append(records.Metadata(plain(dict(metadata)), replace=False))

    def _append(self, record: records.Record) -> None:
        if self._link is not None:
            self._link.append(record)


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{name!r} must be one number, not {value!r}.")

"""The events that PyTorch's `add_scalar` writes, through the same writer but without PyTorch."""

import contextlib
import time
from collections.abc import Iterator

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from benchmarks.tracking import work


@contextlib.contextmanager
def opened(name: str) -> Iterator[work.Log]:
    with contextlib.closing(EventFileWriter(str(work.STORE / name))) as writer:

        def log(values: dict[str, float], step: int) -> None:
            for tag, value in values.items():
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))

        yield log


def read(name: str, *metrics: str) -> list[work.Curve]:
    # Not at the top, where opening a run would be charged for it.
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(work.STORE / name), size_guidance={SCALARS: 0}).Reload()
    return [([p.step for p in s], [p.value for p in s]) for s in map(events.Scalars, metrics)]

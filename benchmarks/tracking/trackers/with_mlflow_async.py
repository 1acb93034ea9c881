import contextlib
import functools
from collections.abc import Iterator

import mlflow

from benchmarks.tracking import work
from benchmarks.tracking.trackers import with_mlflow

read = with_mlflow.read


@contextlib.contextmanager
def opened(name: str) -> Iterator[work.Log]:
    with with_mlflow.opened(name) as log:
        yield functools.partial(log, synchronous=False)
        mlflow.flush_async_logging()

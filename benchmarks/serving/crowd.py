"""Fork the clients, let all log at the same moment, and write down how each fared."""

import contextlib
import dataclasses
import gc
import importlib
import json
import logging
import multiprocessing
import sys
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier
from pathlib import Path
from types import ModuleType

from benchmarks.serving import contents
from benchmarks.tracking import work

_LONGEST_OPENING_SECONDS = 600


@dataclasses.dataclass
class Account:
    """`began` and `closed` are on the monotonic clock, which processes share."""

    began: float = 0.0
    closed: float = 0.0
    call_seconds: list[float] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(f"{type(error).__name__}: {error}")


def accounts_in(folder: Path) -> list[Account]:
    paths = (folder / _file_name(number) for number in range(contents.CLIENTS))
    return [Account(**json.loads(path.read_text())) for path in paths]


class _Warnings(logging.Handler):
    """They are how a tracker that never raises tells of trouble."""

    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())


def _client(tracker: ModuleType, number: int, calls: int, all_open: Barrier) -> None:
    account, log = Account(), None
    for library in ("undeterred", "mlflow"):
        logging.getLogger(library).addHandler(_Warnings(account.warnings))
    columns = contents.client_values(number, calls).values()
    with account.noting_errors(), contextlib.ExitStack() as run:
        with account.noting_errors():
            log = run.enter_context(tracker.opened(contents.client_name(number)))
        all_open.wait(_LONGEST_OPENING_SECONDS)
        account.began = time.monotonic()
        for step, row in enumerate(zip(*columns, strict=True) if log else ()):
            values = dict(zip(work.METRICS, row, strict=True))
            with account.noting_errors():
                called = time.perf_counter()
                log(values, step)
                account.call_seconds.append(time.perf_counter() - called)
    account.closed = time.monotonic()
    Path(_file_name(number)).write_text(json.dumps(dataclasses.asdict(account)))


def _file_name(number: int) -> str:
    return f"{contents.client_name(number)}.json"


def main(module: str, calls: int) -> None:
    tracker = importlib.import_module(module)
    with tracker.opened("first") as log:  # It pays for lazy imports, once for all.
        log({"loss": 1.0}, 0)
    gc.freeze()  # Or each child's first collection would copy the whole heap.
    forking = multiprocessing.get_context("fork")
    all_open = forking.Barrier(contents.CLIENTS)
    clients = [
        forking.Process(target=_client, args=(tracker, number, calls, all_open))
        for number in range(contents.CLIENTS)
    ]
    for client in clients:
        client.start()
    for client in clients:
        client.join()
    sys.exit(any(client.exitcode for client in clients))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

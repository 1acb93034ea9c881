"""Watch an experiment that a server runs, as if this process supervised it."""

import contextlib
import signal
import time
from collections.abc import Iterator

from undeterred.errors import ServerUnreachable
from undeterred.orchestration.supervising.observer import Observer
from undeterred.service.operations import Service

_POLL_SECONDS = 0.3


def follow(service: Service, experiment_id: int, observer: Observer) -> None:
    """Start it, unless it runs already, and return once it has ended or paused."""
    cursor = service.progress.cursor(experiment_id)
    passed_on, was_reachable = 0, True
    with _counting_interrupts() as interrupts:
        service.control.activate(experiment_id)
        while True:
            try:
                if (count := len(interrupts)) > passed_on:
                    service.control.interrupt(experiment_id, count > 1)
                    if count == 1:
                        observer.notice(
                            "Pausing at the next checkpoint. Press Ctrl-C again not to wait."
                        )
                    passed_on = count
                news = service.progress.news(experiment_id, cursor)
                cursor, was_reachable = news.cursor, True
                for line in news.lines:
                    observer.output(line.trial_id, line.rank, [line.text])
                for notice in news.notices:
                    observer.notice(notice)
                if news.is_last:
                    return
                observer.refresh(news.waiting_for)
            except ServerUnreachable as error:
                if interrupts:
                    raise ServerUnreachable(
                        f"{error} Experiment {experiment_id} may still be running."
                    ) from None
                if was_reachable:
                    observer.notice(f"{error} The experiment goes on without it. Trying again.")
                was_reachable = False
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _counting_interrupts() -> Iterator[list[int]]:
    """Only Ctrl-C: the server's experiment should outlive a terminal that closes."""
    interrupts: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)

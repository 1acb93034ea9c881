"""Turn on the chosen kinds of capture for a run."""

import contextlib
import os
from collections.abc import Callable, Iterator

from undeterred.journal import records
from undeterred.link.base import Link
from undeterred.system.masking import Masker
from undeterred.tracking import sequence
from undeterred.tracking.capture import arguments, console, origin, tensorboard, torch_save
from undeterred.tracking.capture.options import Switches
from undeterred.tracking.capture.resources import SHORTEST_INTERVAL, Meter, Monitor
from undeterred.tracking.patching import Guard, Patch, hearing
from undeterred.tracking.recorder import Recorder

# For a managed trial that does not call `init`. Its supervisor records the rest.
IN_A_TRIAL = Switches(tensorboard=True, torch_save=("*",))

_FIRST_REPORT_SECONDS = 2
# By attempt and switch. A managed script may open its attempt more than once.
_running: set[tuple[str, str]] = set()


def start(recorder: Recorder, chosen: Switches) -> contextlib.ExitStack:
    """Start capturing. Closing the result stops everything, flushes, and undoes every patch."""
    stack = contextlib.ExitStack()
    if (link := recorder.link) is None or not any(chosen):
        return stack
    masker, managed = Masker(), link.spec.managed

    def begin(switch: str, capture: Callable[[], Patch]) -> None:
        if (key := (link.spec.uuid, switch)) not in _running:
            with Guard(switch), contextlib.ExitStack() as starting:
                starting.callback(
                    hearing.reset, hearing.set(lambda: sequence.is_heard_by(recorder))
                )
                stack.enter_context(capture())
                _running.add(key)
                stack.callback(_running.discard, key)

    if chosen.console and not managed:
        begin("console", lambda: console.watching(recorder))
    if wanted := chosen.arguments:
        begin("arguments", lambda: arguments.watching(recorder, wanted, masker))
    if chosen.tensorboard:
        begin("tensorboard", lambda: tensorboard.watching(recorder, managed=managed))
    if chosen.torch_save:
        begin("torch_save", lambda: torch_save.watching(recorder, chosen.torch_save))
    if chosen.resources and not managed:
        begin("resources", lambda: _monitoring(recorder, link, chosen.resources))
    if (chosen.git or chosen.packages or chosen.command) and not managed:
        begin("git, packages and command", lambda: origin.recording(recorder, link, chosen, masker))
    return stack


@contextlib.contextmanager
def _monitoring(recorder: Recorder, link: Link, interval: float) -> Iterator[None]:
    monitor = Monitor(
        recorder.append,
        lambda: Meter([os.getpid()], None, link.spec.home),
        interval,
        first_step=link.last_steps().get(records.SYSTEM, -1) + 1 if link.spec.number > 1 else 0,
        delay=SHORTEST_INTERVAL,  # Importing psutil at once would hold up the rest of `init`.
        first_interval=_FIRST_REPORT_SECONDS,
        samples_at_stop=True,
    )
    try:
        yield
    finally:
        monitor.stop()

"""Hold slots for a command that is no trial: a shell, a notebook or a one-off job."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence

from undeterred.errors import UndeterredError
from undeterred.launch import orphans
from undeterred.launch.exits import Exit
from undeterred.orchestration.host import slots
from undeterred.orchestration.host.machine import Machine

_POLL_SECONDS = 0.1
_REFRESH_SECONDS = 60


def run_holding(command: Sequence[str], count: int, tell: Callable[[str], None]) -> int:
    """Wait for the slots, run the command in this terminal, and return its exit status."""
    machine = Machine.detect()
    terms = machine.terms_for(count)
    if count > terms.most:
        raise UndeterredError(f"--slots is {count}, but only {terms.most} can be had.")
    with contextlib.closing(slots.SlotQueue(f"`{shlex.join(command[:1])}`", terms)) as queue:
        told: list[str] = []
        while (held := queue.try_to_take()) is None:
            if queue.waiting_for and queue.waiting_for != told:
                told = queue.waiting_for
                tell(f"Waiting for slots held by {', '.join(told)}.")
            time.sleep(_POLL_SECONDS)
        # Experiments started from inside queue for these slots, and not behind them.
        with tempfile.TemporaryDirectory(prefix="undeterred-") as inner_queue:
            variables = {slots.FOLDER_VARIABLE: inner_queue, slots.SHARING_VARIABLE: "1"}
            if machine.gpus:
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(held)
            else:
                variables["OMP_NUM_THREADS"] = str(max(count, 1))
            try:
                process = subprocess.Popen(command, env={**os.environ, **variables})
            except OSError as error:
                raise UndeterredError(f"Cannot run {command[0]}: {error.strerror}.") from None
            status = _wait(process, queue)
            if left := orphans.marked(slots.FOLDER_VARIABLE, inner_queue):
                tell(
                    f"Process {left[0].pid} still uses the slots. Press Ctrl-C not to wait for it."
                )
            while orphans.marked(slots.FOLDER_VARIABLE, inner_queue):
                time.sleep(1)
            return status


def _wait(process: subprocess.Popen[bytes], queue: slots.SlotQueue) -> int:
    # The terminal sends Ctrl-C to the command as well, and it may well carry on.
    before = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        before[number] = signal.signal(number, lambda sent, _: process.send_signal(sent))
    while process.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_REFRESH_SECONDS)
        queue.keep_fresh()
    for number, handler in before.items():
        signal.signal(number, handler)
    return Exit(None, process.returncode).shell_status

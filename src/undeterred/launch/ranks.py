"""Run a command once for each slot. Every distributed launcher comes down to this."""

import argparse
import contextlib
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from undeterred.errors import StorageError, UndeterredError
from undeterred.journal.records import Ended, Outcome
from undeterred.journal.spec import SPEC_VARIABLE, AttemptSpec, Placement
from undeterred.launch import environment, exits
from undeterred.launch.entrypoint import LauncherArguments
from undeterred.launch.exits import Exit, StderrTail
from undeterred.launch.output import LineReader, tagged
from undeterred.link.base import open_link
from undeterred.system import gpus

_POLL_SECONDS = 0.02
# How long a rank that is known to be on its way out may take. Python is slow to unload PyTorch.
_EXIT_SECONDS = 5
_ONE_FOR_EACH_SLOT = ("auto", "cpu", "gpu")


def launch(argv: Sequence[str], variables: Mapping[str, str] | None = None) -> int:
    try:
        arguments = LauncherArguments.parse(argv)
    except UndeterredError as error:
        sys.exit(str(error))
    options = argparse.ArgumentParser(prog="launcher", allow_abbrev=False)
    options.add_argument("--nproc-per-node", "--nproc_per_node", type=_rank_count)
    known, unknown = options.parse_known_args(arguments.options)
    if unknown:
        print(f"WARNING: The launcher ignores {shlex.join(unknown)}.", file=sys.stderr)

    spec = AttemptSpec.load(path) if (path := os.environ.get(SPEC_VARIABLE)) else None
    command = arguments.command
    if arguments.trial_class:
        command = [sys.executable, "-m", "undeterred.launch.trial", arguments.trial_class]
    shared = {"PYTHONUNBUFFERED": "1", **os.environ, **(variables or {})}
    environments = environment.for_ranks(shared, _where(spec, known.nproc_per_node))
    failure, stderr_tail = run_tagged(command, environments, int(environments[0]["RANK"]))
    if failure is None:
        return 0
    print(failure, file=sys.stderr)
    if spec is not None:
        # A rank's own account, if it left one, is earlier and so takes the place of this.
        with contextlib.suppress(StorageError):
            open_link(spec).append(Ended(time.time(), Outcome.FAILED, stderr_tail.explain(failure)))
    return failure.shell_status


def _where(spec: AttemptSpec | None, each: int | None) -> Placement | int:
    if spec is None or spec.placement is None:
        return each or len(spec.slots if spec else gpus.visible()) or 1
    counts = [each or count or 1 for count in spec.placement.slot_counts]
    return msgspec.structs.replace(spec.placement, slot_counts=counts)


def run_tagged(
    command: Sequence[str],
    environments: Sequence[Mapping[str, str]],
    first_rank: int = 0,
) -> tuple[Exit | None, StderrTail]:
    """Run the ranks, tagging their lines. Return the failure that ended them, if one did."""
    processes = []
    pipes: dict[int, tuple[int, str]] = {}
    for rank, variables in enumerate(environments, first_rank):
        (stdout, to_stdout), (stderr, to_stderr) = os.pipe(), os.pipe()
        pipes |= {stdout: (rank, "stdout"), stderr: (rank, "stderr")}
        try:
            processes.append(
                subprocess.Popen(command, env=variables, stdout=to_stdout, stderr=to_stderr)
            )
        except OSError as error:
            sys.exit(f"Cannot run {command[0]}: {error.strerror}.")
        os.close(to_stdout)
        os.close(to_stderr)

    terminated = threading.Event()

    def forward(number: int, _: object) -> None:
        terminated.set()
        for process in processes:
            process.send_signal(number)

    signal.signal(signal.SIGTERM, forward)
    stderr_tail = StderrTail()

    def relay(source: tuple[int, str], lines: list[str]) -> None:
        rank, stream = source
        stderr_tail.keep(rank, stream, lines)
        text = "".join(tagged(rank, line) + "\n" for line in lines)
        print(text, end="", file=getattr(sys, stream), flush=True)

    reader = LineReader(pipes, relay)
    try:
        failures = _wait(dict(enumerate(processes, first_rank)), stderr_tail, terminated)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        reader.finish()
    return exits.cause(_causes(failures, stderr_tail) or failures), stderr_tail


def _wait(
    running: dict[int, subprocess.Popen[bytes]],
    stderr_tail: StderrTail,
    terminated: threading.Event,
) -> list[Exit]:
    """Return the failures, once all ranks have ended or the rest have had time to follow one.

    After SIGTERM the chief may still be saving when the others die, so its sender sets the limit.
    """
    failures: list[Exit] = []
    failed_at = math.inf
    while running:
        try:
            time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:  # A terminal has sent it to the ranks too.
            _wait_for_exit(running.values())
            return [Exit(None, -signal.SIGINT)]
        for rank, process in list(running.items()):
            if process.poll() is not None:
                del running[rank]
            if process.returncode:
                failures.append(Exit(rank, process.returncode))
                failed_at = min(failed_at, time.monotonic())
        timeout = exits.GRACE_SECONDS if _causes(failures, stderr_tail) else _EXIT_SECONDS
        if time.monotonic() > failed_at + timeout and not terminated.is_set():
            break
    return failures


def _causes(failures: Sequence[Exit], stderr_tail: StderrTail) -> list[Exit]:
    return [failure for failure in failures if not stderr_tail.blames_another(failure)]


def _wait_for_exit(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for process in processes:
            process.wait(deadline - time.monotonic())


def _rank_count(written: str) -> int | None:
    if written in _ONE_FOR_EACH_SLOT:
        return None
    if not written.isdecimal() or not int(written):
        raise argparse.ArgumentTypeError(f"must be at least 1, or auto, not {written!r}")
    return int(written)

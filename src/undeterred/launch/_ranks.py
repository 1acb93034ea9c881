"""Run a command once for each slot. Every distributed launcher comes down to this."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from undeterred.errors import StorageError, UndeterredError
from undeterred.launch import environment, exits
from undeterred.launch.entrypoint import LauncherArguments
from undeterred.launch.exits import Exit, LastWords
from undeterred.launch.output import LineReader, tagged
from undeterred.store.link import SPEC_VARIABLE, AttemptSpec, Link
from undeterred.store.records import Ended, Outcome

_POLL_SECONDS = 0.02


def launch(argv: Sequence[str], variables: Mapping[str, str] | None = None) -> int:
    try:
        arguments = LauncherArguments.parse(argv)
    except UndeterredError as error:
        sys.exit(str(error))
    options = argparse.ArgumentParser(prog="launcher", allow_abbrev=False)
    options.add_argument("--nproc-per-node", "--nproc_per_node", type=int)
    known, unknown = options.parse_known_args(arguments.options)
    if unknown:
        print(f"WARNING: The launcher ignores {shlex.join(unknown)}.", file=sys.stderr)

    spec = AttemptSpec.load(path) if (path := os.environ.get(SPEC_VARIABLE)) else None
    size = known.nproc_per_node or max(len(spec.slots) if spec else 1, 1)
    command = arguments.command
    if arguments.trial_class:
        command = [sys.executable, "-m", "undeterred.launch._trial", arguments.trial_class]
    failure, last_words = run_tagged(
        command, environment.for_ranks(size, {**os.environ, **(variables or {})})
    )
    if failure is None:
        return 0
    print(failure, file=sys.stderr)
    if spec is not None:
        # A rank's own account, if it left one, is earlier and so takes the place of this.
        with contextlib.suppress(StorageError):
            Link(spec).append(Ended(time.time(), Outcome.FAILED, last_words.explain(failure)))
    return failure.shell_status


def run_tagged(
    command: Sequence[str],
    environments: Sequence[Mapping[str, str]],
    first_rank: int = 0,
) -> tuple[Exit | None, LastWords]:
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

    def forward(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(number)

    signal.signal(signal.SIGTERM, forward)
    last_words = LastWords()

    def relay(source: tuple[int, str], lines: list[str]) -> None:
        rank, stream = source
        last_words.keep(rank, stream, lines)
        text = "".join(tagged(rank, line) + "\n" for line in lines)
        print(text, end="", file=getattr(sys, stream), flush=True)

    reader = LineReader(pipes, relay)
    try:
        failure = exits.cause(_wait(dict(enumerate(processes, first_rank))))
    finally:
        for process in processes:
            process.kill()
            process.wait()
        reader.finish()
    return failure, last_words


def _wait(running: dict[int, subprocess.Popen[bytes]]) -> list[Exit]:
    ended: list[Exit] = []
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for rank, process in list(running.items()):
            if (status := process.poll()) is not None:
                ended.append(Exit(rank, status))
                del running[rank]
                if status:
                    deadline = min(deadline, time.monotonic() + exits.GRACE_SECONDS)
    return ended

"""Start and watch the processes of trials on this machine."""

import contextlib
import itertools
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from undeterred.errors import UndeterredError
from undeterred.journal import notes, records
from undeterred.launch import exits, orphans
from undeterred.launch.exits import Exit
from undeterred.launch.output import LineReader
from undeterred.launch.protocol import Attempt, Channel, Exited, Kill, Start, Started, Terminate
from undeterred.system.processes import Process

# Takes the rank (None for a job of one process), the stream's name, and lines.
OutputHandler = Callable[[tuple[int | None, str], list[str]], None]


@dataclass(frozen=True)
class Launch:
    """One process for each environment, all running the same command."""

    argv: Sequence[str]
    cwd: Path
    environments: Sequence[Mapping[str, str]]
    # None where the one process is no rank, but a whole trial or its launcher.
    first_rank: int | None
    warm: bool
    attempt: Attempt
    on_output: OutputHandler
    on_started: Callable[[list[Process]], None]

    def rank(self, index: int) -> int | None:
        return None if self.first_rank is None else self.first_rank + index


@dataclass(eq=False)
class Job:
    """A running launch. `exits` holds the processes that ended by themselves, in order."""

    number: int
    launch: Launch
    scratch: Path
    reader: LineReader[tuple[int | None, str]]
    running: int
    processes: list[Process] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    kill_at: float | None = None
    was_killed: bool = False
    # Set if it has ended well.
    exit_record: records.Exited | None = None

    @property
    def notes_folder(self) -> Path:
        return _notes_in(self.scratch)


def _notes_in(scratch: Path) -> Path:
    """Return a job's notes folder, which is beside its TMPDIR, as a script may empty that."""
    return scratch.with_suffix(".notes")


def new_scratch() -> Path:
    """A private folder in which sockets can be made: their paths hold only about 100 bytes."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 45 else "/tmp"
    return Path(tempfile.mkdtemp(prefix="undeterred-", dir=parent))


class Spawner:
    """Runs jobs as children of one fork server. When a process fails, its job's others end too."""

    def __init__(self, environment: Mapping[str, str], preload: Sequence[str]) -> None:
        self.scratch = new_scratch()
        self._replies: list[Started | Exited] = []
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count(1)
        ours, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), str(self.scratch), *preload]
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "undeterred.launch.fork_server", *arguments],
                cwd=self.scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that Ctrl-C reaches the supervisor alone.
            )
        self._channel = Channel(ours)

    def start(self, launch: Launch) -> Job:
        number, size = next(self._numbers), len(launch.environments)
        scratch = self.scratch / str(number)
        scratch.mkdir(parents=True)
        _notes_in(scratch).mkdir()
        pipes: dict[int, tuple[int | None, str]] = {}
        for rank, variables in enumerate(launch.environments):
            (stdout, to_stdout), (stderr, to_stderr) = os.pipe(), os.pipe()
            tag = launch.rank(rank)
            pipes |= {stdout: (tag, "stdout"), stderr: (tag, "stderr")}
            environment = {"TMPDIR": str(scratch), **variables}
            environment[notes.FOLDER_VARIABLE] = str(_notes_in(scratch))
            command = [*launch.argv], str(launch.cwd), environment
            request = Start(number, rank, size, launch.attempt, *command, launch.warm)
            self._send(request, (to_stdout, to_stderr, stdout, stderr))
            os.close(to_stdout)
            os.close(to_stderr)
        self._jobs[number] = Job(number, launch, scratch, LineReader(pipes, launch.on_output), size)
        return self._jobs[number]

    def kill(self, job: Job) -> None:
        if job.running and not job.was_killed:
            job.was_killed = True
            self._send(Kill(job.number))

    def terminate(self, job: Job) -> None:
        if job.running:
            self._send(Terminate(job.number))

    def clean_up(self, job: Job) -> None:
        """Remove the folders of a job that has ended."""
        for folder in (job.scratch, job.notes_folder):
            shutil.rmtree(folder, ignore_errors=True)

    def wait(self, timeout: float, also: Sequence[int] = ()) -> list[Job]:
        """Return the jobs that have ended, once one has, `also` is readable, or time is up."""
        channel, timeout = self._channel.fileno(), 0 if self._replies else timeout
        while channel in select.select([channel, *also], [], [], timeout)[0]:
            self._replies.append(self._receive())
            timeout = 0
        replies, self._replies = self._replies, []
        ended = [job for job in map(self._take, replies) if job]
        for job in self._jobs.values():
            if job.kill_at is not None and time.monotonic() > job.kill_at:
                self.kill(job)
        return ended

    def close(self) -> None:
        """Kill whatever still runs."""
        self._channel.close()
        if not self._jobs:
            self._server.kill()  # It may still be importing.
        self._server.wait()
        for job in self._jobs.values():
            for process in filter(Process.runs_here, job.processes):
                orphans.kill_group(process.pid)
            job.reader.finish()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _take(self, message: Started | Exited) -> Job | None:
        job = self._jobs[message.job]
        size = len(job.launch.environments)
        if isinstance(message, Started):
            job.processes.append(message.process)
            if len(job.processes) == size:
                job.launch.on_started(job.processes)
            return None
        job.running -= 1
        if not (job.was_killed and message.status == -signal.SIGKILL):
            job.exits.append(Exit(job.launch.rank(message.rank), message.status))
        if message.status and job.kill_at is None:
            job.kill_at = time.monotonic() + exits.GRACE_SECONDS
        if job.running:
            return None
        del self._jobs[job.number]
        job.reader.finish()
        job.exit_record = message.record
        return job

    def _send(self, message: Start | Kill | Terminate, fds: tuple[int, ...] = ()) -> None:
        channel = [self._channel.fileno()]
        # The server stops reading while its replies go unread, so both would wait for ever.
        while select.select(channel, channel, [])[0]:
            self._replies.append(self._receive())
        with contextlib.suppress(ConnectionError):  # The next `wait` reports it.
            self._channel.send(message, fds)

    def _receive(self) -> Started | Exited:
        try:
            message: Started | Exited = self._channel.receive()[0]
        except (EOFError, ConnectionError):
            raise UndeterredError("The process that starts the trials has died.") from None
        return message

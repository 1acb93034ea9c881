"""What a job and a step have in common: agents that are reached by mail."""

import abc
import shlex
import shutil
import time
import uuid
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from undeterred.config import ExperimentConfig
from undeterred.errors import UndeterredError
from undeterred.orchestration.executors.slurm import mail
from undeterred.orchestration.executors.slurm.shape import Shape
from undeterred.orchestration.executors.slurm.task import Assignment
from undeterred.system.disk import writing_to

# How long released agents have to clear up after themselves, before Slurm ends them.
_PARTING_SECONDS = 3
_LAST_LINES = 10


@dataclass(frozen=True)
class Office:
    """What all of one supervisor's allocations use."""

    config: ExperimentConfig
    job_name: str
    # For scripts and logs, which are kept.
    records: Path
    # For mail, which is not.
    post: Path
    # Slurm's commands can take seconds, and the supervisor must not wait for them.
    errands: Executor

    @property
    def heartbeat(self) -> Path:
        return self.post / "heartbeat"

    @property
    def setup_file(self) -> Path:
        """The file of `slurm.setup`, which may hold a secret. A job's own script is kept."""
        return self.post / "setup.sh"

    @property
    def setup_lines(self) -> list[str]:
        return [f". {shlex.quote(str(self.setup_file))} || exit"] if self.config.slurm.setup else []


class MailedAllocation(abc.ABC):
    def __init__(self, office: Office, shape: Shape) -> None:
        self.nodes = shape.nodes
        self._office = office
        self._shape = shape
        self._folder = folder = office.post / uuid.uuid4().hex
        self._order_folders = [mail.orders_folder(folder, node) for node in range(shape.nodes)]
        with writing_to(folder):
            for box in (mail.reports_folder(folder), *self._order_folders):
                box.mkdir(parents=True)
        self._orders = [mail.Sender(box, "supervisor") for box in self._order_folders]
        self._reports = mail.Mailbox(mail.reports_folder(folder))
        self._heard: set[str] = set()
        self._failure: str | None = None

    @property
    @abc.abstractmethod
    def waiting_for(self) -> str: ...

    def send(self, node: int, message: bytes) -> None:
        self._orders[node].post(mail.Letter([message]))
        self._reports.hurry()

    def receive(self) -> list[tuple[int, bytes]]:
        if self._reports.pause:
            return []
        if self._failure:
            raise UndeterredError(f"Trials cannot run on a Slurm node. {self._failure}")
        ending = self._ending()  # Asked first, since last words may come in between.
        if (received := self._collect()) or self._failure or ending is None:
            return received
        raise ending

    def release(self) -> None:
        self._office.errands.submit(self._wind_up)

    @property
    def _has_started(self) -> bool:
        return len(self._heard - {mail.SCRIPT}) == self.nodes

    @abc.abstractmethod
    def _ending(self) -> Exception | None:
        """What to raise, if Slurm no longer runs it."""

    @abc.abstractmethod
    def _has_exited(self) -> bool: ...

    @abc.abstractmethod
    def _cancel(self) -> None: ...

    def _assignment(self, portions: dict[str, tuple[int, int]]) -> str:
        shape, places = self._shape, (str(self._folder), str(self._office.heartbeat))
        assignment = Assignment(*places, shape.slots_per_node, shape.on_gpus, portions)
        return msgspec.json.encode(assignment).decode()

    def _collect(self) -> list[tuple[int, bytes]]:
        received = []
        with writing_to(self._folder):
            letters = self._reports.collect()
        for sender, letter in letters:
            self._heard.add(sender)
            self._failure = self._failure or letter.failure
            received += [(int(sender), message) for message in letter.messages]
        return received

    def _wind_up(self) -> None:
        for box in self._order_folders:  # That is an agent's sign to go.
            shutil.rmtree(box, ignore_errors=True)
        deadline = time.monotonic() + _PARTING_SECONDS * self._has_started
        self._reports.hurry()
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(self._reports.pause)
            self._collect()
        if not self._has_exited():
            self._cancel()
        shutil.rmtree(self._folder, ignore_errors=True)


def could_not_start(subject: str, logs: list[Path]) -> UndeterredError:
    if not logs:
        return UndeterredError(
            f"{subject} ended before it could run a trial, and left no log. "
            "Is UNDETERRED_HOME on a disk that the nodes share?"
        )
    lines = [line for log in logs for line in _last_lines(log)]
    return UndeterredError(
        "\n".join([f"{subject} ended before it could run a trial. From {logs[0]}:", *lines])
    )


def _last_lines(log: Path) -> list[str]:
    lines = log.read_text(errors="replace").splitlines()
    return [line for line in lines if not line.startswith("submitit INFO")][-_LAST_LINES:]

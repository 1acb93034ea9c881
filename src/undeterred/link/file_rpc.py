"""The transport of a node that shares the store's folder, but must not open its catalog.

A trial publishes its request as a file, and a thread of its supervisor publishes the reply.
"""

import logging
import threading
import time
import uuid
from pathlib import Path
from typing import cast

import msgspec

from undeterred import errors
from undeterred.journal.files import Journal
from undeterred.journal.spec import AttemptSpec
from undeterred.link.direct import DirectTransport
from undeterred.link.requests import Reply, Request, any_request
from undeterred.link.watching import Watch, publish
from undeterred.system import packing
from undeterred.system.disk import writing_to
from undeterred.system.home import Home

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class _Question(msgspec.Struct, frozen=True):
    trial_id: int
    attempt: int
    request: bytes


class _Answer(msgspec.Struct, frozen=True):
    reply: bytes = b""
    # The name of a class in `undeterred.errors`, and its message.
    error: tuple[str, str] | None = None


class FileTransport:
    """Waits for a reply without a timeout: if the supervisor has gone, the job is ended."""

    def __init__(self, spec: AttemptSpec, journal: Journal) -> None:
        self._spec = spec
        self._home = Home(Path(spec.home))
        self._journal = journal

    def send(self, request: Request[Reply]) -> Reply:
        self._journal.sync()  # Until then, its last records may be on this host alone.
        name, spec = uuid.uuid4().hex, self._spec
        question = _Question(spec.trial_id, spec.number, packing.encode(request))
        publish(_questions_folder(self._home, spec.experiment_id) / name, packing.encode(question))
        path = _answer_path(self._home, question, name)
        watch = Watch(path.parent)
        while path.name not in watch.look():
            time.sleep(watch.pause)
        answer = packing.decode(path.read_bytes(), _Answer)
        path.unlink()
        if answer.error:
            error_class, message = answer.error
            raise getattr(errors, error_class, errors.StorageError)(message)
        return cast(Reply, packing.decode(answer.reply, request.reply_type()))


class FileRpcServer:
    """Answers an experiment's trials in a thread, on the one host that may open the catalog."""

    def __init__(self, home: Home, experiment_id: int) -> None:
        self._home = home
        self._folder = _questions_folder(home, experiment_id)
        with writing_to(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for unanswered in self._folder.iterdir():  # Left for an earlier supervisor.
                unanswered.unlink(missing_ok=True)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="undeterred-rpc", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        # It may be waiting for a decision from the very thread that is closing it.
        self._thread.join(timeout=1)

    def _serve(self) -> None:
        watch = Watch(self._folder)
        while not self._closed.wait(watch.pause):
            try:
                for name in watch.look():
                    self._answer(name)
                    watch.hurry()
            except (OSError, errors.StorageError) as error:
                logger.warning("A trial is kept waiting for an answer. %s", error)
                self._closed.wait(_RETRY_SECONDS)

    def _answer(self, name: str) -> None:
        question = packing.decode((self._folder / name).read_bytes(), _Question)
        try:
            spec_path = self._home.attempt_spec(question.trial_id, question.attempt)
            transport = DirectTransport(AttemptSpec.load(str(spec_path)))
            reply = transport.send(packing.decode(question.request, any_request()))
            answer = _Answer(packing.encode(reply))
        except Exception as error:
            answer = _Answer(error=(type(error).__name__, str(error)))
        path = _answer_path(self._home, question, name)
        if path.parent.exists():  # Unless the trial has been deleted.
            publish(path, packing.encode(answer))
        (self._folder / name).unlink()


def _questions_folder(home: Home, experiment_id: int) -> Path:
    """An experiment's trials share one folder, so that its supervisor has only one to watch."""
    return home.experiment(experiment_id) / "questions"


def _answer_path(home: Home, question: _Question, name: str) -> Path:
    return home.attempt(question.trial_id, question.attempt) / f"{name}.answer"

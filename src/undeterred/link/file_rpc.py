"""Answer the questions of an experiment's trials, on the one host that may open the catalog."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

from undeterred.errors import StorageError
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link, briefly_open
from undeterred.link.files.questions import Answer, Question, answer_path, questions_folder
from undeterred.link.watching import Watch, publish
from undeterred.system import packing
from undeterred.system.disk import writing_to
from undeterred.system.home import Home

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class FileRpcServer:
    """Each answer comes from the link that the trial would have had on this host."""

    def __init__(self, home: Home, experiment_id: int) -> None:
        self._home = home
        self._folder = questions_folder(home, experiment_id)
        self._subjects: dict[str, Callable[..., Any]] = {
            "verdict": Link.verdict,
            "checkpoint": Link.checkpoint,
            "delete_checkpoint": Link.delete_checkpoint,
            "experiment_best": Link.experiment_best,
            "best_without_repeats": Link.best_without_repeats,
            "automatic_splits": Link.automatic_splits,
            "last_steps": Link.last_steps,
            "step_counts": Link.step_counts,
            "trial": Link.trial,
            "remove_replaced_artifacts": self._refresh,
        }
        with writing_to(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for unanswered in self._folder.iterdir():  # Left for an earlier supervisor.
                unanswered.unlink(missing_ok=True)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="undeterred-desk", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        # It may be waiting for a verdict from the very thread that is closing it.
        self._thread.join(timeout=1)

    def _serve(self) -> None:
        watch = Watch(self._folder)
        while not self._closed.wait(watch.pause):
            try:
                for name in watch.look():
                    self._answer(name)
                    watch.hurry()
            except (OSError, StorageError) as error:
                logger.warning("A trial is kept waiting for an answer. %s", error)
                self._closed.wait(_RETRY_SECONDS)

    def _answer(self, name: str) -> None:
        question = packing.decode((self._folder / name).read_bytes(), Question)
        try:
            spec = AttemptSpec.load(
                str(self._home.attempt_spec(question.trial_id, question.attempt))
            )
            with contextlib.closing(Link(spec)) as link:
                value = self._subjects[question.subject](link, *question.arguments)
            answer = packing.encode(Answer(value))
        except Exception as error:
            answer = packing.encode(Answer(error=(type(error).__name__, str(error))))
        path = answer_path(self._home, question, name)
        if path.parent.exists():  # Unless the trial has been deleted.
            publish(path, answer)
        (self._folder / name).unlink()

    def _refresh(self, _: Link) -> None:
        with briefly_open(self._home) as store:
            store.refresh()

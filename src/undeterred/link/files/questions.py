"""What a trial asks its supervisor, and where the question and the answer are put."""

from pathlib import Path
from typing import Any

import msgspec

from undeterred.system.home import Home


class Question(msgspec.Struct, frozen=True):
    trial_id: int
    attempt: int
    subject: str
    arguments: list[Any]


class Answer(msgspec.Struct, frozen=True):
    value: Any = None
    # The name of a class in `undeterred.errors`, and its message.
    error: tuple[str, str] | None = None


def questions_folder(home: Home, experiment_id: int) -> Path:
    """One for all an experiment's trials, so that its supervisor has only one to watch."""
    return home.experiment(experiment_id) / "questions"


def answer_path(home: Home, question: Question, name: str) -> Path:
    return home.attempt(question.trial_id, question.attempt) / f"{name}.answer"

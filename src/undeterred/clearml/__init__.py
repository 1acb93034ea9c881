"""ClearML's names for the tracker, so that a script which only tracks changes one import."""

from undeterred.clearml._logger import Logger
from undeterred.clearml._options import TaskTypes
from undeterred.clearml._task import Task

__all__ = ["Logger", "Task", "TaskTypes"]

"""ClearML's names for the tracker, so that a script which only tracks changes one import."""

from undeterred.clearml._logger import Logger
from undeterred.clearml._task import Task
from undeterred.tracking.tasks.options import TaskTypes

__all__ = ["Logger", "Task", "TaskTypes"]

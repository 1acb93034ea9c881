"""The state behind a `Task`, and the rules for which task a script is in."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from undeterred.errors import UndeterredError
from undeterred.journal.spec import managed_spec
from undeterred.tracking import capture, endings, sequence, starting, trial_values
from undeterred.tracking.run import Run, recorder_of
from undeterred.tracking.tasks.messages import warn_unused
from undeterred.tracking.tasks.options import Options, listed_tags

_Task = TypeVar("_Task")


class TaskState:
    """A task's run, and how it was started. One without a run only reads."""

    _latest: ClassVar["TaskState | None"] = None

    def __init__(
        self, trial_id: int, project: str | None, name: str | None, run: Run | None = None
    ) -> None:
        self.project, self.name = project, name
        self.writes = run is not None
        self.options = Options()
        self.belongs_to_logger = False
        self.records_console = False
        # What the run is to end with, even if the script ends well.
        self.failure: BaseException | None = None
        self.captures = contextlib.ExitStack()
        self._trial_id = trial_id
        self._run = run
        self._pid = os.getpid()
        self._handle: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "captures": contextlib.ExitStack(), "records_console": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a spawned process, the task that it was handed is the current one."""
        vars(self).update(state)
        if self.writes and TaskState._latest is None and self._pid == os.getppid():
            TaskState._latest = self

    @classmethod
    def current(cls) -> "TaskState | None":
        return cls._latest if cls._latest and not cls._latest.run.closed else None

    @classmethod
    def join_or_start(cls, options: Options) -> "TaskState":
        """The open task, unless the script has left it behind for the one that `options` name."""
        origin, current = sequence.Origin(), cls.current()
        if current and (origin.is_in_a_job or not current.is_named_by(options)):
            sequence.end_left_behind(origin)
        current = cls.current()
        return current.join(options) if current else cls._start(options)

    @classmethod
    def for_logger(cls, options: Options) -> "TaskState":
        """The task that the script has started, unless another is named. Never another logger's."""
        current = cls.current()
        if current and not current.belongs_to_logger and current.is_named_by(options):
            return current.join(options)
        task = cls._start(options)
        task.belongs_to_logger = True
        return task

    @classmethod
    def stand_in(cls, options: Options) -> "TaskState":
        """A logger's task that records nothing, as on any rank but the first."""
        task = cls(0, options.project_name, options.task_name, Run(0, None))
        task.options, task.belongs_to_logger = options, True
        cls._latest = cls.current() or task
        return task

    @classmethod
    def _start(cls, options: Options) -> "TaskState":
        arguments = options.for_init()
        with contextlib.ExitStack() as stack:
            if options.auto_connect_arg_parser:  # Before capture, which then sees what is used.
                stack.enter_context(overriding_arguments())
            run = starting.init(**arguments)
            recorder = recorder_of(run)
            task = cls._latest = cls(recorder.known_id, run.project, run.name, run)
            task.captures = stack.pop_all()
        task.options = options
        if recorder.on_close is not None:
            recorder.on_close = functools.partial(task.end, recorder.on_close)
        is_managed = recorder.link is not None and recorder.link.spec.managed
        task.records_console = arguments["capture"]["console"] or is_managed
        return task

    @property
    def id(self) -> str:
        """The trial's id, which a run that began without its server learns later."""
        return str(self._trial_id if self._run is None else self._run.id)

    @property
    def run(self) -> Run:
        if self._run is None:
            raise UndeterredError(
                f"A task from get_task only reads. Use Task.init(continue_last_task={self.id!r})."
            )
        return self._run

    def handle(self, make: Callable[["TaskState"], _Task]) -> _Task:
        """The one `Task` that the script gets for this state, which `make` makes the first time."""
        task: _Task = self._handle or make(self)
        self._handle = task
        return task

    def is_named_by(self, options: Options) -> bool:
        """Whether `options` give no other project or name than this task's."""
        return {"project_name", "task_name"}.isdisjoint(options.changes_to(self.options))

    def join(self, options: Options) -> "TaskState":
        """Take the tags of a later call that gets this task, and warn of its other options."""
        changes = dict.fromkeys(options.changes_to(self.options), True)
        if changes.pop("tags", False):
            self.run.add_tags(listed_tags(options.tags))
        warn_unused(f"task {self.id} is open already", changes)
        return self

    def fail_at_end(self, error: BaseException) -> None:
        """Stay open, but end as failed or stopped even if the script ends well."""
        # Only its text is kept: its frames may hold a model that has filled the GPU.
        text = endings.ending(error).error
        self.failure = UndeterredError(text) if text else KeyboardInterrupt()

    def end(
        self, end_run: Callable[[BaseException | None], None], error: BaseException | None
    ) -> None:
        """End with the run, whether the task closes it, the script does, or the process exits."""
        self.captures.close()
        end_run(error if isinstance(error, Exception) else self.failure or error)


def overriding_arguments() -> contextlib.AbstractContextManager[None]:
    """Have parsers give a managed trial's values, as in a task that ClearML's optimizer starts."""
    if (spec := managed_spec()) is None:
        return contextlib.nullcontext()
    return capture.after_parsing(functools.partial(trial_values.of(spec).connect, is_kept=True))

"""The half of a task that writes, through a run."""

import argparse
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.clearml import _stored
from undeterred.clearml._logger import Logger
from undeterred.errors import UndeterredError
from undeterred.journal import records
from undeterred.system.masking import Masker, remember, secrets_in
from undeterred.tracking import Run, callers, capture
from undeterred.tracking.run import recorder_of
from undeterred.tracking.tasks.messages import NeedsServer, NoEffect, warn_unused
from undeterred.tracking.tasks.options import Options, Switch, TaskTypes, listed_tags, trial_id
from undeterred.tracking.tasks.parameters import nested, section, watched
from undeterred.tracking.tasks.state import TaskState, overriding_arguments

_NO_AGENT = "no agent runs the task again"
_NO_SERVER = "there is no server"


class Task(_stored.StoredTask):
    """ClearML's calls on a run. Get one from `init`, or one that only reads from `get_task`."""

    TaskTypes = TaskTypes

    def __init__(self, state: TaskState) -> None:
        super().__init__(state.project, state.name)
        self._state = state

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        if "_state" not in saved:  # Checkpoints exist whose tasks hold their runs themselves.
            self._state = TaskState(saved["_trial_id"], self._project, self.name, saved["_run"])

    @property
    def id(self) -> str:
        """The trial's id, as a string."""
        return self._state.id

    @classmethod
    def init(
        cls,
        project_name: str | None = None,
        task_name: str | None = None,
        task_type: str = TaskTypes.training,
        tags: Sequence[str] | str | None = None,
        reuse_last_task_id: bool | str = True,
        continue_last_task: bool | str | int = False,
        output_uri: str | bool | None = None,
        auto_connect_arg_parser: Switch = True,
        auto_connect_frameworks: Switch = True,
        auto_resource_monitoring: Switch = True,
        auto_connect_streams: Switch = True,
        deferred_init: bool = False,
    ) -> "Task":
        """Start a run, or continue one. Until it ends, later calls give the same task.

        Args:
            project_name: The project, which is created as needed.
            task_name: The experiment's name, by default the script's.
            task_type: One of `TaskTypes`.
            tags: A list of tags, or text with spaces between them.
            reuse_last_task_id: An id continues that trial. `True` starts a new one.
            continue_last_task: An id, or `True` for the trial of this project and name that is the
                same job. Iterations are stored as given, with no offset.
            output_uri: A folder or a bucket's URL for artifacts, in place of the store.
            auto_connect_arg_parser: Whether to capture argparse's arguments, or a dict by name.
            auto_connect_frameworks: Whether to capture TensorBoard and `torch.save`, or a dict with
                the keys `tensorboard`, `pytorch` and `detect_repository`.
            auto_resource_monitoring: Whether to record the machine's use.
            auto_connect_streams: Whether to record stdout and stderr.
            deferred_init: Has no effect.
        """
        warn_unused("there is no server to wait for", {"deferred_init": deferred_init})
        options = Options(
            project_name,
            task_name,
            task_type,
            tags,
            reuse_last_task_id,
            continue_last_task,
            output_uri,
            auto_connect_arg_parser,
            auto_connect_frameworks,
            auto_resource_monitoring,
            auto_connect_streams,
        )
        return TaskState.join_or_start(options).handle(cls)

    @classmethod
    def current_task(cls) -> "Task | None":
        """The task that is open in this process, if there is one."""
        state = TaskState.current()
        return state.handle(cls) if state else None

    @classmethod
    def get_task(
        cls,
        task_id: str | int | None = None,
        project_name: str | None = None,
        task_name: str | None = None,
        tags: Sequence[str] | None = None,
        allow_archived: bool = True,
        task_filter: Mapping[str, Any] | None = None,
    ) -> "Task | None":
        """Find a task, or return None. It only reads, unless it is the current one.

        Args:
            task_id: The trial's id. Without it, the newest task that matches the rest is found.
            project_name: The project's exact name.
            task_name: The task's exact name.
            tags: Tags that it must all have.
            allow_archived: Whether an archived task counts.
            task_filter: Refused. Use `client.find_trials`.
        """
        from undeterred import client

        if task_filter:
            raise UndeterredError("task_filter is a ClearML server's. Use client.find_trials.")
        if task_id is not None:
            search = {"project_name": project_name, "task_name": task_name, "tags": tags}
            warn_unused("task_id was given", search)
            trial = client.get_trial(trial_id(task_id))
        elif not (project_name or task_name or tags):
            raise ValueError("Give task_id, or any of project_name, task_name and tags.")
        elif found := _stored.latest(project_name, task_name, listed_tags(tags), allow_archived):
            trial = found
        else:
            return None
        if (current := cls.current_task()) and current.id == str(trial.id):
            return current
        experiment = trial.get_experiment()
        return cls(TaskState(trial.id, _stored.project_of(experiment), experiment.name))

    @staticmethod
    def running_locally() -> bool:
        """Always true, as no agent runs a task."""
        return True

    @property
    def run(self) -> Run:
        """The task's `Run`. A task that only reads has none, and raises."""
        return self._state.run

    @property
    def logger(self) -> Logger:
        """The same as `get_logger()`."""
        return Logger(self._state)

    def get_logger(self) -> Logger:
        """A `Logger` that reports to this task."""
        return self.logger

    def get_last_iteration(self) -> int:
        return (self.run.last_step or 0) if self._state.writes else super().get_last_iteration()

    def add_tags(self, tags: Sequence[str] | str) -> None:
        """Add `tags`: a list, or text with spaces between them."""
        self.run.add_tags(listed_tags(tags))

    def connect(
        self, mutable: Any, name: str | None = None, ignore_remote_overrides: bool = False
    ) -> Any:
        """Record hyperparameters, and return the object. For a dict, a copy that records writes.

        Args:
            mutable: A dict, a parser or another settings object. In a managed trial the trial's
                values are written into it first, or for a parser into what it parses.
            name: The section, by default `General`.
            ignore_remote_overrides: Whether to keep a managed trial's values out of it.
        """
        recorder, key = recorder_of(self.run), section(name)
        if isinstance(mutable, argparse.ArgumentParser):
            warn_unused(
                "parsed arguments go in Args", {"A parser's name": name not in (None, "Args")}
            )
            if not ignore_remote_overrides:
                self._state.captures.enter_context(overriding_arguments())
            arguments = capture.Switches(arguments={"*": True})
            self._state.captures.enter_context(capture.start(recorder, arguments))
            return mutable
        if ignore_remote_overrides:
            recorder.log_hparams(mutable, key)
        else:
            is_kept = bool(recorder.trial_values) and callers.will_use_result()
            recorder.connect(mutable, key, is_kept=is_kept)
        if isinstance(mutable, dict):
            record = functools.partial(recorder.record_hparams, section=key)
            return watched(mutable, record)
        return mutable

    def connect_configuration(
        self,
        configuration: Any,
        name: str | None = None,
        description: str | None = None,
        ignore_remote_overrides: bool = False,
    ) -> Any:
        """Keep a configuration as the artifact `configuration/<name>`, and return it.

        Args:
            configuration: A dict, a list or a file. For a dict, a copy that records writes comes
                back.
            name: By default `General`.
            description: Text for the artifact's metadata.
            ignore_remote_overrides: Has no effect.
        """
        record = functools.partial(
            self.run.log_artifact,
            f"configuration/{name or 'General'}",
            metadata={"description": description} if description else None,
        )
        remember(secrets_in(configuration) if isinstance(configuration, dict | list) else ())
        if isinstance(configuration, dict):
            recorder_of(self.run).compare_hparams(configuration)
            record(configuration)
            return watched(configuration, record)
        if not isinstance(configuration, str | os.PathLike):
            record(configuration)
        elif (path := Path(configuration)).is_file():
            masked = Masker().text(path.read_bytes().decode(errors="surrogateescape"))
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, path.name)
                copy.write_bytes(masked.encode(errors="surrogateescape"))
                record(copy)
        else:
            record(path)
        return configuration

    def connect_label_enumeration(
        self, enumeration: dict[str, int], ignore_remote_overrides: bool = False
    ) -> Any:
        """Keep `enumeration` as the configuration `labels`. `ignore_remote_overrides` is unused."""
        return self.connect_configuration(enumeration, "labels")

    def set_comment(self, comment: str) -> None:
        """Keep `comment` in the trial's metadata."""
        self.run.set_metadata({"comment": comment})

    def set_progress(self, progress: float) -> None:
        """Report the task's `progress`, from 0 to 100."""
        if not 0 <= progress <= 100:
            raise ValueError(f"progress is a percentage, unlike {progress}.")
        recorder_of(self.run).store(records.Progress(float(progress) / 100))

    def set_parameters(self, *parameters: Mapping[str, Any], **more: Any) -> None:
        """Set `parameters` and `more`, by names such as `Data/size`, and keep the others."""
        for given in (*parameters, more):
            self.run.log_hparams(nested(given))

    update_parameters = set_parameters_as_dict = set_parameters

    def set_parameter(
        self, name: str, value: Any, description: str | None = None, value_type: Any = None
    ) -> None:
        """Set the parameter `name` to `value`. `description` and `value_type` have no effect."""
        notes = {"description": description, "value_type": value_type}
        warn_unused("a parameter is only its value, with that value's type", notes)
        self.set_parameters({name: value})

    def set_user_properties(self, *properties: Mapping[str, Any], **more: Any) -> bool:
        """Set the keys of `properties` and `more` in the trial's metadata."""
        for given in (*properties, more):
            self.run.set_metadata(given)
        return True

    def upload_artifact(
        self,
        name: str,
        artifact_object: Any,
        metadata: Mapping[str, Any] | None = None,
        delete_after_upload: bool = False,
        auto_pickle: bool | None = None,
        preview: Any = None,
        wait_on_upload: bool = False,
        extension_name: str | None = None,
        serialization_function: Any = None,
        retries: int = 0,
        sort_keys: bool | None = None,
    ) -> bool:
        """Store an artifact, and return once it is stored. Nothing is pickled.

        `auto_pickle`, `preview`, `wait_on_upload`, `extension_name`, `retries` and `sort_keys` have
        no effect, and `serialization_function` is refused.

        Args:
            name: The name to find it by.
            artifact_object: A file, folder, glob, dict, DataFrame, array or image.
            metadata: Values to keep with it.
            delete_after_upload: Whether to delete the files once they are stored.
        """
        if serialization_function is not None:
            raise UndeterredError("serialization_function is not supported. Upload a saved file.")
        unused = {
            "auto_pickle": auto_pickle,
            "preview": preview is not None,
            "extension_name": extension_name,
            "retries": retries,
            "sort_keys": sort_keys,
        }
        warn_unused("each type is stored in one way, at once, and never as a pickle", unused)
        self.run.log_artifact(name, artifact_object, metadata, delete_after_upload)
        return True

    def flush(self, wait_for_uploads: bool = False) -> bool:
        """Wait until all is written, whatever `wait_for_uploads` says."""
        self.run.flush()
        return True

    def close(self) -> None:
        """End the task's run."""
        if self._state.writes:
            self.run.close()

    def mark_completed(
        self, ignore_errors: bool = True, status_message: str | None = None, force: bool = False
    ) -> None:
        """Close the task as completed, and keep `status_message` in its metadata.

        The process goes on. `ignore_errors` and `force` have no effect.
        """
        self._state.failure = None
        self._mark(None, status_message, ignore_errors)

    def mark_failed(
        self,
        ignore_errors: bool = True,
        status_reason: str | None = None,
        status_message: str | None = None,
        force: bool = False,
    ) -> None:
        """Close the task as failed, with `status_reason` and `status_message` as its error.

        The process goes on. `ignore_errors` and `force` have no effect.
        """
        reason = ": ".join(filter(None, (status_reason, status_message)))
        error = UndeterredError(reason or "The task was marked as failed.")
        self._mark(error, status_message, ignore_errors)

    def mark_stopped(self, force: bool = False, status_message: str | None = None) -> None:
        """Close the task as stopped, and keep `status_message`. `force` has no effect."""
        self._mark(KeyboardInterrupt(), status_message)

    clone = NeedsServer()
    create = NeedsServer()
    create_function_task = NeedsServer()
    delete = NeedsServer()
    dequeue = NeedsServer()
    enqueue = NeedsServer()
    execute_remotely = NeedsServer()
    import_offline_session = NeedsServer()
    launch_multi_node = NeedsServer()
    publish = NeedsServer()
    reset = NeedsServer()

    add_requirements = NoEffect(_NO_AGENT)
    force_requirements_env_freeze = NoEffect(_NO_AGENT)
    ignore_requirements = NoEffect(_NO_AGENT)
    set_base_docker = NoEffect(_NO_AGENT)
    set_packages = NoEffect(_NO_AGENT)
    set_repo = NoEffect(_NO_AGENT)
    set_credentials = NoEffect(_NO_SERVER)
    set_offline = NoEffect(_NO_SERVER)
    set_initial_iteration = NoEffect("steps are stored as given")
    set_random_seed = NoEffect("tracking never seeds a generator")

    def _hparams(self) -> dict[str, Any]:
        if self._state.writes and (values := recorder_of(self.run).trial_values):
            values.note_read()
        return super()._hparams()

    def _mark(
        self, error: BaseException | None, message: str | None, ignore_errors: bool = True
    ) -> None:
        """End the run with this outcome. That is always possible, so `force` is never needed."""
        warn_unused("a failure to track only warns", {"ignore_errors=False": not ignore_errors})
        if self.run.closed:
            warn_unused(f"task {self.id} is closed", {"Marking its state": True})
        if message:
            self.run.set_metadata({"status_message": message})
        self.run.close(error)

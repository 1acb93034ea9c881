"""Run attempts, or this machine's ranks of them. Every executor comes down to this."""

import functools
from collections.abc import Sequence
from pathlib import Path

from undeterred.journal import notes
from undeterred.journal.records import Scalars
from undeterred.launch.protocol import Attempt
from undeterred.launch.spawner import Job, Launch, Spawner
from undeterred.orchestration.executors import messages
from undeterred.orchestration.executors.base import Listener
from undeterred.orchestration.host.launch_config import LaunchConfig
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.system.processes import Process
from undeterred.tracking.capture import resources
from undeterred.tracking.capture.resources import profiled_flag

# A shorter attempt is not measured, so that a search of many quick trials pays nothing.
_UNMEASURED_SECONDS = 9


class Node:
    """Runs one experiment's attempts on this machine, all forked from one server."""

    def __init__(self, config: LaunchConfig, also_preloaded: Sequence[str] = ()) -> None:
        self._config = config
        preload = (*config.preload, *also_preloaded) if config.is_warm else ()
        self._spawner = Spawner(config.environment, preload)
        self.scratch = self._spawner.scratch
        self._attempts: dict[Job, NodeAttempt] = {}

    def start(self, command: messages.Start, listener: Listener) -> "NodeAttempt":
        self._config.use(command.secrets)
        attempt = NodeAttempt(self._spawner, self._config, command, listener)
        self._attempts[attempt.job] = attempt
        return attempt

    def wait(self, timeout: float, also: Sequence[int]) -> None:
        ended = self._spawner.wait(timeout, also)
        for attempt in self._attempts.values():
            attempt.emit_if_prepared()
            attempt.emit_new_notes()
        for job in ended:
            self._attempts.pop(job).finish()

    def close(self) -> None:
        self._spawner.close()
        for attempt in self._attempts.values():
            attempt.clean_up()


class NodeAttempt:
    """The processes of an attempt that run on this machine."""

    def __init__(
        self,
        spawner: Spawner,
        config: LaunchConfig,
        command: messages.Start,
        listener: Listener,
    ) -> None:
        self._spawner = spawner
        self._config = config
        self._order = command
        self._spec = spec = command.spec
        self._emit = listener
        self._is_prepared = False
        self._emitted_notes: set[str] = set()
        self._monitor: resources.Monitor | None = None
        launch = Launch(
            argv=config.argv(spec),
            cwd=config.folders.prepare(spec),
            environments=config.environments(spec, command.trial_uuid),
            first_rank=spec.first_rank if config.starts_each_rank(spec) else None,
            warm=config.is_warm,
            attempt=Attempt(
                spec.uuid,
                node=spec.placement.node if spec.placement else 0,
                nodes=len(spec.placement.addresses) if spec.placement else 1,
                journals=None if spec.server else Home(Path(spec.home)).journals,
                prepared_flag=spec.prepared_flag if config.layer else None,
            ),
            on_output=self._on_output,
            on_started=self._on_started,
        )
        self.job = spawner.start(launch)
        self.emit_if_prepared()

    def preempt(self) -> None:
        with writing_to(self._spec.folder):
            self._spec.preemption_flag.touch()

    def terminate(self) -> None:
        self._spawner.terminate(self.job)

    def kill(self) -> None:
        self._spawner.kill(self.job)

    def emit_if_prepared(self) -> None:
        if not self._is_prepared and (not self._config.layer or self._spec.prepared_flag.exists()):
            self._is_prepared = True
            self._emit(messages.Prepared(self._config.packages))

    def emit_new_notes(self) -> None:
        if new := notes.read(self.job.notes_folder, known=self._emitted_notes):
            self._emitted_notes.update(new)
            self._emit(messages.Noted(new))

    def clean_up(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()
        self._config.folders.clean_up(self._spec)

    def finish(self) -> None:
        self.clean_up()
        self._emitted_notes.clear()  # The trial may have rewritten them.
        self.emit_new_notes()
        self._spawner.clean_up(self.job)
        self._emit(messages.Finished(self.job.exits))

    def _on_started(self, processes: list[Process]) -> None:
        spec = self._spec
        self._emit(messages.Started(processes, self._config.machine_facts(spec)))
        if spec.first_rank == 0:
            pids = [process.pid for process in processes]
            self._monitor = resources.Monitor(
                self._emit_resource_use,
                functools.partial(resources.Meter, pids, spec.gpu_uuids, spec.home),
                resources.SECONDS_BETWEEN_REPORTS,
                first_step=self._order.age_seconds,
                delay=_UNMEASURED_SECONDS,
                first_interval=1,
            )

    def _emit_resource_use(self, use: Scalars) -> None:
        if not profiled_flag(self._spec).exists():
            self._emit(messages.Measured(use))

    def _on_output(self, source: tuple[int | None, str], lines: list[str]) -> None:
        masker, placement = self._config.masker, self._spec.placement
        masker.add(notes.secrets(self.job.notes_folder))
        masker.add([placement.secret] if placement else [])
        self._emit(messages.Printed(*source, masker.lines(lines)))

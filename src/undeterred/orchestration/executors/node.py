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
    """For one experiment, whose trials are all forked from one server."""

    def __init__(self, recipe: LaunchConfig, also_preloaded: Sequence[str] = ()) -> None:
        self._recipe = recipe
        preload = (*recipe.preload, *also_preloaded) if recipe.is_warm else ()
        self._spawner = Spawner(recipe.environment, preload)
        self.scratch = self._spawner.scratch
        self._parts: dict[Job, Part] = {}

    def start(self, order: messages.Start, listener: Listener) -> "Part":
        self._recipe.use(order.secrets)
        part = Part(self._spawner, self._recipe, order, listener)
        self._parts[part.job] = part
        return part

    def wait(self, timeout: float, also: Sequence[int]) -> None:
        ended = self._spawner.wait(timeout, also)
        for part in self._parts.values():
            part.tell_if_prepared()
            part.tell_new_notes()
        for job in ended:
            self._parts.pop(job).finish()

    def close(self) -> None:
        self._spawner.close()
        for part in self._parts.values():
            part.clear_up()


class Part:
    """The processes of an attempt that run on this machine."""

    def __init__(
        self, spawner: Spawner, recipe: LaunchConfig, order: messages.Start, listener: Listener
    ) -> None:
        self._spawner = spawner
        self._recipe = recipe
        self._order = order
        self._spec = spec = order.spec
        self._tell = listener
        self._is_prepared = False
        self._told_notes: set[str] = set()
        self._monitor: resources.Monitor | None = None
        launch = Launch(
            argv=recipe.argv(spec),
            cwd=recipe.folders.prepare(spec),
            environments=recipe.environments(spec, order.trial_uuid),
            first_rank=spec.first_rank if recipe.starts_each_rank(spec) else None,
            warm=recipe.is_warm,
            attempt=Attempt(
                spec.uuid,
                node=spec.placement.node if spec.placement else 0,
                nodes=len(spec.placement.addresses) if spec.placement else 1,
                journals=None if spec.server else Home(Path(spec.home)).journals,
                prepared_flag=spec.prepared_flag if recipe.layer else None,
            ),
            on_output=self._take_output,
            on_started=self._note_start,
        )
        self.job = spawner.start(launch)
        self.tell_if_prepared()

    def preempt(self) -> None:
        with writing_to(self._spec.folder):
            self._spec.preemption_flag.touch()

    def terminate(self) -> None:
        self._spawner.terminate(self.job)

    def kill(self) -> None:
        self._spawner.kill(self.job)

    def tell_if_prepared(self) -> None:
        if not self._is_prepared and (not self._recipe.layer or self._spec.prepared_flag.exists()):
            self._is_prepared = True
            self._tell(messages.Prepared(self._recipe.packages))

    def tell_new_notes(self) -> None:
        if new := notes.read(self.job.notes_folder, known=self._told_notes):
            self._told_notes.update(new)
            self._tell(messages.Noted(new))

    def clear_up(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()
        self._recipe.folders.put_away(self._spec)

    def finish(self) -> None:
        self.clear_up()
        self._told_notes.clear()  # The trial may have rewritten them.
        self.tell_new_notes()
        self._spawner.clear_up(self.job)
        self._tell(messages.Finished(self.job.exits))

    def _note_start(self, processes: list[Process]) -> None:
        spec = self._spec
        self._tell(messages.Started(processes, self._recipe.machine_facts(spec)))
        if spec.first_rank == 0:
            pids = [process.pid for process in processes]
            self._monitor = resources.Monitor(
                self._tell_resource_use,
                functools.partial(resources.Meter, pids, spec.gpu_uuids, spec.home),
                resources.SECONDS_BETWEEN_REPORTS,
                first_step=self._order.age_seconds,
                delay=_UNMEASURED_SECONDS,
                first_interval=1,
            )

    def _tell_resource_use(self, use: Scalars) -> None:
        if not profiled_flag(self._spec).exists():
            self._tell(messages.Measured(use))

    def _take_output(self, source: tuple[int | None, str], lines: list[str]) -> None:
        masker, placement = self._recipe.masker, self._spec.placement
        masker.add(notes.secrets(self.job.notes_folder))
        masker.add([placement.secret] if placement else [])
        self._tell(messages.Printed(*source, masker.lines(lines)))

"""The executor for the supervisor's own machine, whose slots it shares with other experiments."""

import contextlib
from collections.abc import Sequence

import msgspec

from undeterred.catalog.rows import AttemptRow
from undeterred.config import ExperimentConfig
from undeterred.errors import UndeterredError
from undeterred.orchestration.executors.base import Listener
from undeterred.orchestration.executors.messages import Start
from undeterred.orchestration.executors.node import Node, NodeAttempt
from undeterred.orchestration.executors.provider import ResourceRequest
from undeterred.orchestration.host.launch_config import LaunchConfig
from undeterred.orchestration.host.machine import Machine
from undeterred.orchestration.host.slots import SlotQueue


class LocalExecutor:
    waiting_for = None

    def __init__(self, request: ResourceRequest, concurrent_trials: int) -> None:
        self._machine = machine = Machine.detect()
        self._capacity = request.experiment.slots
        terms = machine.terms(request.config, self._capacity)
        if terms.slots_per_trial > terms.most:
            raise UndeterredError(
                f"A trial needs {terms.slots_per_trial} slots, but only {terms.most} can be had."
            )
        self.threads = machine.threads(terms, concurrent_trials)
        self.on_gpus = bool(machine.gpus and terms.slots_per_trial)
        launch_config = LaunchConfig(
            request.home, request.experiment, request.secrets, bool(machine.gpus), self.threads
        )
        self.queue = SlotQueue(f"experiment {request.experiment.id}", terms)
        self.node = Node(launch_config)
        self.scratch = self.node.scratch

    @property
    def held_by(self) -> Sequence[str]:
        return self.queue.waiting_for

    def follow(self, config: ExperimentConfig) -> None:
        self.queue.set_terms(self._machine.terms(config, self._capacity))

    def reserve(self, wanted: int) -> "_Slots | None":
        if not wanted:
            self.queue.stop_waiting()
            return None
        held = self.queue.try_to_take()
        return None if held is None else _Slots(self, held)

    def wait(self, timeout: float, also: Sequence[int]) -> None:
        self.queue.keep_fresh()
        self.node.wait(timeout, also)

    def close(self) -> None:
        with contextlib.closing(self.queue):  # The slots go back once nothing runs on them.
            self.node.close()


class _Slots:
    _attempt: NodeAttempt

    def __init__(self, executor: LocalExecutor, held: Sequence[str]) -> None:
        self._executor = executor
        self._held = held
        self.slots = len(held)
        self.on_gpus = executor.on_gpus
        self.threads = executor.threads

    def start(self, command: Start, attempt: AttemptRow, listener: Listener) -> None:
        if self.on_gpus:
            command = command.with_spec(
                msgspec.structs.replace(command.spec, gpu_uuids=[*self._held])
            )
        self._attempt = self._executor.node.start(command, listener)

    def preempt(self) -> None:
        self._attempt.preempt()

    def terminate(self) -> None:
        self._attempt.terminate()

    def kill(self) -> None:
        self._attempt.kill()

    def release(self) -> None:
        self._executor.queue.release(self._held)

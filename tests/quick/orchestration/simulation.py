"""Run the real supervisor and store in this process, against a fake executor and a fake clock.

A trial's program is a generator function that takes a `FakeAttempt`. It runs up to its next
`yield` each time the supervisor waits, and what it returns is its exit status.
"""

import shutil
import signal
import time

from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.journal import records
from undeterred.launch.exits import Exit
from undeterred.launch.spawner import new_scratch
from undeterred.link.base import open_link
from undeterred.orchestration.executors import messages
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise
from undeterred.service.submitting import submit

MOST_TICKS = 300


class FakeAttempt:
    """A reservation. `told` holds the time at which each of the supervisor's commands came."""

    slots, on_gpus, threads = 1, False, 1

    def __init__(self, executor):
        self._executor = executor
        self.told = {}

    def start(self, command, attempt, listener):
        self.spec, self.emit = command.spec, listener
        self.trial, self.number = self.spec.trial_id, self.spec.number
        self.spec.save()
        self._link = open_link(self.spec)
        self._steps = self._executor.program(self)
        self._executor.attempts.append(self)
        self._executor.running.append(self)
        if self._executor.is_prepared:
            self.emit(messages.Prepared({}))

    def preempt(self):
        self.told["preempt"] = self._executor.now

    def terminate(self):
        self.told["terminate"] = self._executor.now

    def kill(self):
        self.told["kill"] = self._executor.now

    def release(self):
        self._executor.reserved.remove(self)

    def step(self):
        if "kill" in self.told:
            return self._finish(messages.Finished())
        try:
            next(self._steps)
        except StopIteration as stop:
            if isinstance(stop.value, messages.Finished):
                return self._finish(stop.value)
            self._finish(messages.Finished([Exit(None, stop.value or 0)]))

    def _finish(self, finished):
        self._link.close()
        self._executor.running.remove(self)
        self.emit(finished)

    def report(self, step, group=records.VALIDATION, **metrics):
        self._link.append(records.Report(group, step, time.time(), metrics))

    def checkpoint(self, step):
        folder = self._link.begin_checkpoint()
        self._link.commit_checkpoint(folder, step, time.time(), {"steps_completed": step})

    def record_end(self, outcome, error=None):
        self._link.append(records.Ended(time.time(), outcome, error))

    def print(self, line):
        self.emit(messages.Printed(None, "stderr", [line]))

    def until(self, command):
        while command not in self.told:
            yield

    def checkpoint_when_preempted(self, step):
        yield from self.until("preempt")
        self.checkpoint(step)
        self.record_end(records.Outcome.PREEMPTED)


class FakeExecutor:
    """Each `wait` moves the clock on by `tick` seconds, and every running program by one step."""

    held_by, waiting_for = (), None

    def __init__(self, program, slots, tick, is_prepared):
        self.program, self.is_prepared = program, is_prepared
        self._slots, self._tick = slots, tick
        self.scratch = new_scratch()
        self.now = 0
        self.reserved, self.running, self.attempts = [], [], []

    def follow(self, config):
        pass

    def reserve(self, wanted):
        if wanted and len(self.reserved) < self._slots:
            self.reserved.append(FakeAttempt(self))
            return self.reserved[-1]
        return None

    def wait(self, timeout, also):
        self.now += self._tick
        assert self.now < MOST_TICKS * self._tick, "The supervisor never finished."
        for attempt in [*self.running]:
            attempt.step()

    def close(self):
        shutil.rmtree(self.scratch)


class Simulation(Observer):
    """One experiment. `attempts` holds those of the latest `run`, in the order they started."""

    def __init__(self, project):
        self.project = project
        self.store = Store()
        self.notices = []

    def submit(self, script="", **settings):
        """`script` is never run, but the supervisor reads it to see whether it asks to stop."""
        self.project.write("train.py", script)
        config = self.project.config(**{"entrypoint": "python3 train.py", **settings})
        submit(self.store.home, Draft.read(config), self.project.folder)

    def run(self, program, *, slots=1, tick=1, is_prepared=True):
        executor = FakeExecutor(program, slots, tick, is_prepared)
        self.attempts = executor.attempts
        state = supervise(
            self.store, 1, self, open_executor=lambda *_: executor, clock=lambda: executor.now
        )
        assert not executor.reserved
        return state

    def notice(self, text):
        self.notices.append(text)

    def request(self, request):
        Supervision(self.store, 1).request(request)

    def press_ctrl_c(self):
        signal.raise_signal(signal.SIGINT)

    @property
    def experiment(self):
        return self.store.catalog.experiment(1)

    @property
    def trial(self):
        return self.store.catalog.trial(1)

    def states(self):
        return [trial.state for trial in self.store.catalog.trials(1)]

    def outcomes(self, trial_id=1):
        return [attempt.outcome for attempt in self.store.attempts.of_trial(trial_id)]

    def log(self, trial_id=1):
        return "\n".join(row.text for row in self.store.results.logs(trial_id))

"""The executor for a cluster: it holds as many allocations as its trials can use, and no more."""

import contextlib
import math
import select
import shutil
import time
from collections.abc import Sequence

import msgspec

from undeterred.catalog.rows import AttemptRow
from undeterred.catalog.runs import tokens
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig
from undeterred.errors import UndeterredError
from undeterred.launch.spawner import new_scratch
from undeterred.orchestration.executors.endpoint import Endpoint
from undeterred.orchestration.executors.messages import Start
from undeterred.orchestration.executors.node_group import NodeGroup
from undeterred.orchestration.executors.provider import Provider, ResourceRequest
from undeterred.storage.buckets import keys

_POLL_SECONDS = 0.02
_MOST_FRUITLESS_ROUNDS = 10


class ClusterExecutor:
    held_by = ()

    def __init__(self, store: Store, demand: ResourceRequest, provider: type[Provider]) -> None:
        self._store = store
        self._capacity = demand.experiment.slots
        self._teams: list[NodeGroup] = []
        self._fruitless_rounds = 0
        self._round_began = -math.inf
        self.follow(demand.config)
        with contextlib.ExitStack() as stack:
            self.scratch = new_scratch()
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self._provider = stack.enter_context(contextlib.closing(provider(demand)))
            self._endpoint: Endpoint | None = None
            if not self._provider.shares_disk:
                endpoint = Endpoint(store.home, self._provider.address)
                self._endpoint = stack.enter_context(contextlib.closing(endpoint))
            self._opened = stack.pop_all()

    @property
    def waiting_for(self) -> str | None:
        pending = (team for team in self._teams if not team.has_been_granted)
        return next((team.allocation.waiting_for for team in pending), None)

    def follow(self, config: ExperimentConfig) -> None:
        resources = config.resources
        slots = min(self._capacity or math.inf, resources.max_slots or math.inf)
        if resources.slots_per_trial > slots:
            raise UndeterredError(
                f"A trial needs {resources.slots_per_trial} slots, but only {slots} can be had."
            )
        self._most_teams = (
            slots / resources.slots_per_trial if resources.slots_per_trial else math.inf
        )

    def reserve(self, wanted: int) -> NodeGroup | None:
        for team in [t for t in self._teams if t.is_spent and not t.is_reserved]:
            self._release(team)
            if not team.has_been_granted:
                self._note_fruitless(team)
        # Those that have come furthest are kept: a warm one first, and then the longest in line.
        spare = sorted(
            (team for team in self._teams if not team.is_reserved),
            key=lambda team: (not team.is_ready, not team.has_been_granted),
        )
        busy = len(self._teams) - len(spare)
        needed = max(min(wanted, int(min(self._most_teams, self._provider.capacity())) - busy), 0)
        for team in spare[needed:]:
            self._release(team)
        if len(spare) < needed:  # One at a time, as a scheduler may be slow to answer.
            self._teams.append(NodeGroup(self._provider.allocate(), self._equipped))
        if needed and spare and spare[0].is_ready:
            self._fruitless_rounds = 0
            return spare[0].reserve()
        return None

    def wait(self, timeout: float, also: Sequence[int]) -> None:
        if self._endpoint is not None:
            self._endpoint.require_running()
        deadline = time.monotonic() + timeout
        while not sum(team.listen() for team in self._teams) and time.monotonic() < deadline:
            if select.select(also, [], [], _POLL_SECONDS)[0]:
                return

    def close(self) -> None:
        with self._opened:
            for team in self._teams:
                self._opened.callback(team.allocation.release)

    def _release(self, team: NodeGroup) -> None:
        self._teams.remove(team)
        team.allocation.release()

    def _note_fruitless(self, team: NodeGroup) -> None:
        """Requests that wait side by side fail as one. Beside a running trial they do no harm."""
        if team.requested < self._round_began or any(other.is_reserved for other in self._teams):
            return
        self._fruitless_rounds += 1
        self._round_began = time.monotonic()
        if self._fruitless_rounds > _MOST_FRUITLESS_ROUNDS:
            raise UndeterredError(
                "The cluster keeps taking machines back before a trial can start on them. "
                + (team.loss or "Is the time limit too short?")
            )

    def _equipped(self, order: Start, attempt: AttemptRow) -> Start:
        if self._endpoint is None:
            return order
        variables = keys.environment(self._store.home, [order.spec.storage])
        order = msgspec.structs.replace(order, variables=variables)
        token = tokens.issue(self._store, attempt)
        return order.about(
            msgspec.structs.replace(order.spec, server=self._endpoint.url, token=token)
        )

"""The executor for a cluster: it holds as many allocations as its trials can use, and no more."""

import contextlib
import functools
import logging
import math
import select
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

import msgspec

from undeterred.catalog.rows import AttemptRow
from undeterred.catalog.runs import tokens
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig, load_site
from undeterred.errors import UndeterredError
from undeterred.launch import environment
from undeterred.launch.spawner import new_scratch
from undeterred.orchestration.executors.messages import Start
from undeterred.orchestration.executors.node_group import NodeGroup
from undeterred.orchestration.executors.provider import Provider, ResourceRequest
from undeterred.storage.buckets import keys
from undeterred.system.home import Home

_POLL_SECONDS = 0.02
_MAX_FAILED_ROUNDS = 10
logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 5


class ClusterExecutor:
    held_by = ()

    def __init__(self, store: Store, request: ResourceRequest, provider: type[Provider]) -> None:
        self._store = store
        self._capacity = request.experiment.slots
        self._groups: list[NodeGroup] = []
        self._failed_rounds = 0
        self._round_began = -math.inf
        self.follow(request.config)
        with contextlib.ExitStack() as stack:
            self.scratch = new_scratch()
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self._provider = stack.enter_context(contextlib.closing(provider(request)))
            self._endpoint: Endpoint | None = None
            if not self._provider.shares_disk:
                endpoint = Endpoint(store.home, self._provider.address)
                self._endpoint = stack.enter_context(contextlib.closing(endpoint))
            self._opened = stack.pop_all()

    @property
    def waiting_for(self) -> str | None:
        pending = (group for group in self._groups if not group.has_been_granted)
        return next((group.allocation.waiting_for for group in pending), None)

    def follow(self, config: ExperimentConfig) -> None:
        resources = config.resources
        slots = min(self._capacity or math.inf, resources.max_slots or math.inf)
        if resources.slots_per_trial > slots:
            raise UndeterredError(
                f"A trial needs {resources.slots_per_trial} slots, but only {slots} can be had."
            )
        self._max_groups = (
            slots / resources.slots_per_trial if resources.slots_per_trial else math.inf
        )

    def reserve(self, wanted: int) -> NodeGroup | None:
        for group in [t for t in self._groups if t.is_retired and not t.is_reserved]:
            self._release(group)
            if not group.has_been_granted:
                self._count_failed_round(group)
        # Those that have come furthest are kept: a warm one first, and then the longest in line.
        spare = sorted(
            (group for group in self._groups if not group.is_reserved),
            key=lambda group: (not group.is_ready, not group.has_been_granted),
        )
        busy = len(self._groups) - len(spare)
        needed = max(min(wanted, int(min(self._max_groups, self._provider.capacity())) - busy), 0)
        for group in spare[needed:]:
            self._release(group)
        if len(spare) < needed:  # One at a time, as a scheduler may be slow to answer.
            self._groups.append(NodeGroup(self._provider.allocate(), self._add_credentials))
        if needed and spare and spare[0].is_ready:
            self._failed_rounds = 0
            return spare[0].reserve()
        return None

    def wait(self, timeout: float, also: Sequence[int]) -> None:
        if self._endpoint is not None:
            self._endpoint.require_running()
        deadline = time.monotonic() + timeout
        while not sum(group.poll() for group in self._groups) and time.monotonic() < deadline:
            if select.select(also, [], [], _POLL_SECONDS)[0]:
                return

    def close(self) -> None:
        with self._opened:
            for group in self._groups:
                self._opened.callback(group.allocation.release)

    def _release(self, group: NodeGroup) -> None:
        self._groups.remove(group)
        group.allocation.release()

    def _count_failed_round(self, group: NodeGroup) -> None:
        """Count allocations lost before they were granted, and raise after too many rounds.

        Requests that waited side by side count as one. None counts while a trial is running.
        """
        if group.requested < self._round_began or any(other.is_reserved for other in self._groups):
            return
        self._failed_rounds += 1
        self._round_began = time.monotonic()
        if self._failed_rounds > _MAX_FAILED_ROUNDS:
            raise UndeterredError(
                "The cluster keeps taking machines back before a trial can start on them. "
                + (group.loss or "Is the time limit too short?")
            )

    def _add_credentials(self, command: Start, attempt: AttemptRow) -> Start:
        if self._endpoint is None:
            return command
        variables = keys.environment(self._store.home, [command.spec.storage])
        command = msgspec.structs.replace(command, variables=variables)
        token = tokens.issue(self._store, attempt)
        return command.with_spec(
            msgspec.structs.replace(command.spec, server=self._endpoint.url, token=token)
        )


class Endpoint:
    """The server that trials report to from nodes that do not see the store's disk.

    It is the site's `server_url`, or else a server of our own that lasts as long as this process.
    """

    def __init__(self, home: Home, address: str) -> None:
        self._configured = load_site().server_url
        self._process: subprocess.Popen[str] | None = None
        if self._configured is None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "undeterred.server.endpoint", address],
                cwd=home.root,
                env=environment.for_own_process(home),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Trials still report after Ctrl-C.
            )

    @functools.cached_property
    def url(self) -> str:
        """The server's URL. It is read late, so that the server starts while the nodes do."""
        if self._process is None:
            assert self._configured is not None
            _warn_if_silent(self._configured)
            return self._configured
        assert self._process.stdout is not None
        if url := self._process.stdout.readline().strip():
            return url
        raise UndeterredError("The server that trials report to could not start.")

    def require_running(self) -> None:
        if self._process is not None and self._process.poll() is not None:
            raise UndeterredError("The server that trials report to has died.")

    def close(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()  # All that it has answered for is in the store.


def _warn_if_silent(url: str) -> None:
    """Warn, and no more: the server may be restarting, or known by this name only to the nodes."""
    parts = urlsplit(url)
    try:
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), _ANSWER_SECONDS).close()
    except (OSError, ValueError):
        logger.warning(
            "Nothing answers at the site's server_url, %s. Trials wait for it. "
            "Is `undeterred serve` running?",
            url,
        )

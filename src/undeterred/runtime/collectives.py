"""A group of processes, each connected to the first, that exchange Python objects."""

import contextlib
import logging
import os
import pickle
import socket
import struct
import time
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException, RankLost

logger = logging.getLogger("undeterred.core")

_CONNECT_TIMEOUT_SECONDS = 1800
_HANDSHAKE_SECONDS = 30

# A Unix socket in a private folder, or a TCP address with the secret that guards it.
Address = Path | tuple[str, int, bytes]


class ObjectCollectives:
    """Gathers and broadcasts objects. Every member must make the same calls in the same order."""

    def __init__(self, rank: int, size: int, address: Address | None) -> None:
        self._is_chief = rank == 0
        self._peers: list[Connection] = []
        if size > 1:
            assert address is not None
            self._peers = _accept(address, size) if self._is_chief else [_join(address, rank, size)]
            # No member goes on while the chief still listens, or one that formed a second group at
            # this address could reach the old listener.
            self.broadcast(None)

    def gather(self, value: Any) -> list[Any] | None:
        if self._is_chief:
            return [value, *self._receive("gather")]
        self._send("gather", value)
        return None

    def broadcast(self, value: Any) -> Any:
        if not self._is_chief:
            return self._receive("broadcast")[0]
        self._send("broadcast", value)
        return value

    def close(self) -> None:
        for peer in self._peers:
            peer.close()

    def _send(self, operation: str, value: Any) -> None:
        # Connection.send would pass tensors through shared memory, which dies with the sender.
        message = pickle.dumps((operation, value)) if self._peers else b""
        with _raising_rank_lost():
            for peer in self._peers:
                peer.send_bytes(message)

    def _receive(self, operation: str) -> list[Any]:
        with _raising_rank_lost():
            messages = [peer.recv_bytes() for peer in self._peers]
        values = []
        for sent, value in map(pickle.loads, messages):
            if sent != operation:
                raise RuntimeError(f"This rank called {operation} while another called {sent}.")
            values.append(value)
        return values


@contextlib.contextmanager
def _raising_rank_lost() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RankLost("Another rank exited while this one was waiting for it.") from None


def _accept(address: Address, size: int) -> list[Connection]:
    peers: dict[int, Connection] = {}
    with _listening(address, size) as listener, contextlib.ExitStack() as on_failure:
        while len(peers) < size - 1:
            try:
                stream = listener.accept()[0]
            except TimeoutError:
                raise RankLost(f"Only {len(peers) + 1} of {size} ranks started.") from None
            try:
                peer = _authenticated(stream, address, is_chief=True)
                rank, its_size = peer.recv()
            except (AuthenticationError, EOFError, OSError):
                logger.warning("A connection was turned away: it is not from one of the ranks.")
                continue
            on_failure.enter_context(peer)
            if rank in peers or its_size != size:
                raise InvalidExperimentException(
                    f"A process joined as rank {rank} of {its_size}, where the chief of {size} "
                    f"ranks already has {[0, *sorted(peers)]}. Give each rank its own number, and "
                    "each job on a machine its own port_offset."
                )
            peers[rank] = peer
        on_failure.pop_all()
    return [peers[rank] for rank in sorted(peers)]


@contextlib.contextmanager
def _listening(address: Address, size: int) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        if isinstance(address, Path):
            address.unlink(missing_ok=True)
            listener = socket.create_server(str(address), family=socket.AF_UNIX, backlog=size)
            stack.callback(address.unlink, missing_ok=True)
        else:
            listener = socket.create_server(address[:2], backlog=size)
        listener.settimeout(_CONNECT_TIMEOUT_SECONDS)
        yield stack.enter_context(listener)


def _join(address: Address, rank: int, size: int) -> Connection:
    deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
    while True:
        stream = socket.socket(socket.AF_UNIX if isinstance(address, Path) else socket.AF_INET)
        try:
            stream.connect(str(address) if isinstance(address, Path) else address[:2])
            break
        except (FileNotFoundError, ConnectionRefusedError):
            stream.close()
            if time.monotonic() > deadline:
                raise RankLost("The chief did not start.") from None
            time.sleep(0.01)
    try:
        with _raising_rank_lost():
            chief = _authenticated(stream, address, is_chief=False)
            chief.send((rank, size))
    except AuthenticationError:
        raise InvalidExperimentException(
            "The chief holds another secret. Give every rank the same UNDETERRED_RANK_SECRET."
        ) from None
    return chief


def _authenticated(stream: socket.socket, address: Address, *, is_chief: bool) -> Connection:
    """A connection. Over TCP each side first proves the secret, since unpickling runs code."""
    with stream:
        stream.setblocking(True)
        connection = Connection(os.dup(stream.fileno()))
        if isinstance(address, Path):
            return connection
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Or one caller that says nothing would keep every rank out.
        _limit_reads(stream, _HANDSHAKE_SECONDS if is_chief else 0)
        steps = [deliver_challenge, answer_challenge]
        for step in steps if is_chief else reversed(steps):
            step(connection, address[2])
        _limit_reads(stream, 0)
        return connection


def _limit_reads(stream: socket.socket, seconds: int) -> None:
    """Set a read timeout, or with 0 none. A `Connection` would bypass `settimeout`."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

"""A group of processes, each connected to the first, that exchange Python objects."""

import contextlib
import pickle
import socket
import time
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException, RankLost

_MEETING_SECONDS = 1800

# A Unix socket in a private folder, or a TCP address with the secret that guards it.
Address = Path | tuple[str, int, bytes]


class Star:
    """Every member must make the same calls in the same order."""

    def __init__(self, rank: int, size: int, address: Address | None) -> None:
        self._is_hub = rank == 0
        self._peers: list[Connection] = []
        if size > 1:
            assert address is not None
            self._peers = _accept(address, size) if self._is_hub else [_join(address, rank)]

    def gather(self, value: Any) -> list[Any] | None:
        if self._is_hub:
            return [value, *self._receive("gather")]
        self._send("gather", value)
        return None

    def broadcast(self, value: Any) -> Any:
        if not self._is_hub:
            return self._receive("broadcast")[0]
        self._send("broadcast", value)
        return value

    def close(self) -> None:
        for peer in self._peers:
            peer.close()

    def _send(self, operation: str, value: Any) -> None:
        # Connection.send would pass tensors through shared memory, which dies with the sender.
        message = pickle.dumps((operation, value)) if self._peers else b""
        with _noticing_loss():
            for peer in self._peers:
                peer.send_bytes(message)

    def _receive(self, operation: str) -> list[Any]:
        with _noticing_loss():
            messages = [peer.recv_bytes() for peer in self._peers]
        values = []
        for sent, value in map(pickle.loads, messages):
            if sent != operation:
                raise RuntimeError(f"This rank called {operation} while another called {sent}.")
            values.append(value)
        return values


@contextlib.contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RankLost("Another rank exited while this one was waiting for it.") from None


def _accept(address: Address, size: int) -> list[Connection]:
    if isinstance(address, Path):
        address.unlink(missing_ok=True)
        listener = socket.create_server(str(address), family=socket.AF_UNIX, backlog=size)
    else:
        listener = socket.create_server(address[:2], backlog=size)
    listener.settimeout(_MEETING_SECONDS)
    peers: dict[int, Connection] = {}
    with listener:
        while len(peers) < size - 1:
            try:
                stream = listener.accept()[0]
            except TimeoutError:
                raise RankLost(f"Only {len(peers) + 1} of {size} ranks started.") from None
            with contextlib.suppress(AuthenticationError, EOFError, OSError):
                peer = _authenticated(stream, address, is_hub=True)
                peers[int(peer.recv_bytes())] = peer
    if isinstance(address, Path):
        address.unlink()
    return [peers[rank] for rank in sorted(peers)]


def _join(address: Address, rank: int) -> Connection:
    deadline = time.monotonic() + _MEETING_SECONDS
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
        hub = _authenticated(stream, address, is_hub=False)
    except AuthenticationError:
        raise InvalidExperimentException(
            "The chief holds another secret. Give every rank the same UNDETERRED_RANK_SECRET."
        ) from None
    hub.send_bytes(str(rank).encode())
    return hub


def _authenticated(stream: socket.socket, address: Address, *, is_hub: bool) -> Connection:
    """Unpickling runs code, so over TCP each side first proves that it knows the secret."""
    stream.setblocking(True)
    if isinstance(address, Path):
        return Connection(stream.detach())
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection = Connection(stream.detach())
    steps = [deliver_challenge, answer_challenge]
    for step in steps if is_hub else reversed(steps):
        step(connection, address[2])
    return connection

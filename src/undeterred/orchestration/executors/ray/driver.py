"""The Ray driver of one supervisor, which it hears from through the descriptor that it is given."""

import contextlib
import os
import queue
import signal
import threading
import time
from multiprocessing.connection import Connection

from undeterred.errors import UndeterredError
from undeterred.orchestration.executors.ray.joining import joined
from undeterred.orchestration.executors.ray.messages import Join, Joined, News, Order

_LEAVING_SECONDS = 20


def main(descriptor: str) -> None:
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    join: Join = connection.recv()
    orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, orders), daemon=True).start()

    def tell(news: Joined | News | UndeterredError) -> None:
        with contextlib.suppress(ConnectionError):
            connection.send(news)

    try:
        with joined(join.cluster) as earlier_variables:
            from undeterred.orchestration.executors.ray.groups import serve

            serve(join, earlier_variables, orders.get, tell)
    except UndeterredError as error:
        tell(error)


def _listen(connection: Connection, orders: "queue.SimpleQueue[Order | None]") -> None:
    """In a thread, so that the supervisor can always send, and its end is seen while Ray blocks."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            orders.put(connection.recv())
    orders.put(None)
    time.sleep(_LEAVING_SECONDS)
    os.killpg(0, signal.SIGKILL)

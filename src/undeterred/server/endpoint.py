"""A server for nothing but trials on other nodes, which lasts as long as whoever starts it.

`python -m undeterred.server.endpoint HOST` prints its URL, and exits once its input is closed.
"""

import os
import signal
import sys
import threading

from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.server import listening
from undeterred.server.address import Address
from undeterred.server.api import delivery
from undeterred.server.gate import guarded_app


def main(host: str) -> None:
    for name in ("UNDETERRED_URL", "UNDETERRED_TOKEN"):
        os.environ.pop(name, None)
    address = Address(host)
    with listening.listener(host, 0) as listener:
        server = listening.server(
            guarded_app(Store(), address, [delivery.routes], for_people=False)
        )

        def stop_with_input() -> None:
            while os.read(sys.stdin.fileno(), 4096):
                pass
            server.should_exit = True

        # Ctrl-C reaches the whole group, and trials that are pausing still have to report. Outside
        # the main thread, uvicorn leaves signals alone.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        serving = threading.Thread(target=server.run, args=[[listener]])
        threading.Thread(target=stop_with_input, daemon=True).start()
        print(address.url(listener.getsockname()[1]), flush=True)
        serving.start()
        serving.join()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except UndeterredError as error:
        sys.exit(str(error))

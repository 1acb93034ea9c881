"""The threads that we start inside a user's script."""

import contextlib
import threading
from collections.abc import Callable


class Background(threading.Thread):
    """A daemon thread that ends quietly even if gevent has patched `threading` meanwhile."""

    def __init__(self, job: str, work: Callable[[], object]) -> None:
        super().__init__(target=work, name=f"undeterred-{job}", daemon=True)

    def _delete(self) -> None:
        with contextlib.suppress(KeyError):  # The patch has given the thread another id.
            super()._delete()  # type: ignore[misc]

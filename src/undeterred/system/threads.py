"""The threads that we start inside a user's script, which may patch `threading` at any time."""

import contextlib
import threading
from collections.abc import Callable


class Background:
    """A daemon thread. It is no subclass, since gevent replaces `threading.Thread` itself."""

    def __init__(self, job: str, work: Callable[[], object]) -> None:
        thread = threading.Thread(target=work, name=f"undeterred-{job}", daemon=True)
        self.start, self.join, self.is_alive = thread.start, thread.join, thread.is_alive
        # A patch that comes while it runs gives it another id, which it fails to find as it ends.
        delete = thread._delete  # type: ignore[attr-defined]  # noqa: SLF001

        def delete_if_found() -> None:
            vars(thread).pop("_delete")  # Which leaves no cycle.
            with contextlib.suppress(KeyError):
                delete()

        vars(thread)["_delete"] = delete_if_found

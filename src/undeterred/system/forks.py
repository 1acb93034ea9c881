"""Make a fork wait while a thread of ours holds something that the child could never release."""

# Hooks run last first, so `logging` must register its own before ours. Otherwise a fork would
# hold logging's lock while it waits for a thread that needs that lock.
import logging  # noqa: F401
import os
import threading

# Hold it around an SQLite connection, or around an import, which locks its module.
held_off = threading.RLock()
os.register_at_fork(
    before=held_off.acquire, after_in_parent=held_off.release, after_in_child=held_off.release
)

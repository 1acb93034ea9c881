"""Name the user that this process runs as."""

import contextvars
import getpass
import os

# Set by a server to whoever made the request that it is carrying out.
caller: contextvars.ContextVar[str] = contextvars.ContextVar("caller")


def user_name() -> str:
    """A container started with `--user 1234` has only the number."""
    try:
        return caller.get(None) or getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())

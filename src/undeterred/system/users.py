"""Name the user that this process runs as."""

import contextvars
import getpass
import os

# Set by a server to whoever made the request that it is carrying out.
caller: contextvars.ContextVar[str] = contextvars.ContextVar("caller")


def user_name() -> str:
    """Return the caller's name, or only a number in a container started with `--user 1234`."""
    try:
        return caller.get(None) or getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())

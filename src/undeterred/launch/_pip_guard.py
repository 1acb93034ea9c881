"""Run as a layer's interpreter starts, so that it sees `pip` and `python -m pip` alike."""

import os
import sys


def guard(already_installed: str) -> None:
    """Make installing do nothing while the variable of that name is set."""
    started_as = sys.orig_argv[1:]
    is_pip = started_as[:2] == ["-m", "pip"] or any(
        word.rpartition("/")[2].rstrip("0123456789.") == "pip" for word in started_as[:1]
    )
    if not is_pip or not {"install", "uninstall"} & set(started_as):
        return
    if os.environ.get(already_installed):
        os._exit(0)
    # In a container `--user` was harmless. Here it would mean the user's own packages.
    sys.argv[:] = [word for word in sys.argv if word != "--user"]

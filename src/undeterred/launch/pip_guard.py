"""Skip repeated pip installs. A layer's .pth file runs this, for `pip` and `python -m pip`."""

import os
import sys

_UNGUARDED = "UNDETERRED_PIP_UNGUARDED"
# With these, pip writes somewhere other than the layer.
_ELSEWHERE = ("-t", "--target", "--prefix", "--root")


def guard(already_installed: str) -> None:
    """Remember each install that succeeds, and skip those while the named variable is set."""
    program, *arguments = sys.orig_argv[1:] or [""]
    if program == "-m" and arguments[:1] == ["pip"]:
        arguments = arguments[1:]
    elif program.rpartition("/")[2].rstrip("0123456789.") != "pip":
        return
    is_install = not {"install", "uninstall"}.isdisjoint(arguments)
    goes_elsewhere = any(word.partition("=")[0] in _ELSEWHERE for word in arguments)
    if is_install and not goes_elsewhere and _UNGUARDED not in os.environ:
        # In a container `--user` was harmless. Here it would mean the user's own packages.
        arguments = [word for word in arguments if word != "--user"]
        os._exit(_install(arguments, skip_if_done=already_installed in os.environ))


def _install(arguments: list[str], *, skip_if_done: bool) -> int:
    import hashlib
    import subprocess
    from pathlib import Path

    command = repr([word.replace(str(Path.cwd()), ".") for word in arguments])
    done = Path(sys.prefix, f"done-{hashlib.sha256(command.encode()).hexdigest()[:16]}")
    if skip_if_done and done.exists():
        return 0
    variables = {**os.environ, _UNGUARDED: "1"}
    status = subprocess.call([sys.executable, "-m", "pip", *arguments], env=variables)
    if status == 0:
        done.touch()
    return status

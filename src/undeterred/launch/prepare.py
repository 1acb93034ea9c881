"""Build a layer if need be, source the startup hook, and become the trial's command.

python -m undeterred.launch.prepare LAYER BASE_PYTHON PREPARED_FLAG COMMAND...
"""

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from undeterred.launch.layer import ALREADY_INSTALLED, STARTUP_HOOK, Interpreter, Layer

# The hook shares this shell, so that its exports and limits carry over to the command.
_SCRIPT = f"""
set -e
_undeterred=("$@")
set --
if [ -e {STARTUP_HOOK} ]; then source ./{STARTUP_HOOK}; fi
unset {ALREADY_INSTALLED}
: >| "${{_undeterred[0]}}"
: >| "${{_undeterred[1]}}"
exec "${{_undeterred[@]:2}}"
"""


def main(argv: list[str]) -> NoReturn:
    folder, base, prepared_flag, *command = argv
    layer = Layer(Path(folder), Interpreter.find(base, Path()))
    if _acquire_build_lock(layer):
        try:
            layer.create()
        except subprocess.CalledProcessError:
            sys.exit(f"Cannot make an environment on top of {base}.")
    else:
        layer.write_pth()
        os.environ[ALREADY_INSTALLED] = "1"
    flags = (str(layer.ready_flag), prepared_flag)
    os.execvp("bash", ["bash", "-c", _SCRIPT, STARTUP_HOOK, *flags, *command])


def _acquire_build_lock(layer: Layer) -> bool:
    """Wait until the layer is ready, or until nobody else is building it.

    The lock passes to the hook and ends with it if it fails. It is never released otherwise, which
    does not matter once the layer is ready.
    """
    layer.folder.parent.mkdir(parents=True, exist_ok=True)
    lock = os.open(f"{layer.folder}.lock", os.O_RDWR | os.O_CREAT, 0o666)
    while not layer.ready_flag.exists():
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.set_inheritable(lock, True)
            return not layer.ready_flag.exists()
        time.sleep(0.1)
    return False


if __name__ == "__main__":
    main(sys.argv[1:])

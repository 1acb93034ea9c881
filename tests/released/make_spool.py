"""Make spool.tgz: what two scripts of commit efebe41 left for a server that had gone.

PYTHONPATH=<a checkout of efebe41>/src python make_spool.py spool
"""

import shutil
import signal
import socket
import tarfile
from pathlib import Path

from make import SITECUSTOMIZE, WORK, anonymous, start, write

FINISHED = """
from undeterred import core

with core.init() as context:
    for step in (1, 2):
        context.train.report_validation_metrics(step, {"loss": 1 / step})
        with context.checkpoint.store_path({"steps_completed": step}) as (path, _):
            (path / "weights").write_text(f"weights {step}")
    context.run.log_artifact("vocab", {"a": 1})
"""
KILLED = """
import os, undeterred

capture = {"git": False, "command": False, "packages": False, "resources": False}
run = undeterred.init(name="killed", hparams={"lr": 0.5}, capture=capture)
for step in range(3):
    run.log({"loss": 0.5**step}, step=step)
print("last words")
os.kill(os.getpid(), 9)
"""


def main():
    WORK.mkdir()
    write("site/sitecustomize.py", SITECUSTOMIZE)
    with socket.socket() as deaf:  # Bound and not listening, so it refuses every connection.
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert start(write("finished.py", FINISHED), UNDETERRED_URL=url).wait() == 0
        assert start(write("killed.py", KILLED), UNDETERRED_URL=url).wait() == -signal.SIGKILL

    (spool,) = (WORK / "store/servers").iterdir()
    with tarfile.open(Path(__file__).with_name("spool.tgz"), "x:gz") as tar:
        tar.add(spool, "spool", filter=anonymous)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()

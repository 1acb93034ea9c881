"""Several processes ask to continue one run at the same instant."""

import subprocess
import sys

SCRIPT = """
import multiprocessing

import undeterred
from undeterred.errors import UndeterredError


def contend():
    together.wait()
    try:
        run = undeterred.init(name="shared", resume=True, capture=False)
    except UndeterredError as error:
        answers.put("refused" if "still running" in str(error) else str(error))
        together.wait()
    else:
        answers.put(f"trial {run.id}")
        together.wait()
        run.close()


undeterred.init(name="shared", capture=False).close()
forking = multiprocessing.get_context("fork")
together, answers = forking.Barrier(3, timeout=60), forking.SimpleQueue()
for _ in range(3):
    forking.Process(target=contend).start()
print(*sorted(answers.get() for _ in range(3)), sep=", ")
"""


def test_exactly_one_is_let_in():
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout == "refused, refused, trial 1\n"

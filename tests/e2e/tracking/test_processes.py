"""What becomes of a run when its process ends, forks or has company."""

import subprocess
import sys
import textwrap

import pytest

from undeterred import client

OPEN = "run = undeterred.init(capture={'git': False, 'packages': False})\nrun.log({'x': 1.0})\n"
WITH = "with undeterred.init(capture={'git': False, 'packages': False}) as run:\n"
WITH += "    run.log({'x': 1.0})\n    "


def start(code):
    program = "import os, signal, sys, undeterred\n" + textwrap.dedent(code)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", program], text=True, **pipes)


def succeed(code):
    process = start(code)
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return output


IN_MAIN = "def main():\n" + textwrap.indent(OPEN, "    ") + "    return STATUS\nsys.exit(main())"
HANDLED = """
assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)) is signal.SIG_DFL
signal.raise_signal(signal.SIGTERM)
"""
PASSED_ON = """
def tidy(number, _):
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
signal.signal(signal.SIGHUP, tidy)
signal.raise_signal(signal.SIGHUP)
"""
# The call never returns, and keeps the interpreter's lock. A shell sends the signal meanwhile.
STUCK = """
import ctypes
libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
signal.alarm(30)
os.system(f"(sleep 0.2; kill {os.getpid()}) &")
libc.pthread_mutex_lock(mutex)
"""
CHILD_STOPPED = """
for _ in range(20):  # Most are stopped before they have run any Python.
    if child := os.fork():
        os.kill(child, signal.SIGTERM)
        assert os.wait()[1] == signal.SIGTERM
    else:
        signal.pause()
assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
"""
DUMPED = """
import faulthandler
assert not faulthandler.unregister(signal.SIGTERM)
faulthandler.register(signal.SIGTERM)
run.close()
signal.raise_signal(signal.SIGTERM)
"""
IN_A_WORKER = f"""
import multiprocessing
def work():
{textwrap.indent(OPEN, "    ")}
    THEN
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
"""
# Python 3.13 has printed a worker's exception, and dropped it, before any exit handler runs.
WORKERS_ERROR = "ZeroDivisionError" if sys.version_info < (3, 13) else "SystemExit: 1"


@pytest.mark.parametrize(
    ("code", "status", "state", "error"),
    [
        (OPEN, 0, "COMPLETED", None),
        (OPEN + "1 / 0", 1, "ERROR", "ZeroDivisionError"),
        (WITH + "1 / 0", 1, "ERROR", "ZeroDivisionError"),
        (WITH + "sys.exit(0)", 0, "COMPLETED", None),
        (OPEN + "raise SystemExit(3)", 3, "ERROR", "SystemExit: 3"),
        (IN_MAIN.replace("STATUS", "0"), 0, "COMPLETED", None),
        (IN_MAIN.replace("STATUS", "2"), 2, "ERROR", "SystemExit: 2"),
        (OPEN + "try: sys.exit(1)\nexcept SystemExit: pass", 0, "COMPLETED", None),
        (OPEN + "signal.raise_signal(signal.SIGINT)", -2, "CANCELED", None),
        (WITH + "signal.raise_signal(signal.SIGTERM)", -15, "CANCELED", "SIGTERM"),
        (OPEN + HANDLED, 0, "COMPLETED", None),
        (OPEN + PASSED_ON, -1, "CANCELED", "SIGHUP"),
        (OPEN + STUCK, -15, "CANCELED", "SIGTERM"),
        (OPEN + CHILD_STOPPED, 0, "COMPLETED", None),
        (OPEN + DUMPED, 0, "COMPLETED", None),
        (OPEN + "signal.raise_signal(signal.SIGKILL)", -9, "ERROR", "vanished"),
        (IN_A_WORKER.replace("THEN", "pass"), 0, "COMPLETED", None),
        (IN_A_WORKER.replace("THEN", "1 / 0"), 0, "ERROR", WORKERS_ERROR),
    ],
    ids=lambda value: value.strip().splitlines()[-1] if "\n" in str(value) else "",
)
def test_the_final_state_is_right(code, status, state, error):
    process = start(code)
    process.communicate()
    trial = client.get_trial(1)
    assert (process.returncode, trial.state.name) == (status, state)
    assert error in trial.error if error else trial.error is None
    assert trial.series("x").value.tolist() == [1.0]
    if "1 / 0" in code:
        assert sum("ZeroDivisionError: " in line for line in trial.logs()) == 1


def test_every_point_is_there_after_kill_9_straight_after_a_call():
    process = start("""
        run = undeterred.init()
        for step in range(200_000):
            run.log({"a": step, "b": -step})
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    process.communicate()
    assert process.returncode == -9
    trial = client.get_trial(1)
    assert trial.series("a").value.tolist() == list(range(200_000))
    assert (trial.series("b").value == -trial.series("b").step).sum() == 200_000


def test_32_processes_log_beside_a_reader_and_lose_nothing():
    writers = start("""
        import multiprocessing, undeterred.catalog.runs.scripts
        undeterred.journal.files.ROTATE_BYTES = 20_000
        processes = multiprocessing.get_context("fork")
        together = processes.Barrier(32)
        def work(index):
            together.wait()
            with undeterred.init(hparams={"index": index}, capture=False) as run:
                for step in range(1000):
                    run.log({"loss": index * 1000 + step})
        workers = [processes.Process(target=work, args=(index,)) for index in range(32)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    """)
    while writers.poll() is None:
        for trial in client.find_trials("training.loss >= 0", limit=2):
            steps = trial.series("loss").step.tolist()
            assert steps == list(range(len(steps)))
    assert (writers.returncode, writers.communicate()) == (0, ("", ""))
    trials = client.find_trials("state = 'COMPLETED'", sort_by="hparams.index")
    logged = [value for trial in trials for value in trial.series("loss").value.tolist()]
    assert logged == list(range(32_000))


def test_forked_loader_workers_may_log_and_never_end_the_run():
    output = succeed("""
        import torch, warnings
        warnings.simplefilter("ignore")  # Of more workers than cores.
        run = undeterred.init()
        class Numbers(torch.utils.data.Dataset):
            def __len__(self):
                return 64
            def __getitem__(self, index):
                run.log({"loaded": index}, step=index)
                return index
        for epoch in range(2):
            assert sum(map(int, torch.utils.data.DataLoader(Numbers(), num_workers=8))) == 2016
        if os.fork() == 0:
            sys.exit(1)
        os.wait()
        print(undeterred.client.get_trial(run.id).state.name)
    """)
    trial = client.get_trial(1)
    assert (output, trial.state.name) == ("RUNNING\n", "COMPLETED")
    assert sorted(trial.series("loaded").value) == sorted([*range(64)] * 2)


def test_a_child_that_is_forked_while_git_is_captured_can_use_temporary_files():
    succeed("""
        import tempfile, threading, time, warnings
        warnings.simplefilter("ignore")  # Of forking beside threads.
        find, is_looking = tempfile._get_default_tempdir, threading.Event()
        def slowly():
            is_looking.set()
            time.sleep(0.5)
            return find()
        tempfile._get_default_tempdir = slowly
        run = undeterred.init()
        assert is_looking.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(10)
            tempfile.gettempdir()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_tracking_needs_no_framework():
    succeed("""
        with undeterred.init() as run:
            run.log({"loss": 1.0})
        assert not {"torch", "pandas", "PIL", "pydantic", "alembic"} & set(sys.modules)
    """)


def test_in_a_managed_trial_init_joins_it(project):
    project.write(
        "train.py",
        """
        import undeterred
        with undeterred.init("elsewhere", hparams={"lr": 9, "size": 2}, tags="joined") as run:
            run.log({"loss": run.hparams["lr"] / run.hparams["size"]})
            print("once")
        """,
    )
    project.run(entrypoint="python3 train.py", hyperparameters={"lr": 1})
    (trial,) = client.find_trials()
    assert (trial.hparams, trial.metadata) == ({"lr": 1}, {"hparams": {"lr": 1, "size": 2}})
    assert (trial.series("loss").value.tolist(), trial.labels) == ([0.5], {"joined"})
    log = "".join(trial.logs())
    assert (log.count("once"), log.count("init ignores: project")) == (1, 1)


def test_a_fork_waits_for_our_threads_and_neither_side_hangs():
    succeed("""
        import threading, time, warnings
        warnings.simplefilter("ignore")  # Of forking beside threads.
        def fork():
            if os.fork() == 0:
                signal.alarm(20)
                import psutil
                os._exit(0)
            assert os.wait()[1] == 0
        signal.alarm(60)
        run = undeterred.init(capture={"git": False})
        while "psutil" not in sys.modules:  # It is there from when its import begins.
            time.sleep(0.001)
        fork()
        inside = threading.Event()
        def use_the_store():
            home = undeterred.system.home.Home.from_environment()
            with undeterred.link.direct.briefly_open(home):
                inside.set()
                time.sleep(0.2)
        threading.Thread(target=use_the_store).start()
        inside.wait()
        fork()
    """)

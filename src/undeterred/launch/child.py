"""Turn a fork of the server into what `python ...` would have been."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import runpy
import signal
import sys
import tempfile
import threading
import types
from pathlib import Path
from typing import NoReturn

from undeterred.launch.protocol import Start

_BUFFERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def become(request: Start) -> NoReturn:
    os.chdir(request.cwd)
    if not request.warm or _needs_a_new_interpreter(request.argv[1:]):
        _execute(request)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    _refresh_libraries()
    status = _run_python(request.argv[1:])
    _shut_down(request.cwd)
    os._exit(status)


def _execute(request: Start) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would carry over.
    try:
        os.execvpe(request.argv[0], request.argv, request.environment)
    except OSError as error:
        print(f"Cannot run {request.argv[0]}: {error.strerror}.", file=sys.stderr, flush=True)
        os._exit(127)


def _search_folder(arguments: list[str]) -> Path:
    return Path.cwd() if arguments[0] == "-m" else Path(arguments[0]).resolve().parent


def _needs_a_new_interpreter(arguments: list[str]) -> bool:
    """Whether the script is missing, or a user's module has the name of one that is loaded."""
    if arguments[0] != "-m" and not Path(arguments[0]).is_file():
        return True  # For Python's own message.
    folder = _search_folder(arguments)
    own = [path.stem for path in folder.glob("*.py")]
    own += [path.parent.name for path in folder.glob("*/__init__.py")]
    return any(name in sys.modules for name in own if name != "__main__")


def _refresh_libraries() -> None:
    """Draw the seeds and read the thread count that a new process would."""
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
            torch.set_num_threads(int(threads))
    importlib.invalidate_caches()


def _run_python(arguments: list[str]) -> int:
    sys.path.insert(0, str(_search_folder(arguments)))
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            _pin_splits(arguments[0])
            _run_script(Path(arguments[0]).absolute())
    except SystemExit as exit_:
        if exit_.code is None or isinstance(exit_.code, int):
            return exit_.code or 0
        print(exit_.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _pin_splits(script: str) -> None:
    from undeterred.harness import pinning  # A server that forks scripts has imported it.

    if pinning.begin_for_script(script):
        pinning.seed_for_import()


def _run_script(path: Path) -> None:
    """Run a script that stays `__main__` for its threads and exit handlers, unlike in `runpy`."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(main))


def _shut_down(code_folder: str) -> None:
    """Do what a program can notice of Python's exit, without the slow freeing of modules."""
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    _flush_files()
    _forget_modules_in(code_folder)
    gc.collect()
    for thing in gc.get_objects():
        if io.IOBase in type(thing).__mro__:  # Such as a GzipFile, which has a trailer to write.
            with contextlib.suppress(Exception):
                thing.close()
    _flush_files()


def _forget_modules_in(folder: str) -> None:
    """Drop the user's modules, so that a ZipFile or a shelf that they hold is finalized."""
    sys.last_type = sys.last_value = sys.last_traceback = None
    for name, module in list(sys.modules.items()):
        is_module = type(module) is types.ModuleType
        if is_module and str(vars(module).get("__file__")).startswith(folder):
            del sys.modules[name]


def _flush_files() -> None:
    for file in (*(t for t in gc.get_objects() if type(t) in _BUFFERS), sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()

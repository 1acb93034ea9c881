"""Follow a page as a reader does: save its files, run its Python and type its commands."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support import COMMAND
from typer.testing import CliRunner

from docs import command_line
from undeterred.cli._app import app

# These train, wait or serve. Their own tests run them, and here they are only parsed.
SLOW_VERBS = {"run", "resume", "continue", "reproduce", "fork", "exec", "serve", "sync"}


def follow(page, folder, store, *, train=False):
    """With `train`, the page's `undeterred run` lines are run as well."""
    # An example may leave a run open, or patch a library, so each page gets a process of its own.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "undeterred.client", "torch._dynamo"])
    environment = {
        **os.environ,
        "UNDETERRED_HOME": str(store),
        "KERAS_BACKEND": "torch",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with ProcessPoolExecutor(1, processes) as pool:
        pool.submit(_follow, page, folder, environment, train).result()


def _follow(page, folder, environment, train):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    namespace = {"__name__": "__main__"}
    for block in page.blocks():
        if block.excuse:
            continue
        try:
            if block.file_name:
                Path(block.file_name).write_text(block.text)
            if block.language == "python":
                # The blank lines make a traceback's line numbers those of the page.
                exec(compile("\n" * block.line + block.text, page.path, "exec"), namespace)
            elif block.language in command_line.SHELLS:
                _type(block, train)
        except (Exception, SystemExit) as error:
            raise AssertionError(f"{page}:{block.line}: {error!r}") from error


def _type(block, train):
    for words in command_line.shell_commands(block):
        if words[0] == "export":
            return  # What follows is for another store, or for a server.
        if not command_line.is_ours(words):
            continue
        arguments = words[1:]
        for word in arguments:
            assert not word.endswith(".yaml") or Path(word).exists(), f"There is no {word}."
        verb = command_line.parse(arguments)
        if train and verb == "run":
            subprocess.run([*COMMAND, *arguments], check=True)
        elif verb not in SLOW_VERBS and not any(map(_is_on_the_readers_machine, arguments)):
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output


def _is_on_the_readers_machine(word):
    return word.startswith(("/", "~"))
